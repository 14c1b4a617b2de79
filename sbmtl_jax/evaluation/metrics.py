"""The statistics of an evaluation."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike


def interval(values: ArrayLike) -> float:
    """Returns the half-width of the mean's 95% interval, 1.96 standard errors; 0 for one value."""
    samples = np.asarray(values, np.float64)
    if samples.size < 2:
        return 0.0 if samples.size else math.nan
    return float(1.96 * samples.std(ddof=1) / math.sqrt(samples.size))


def confusion_matrix(labels: ArrayLike, predictions: ArrayLike, classes: int) -> np.ndarray:
    """Returns int64 [classes, classes] counts, with a row for each true class."""
    cells = np.ravel_multi_index(
        (np.asarray(labels, np.int64).ravel(), np.asarray(predictions, np.int64).ravel()),
        (classes, classes),
    )
    return np.bincount(cells, minlength=classes**2).astype(np.int64).reshape(classes, classes)


def asymmetry(confusion: ArrayLike) -> tuple[float, float]:
    """Returns ψ₀ and ψ₁ of the paper's equations 6 and 7, as printed.

    With C the matrix scaled to sum to 1, and E the same without its diagonal:

        ψ₀ = |C − Cᵀ|_F        ψ₁ = ψ₀ / (2 |E|_F), or 0 if there are no errors

    When every error is one-sided ψ₁ is 1/√2, and not the 1 that the paper's text claims.
    Both are nan for a matrix with no counts.
    """
    counts = np.asarray(confusion, np.float64)
    if not counts.any():
        return math.nan, math.nan
    errors = counts / counts.sum()
    np.fill_diagonal(errors, 0)
    psi0, size = float(np.linalg.norm(errors - errors.T)), float(np.linalg.norm(errors))
    return psi0, psi0 / (2 * size) if size else 0.0


def calibration_error(confidences: ArrayLike, correct: ArrayLike, bins: int = 15) -> float:
    """Returns the expected calibration error, from 0 to 1, of confidences from 0 to 1.

    It is the gap between confidence and accuracy in equal bins, weighted by the bins' counts.
    """
    sure = np.asarray(confidences, np.float64).ravel()
    if not sure.size:
        return math.nan
    index = np.digitize(sure, np.linspace(0, 1, bins + 1)[1:-1], right=True)
    gaps = np.bincount(index, weights=sure - np.asarray(correct, np.float64).ravel())
    return float(np.abs(gaps).sum() / sure.size)


def wilson_interval(right: int, total: int) -> list[float]:
    """The 95% interval of an accuracy, in percent. Unlike ± 1.96 errors, it holds near 100%."""
    spread = 1.96 * math.sqrt(right * (total - right) / total + 1.96**2 / 4)
    ends = ((right + 1.96**2 / 2 + x) / (total + 1.96**2) for x in (-spread, spread))
    return [min(max(100 * end, 0.0), 100.0) for end in ends]


def by_class(truths: np.ndarray, guesses: np.ndarray, classes: Sequence[str]) -> dict:
    """Each class's recall and precision, and the mean recall, in percent or None."""
    asked, given, right = (
        np.bincount(labels, minlength=len(classes)).tolist()
        for labels in (truths, guesses, truths[truths == guesses])
    )
    recalls = {c: 100 * right[c] / asked[c] for c in range(len(classes)) if asked[c]}
    return {
        "balanced_accuracy": float(np.mean(list(recalls.values()))) if len(recalls) > 1 else None,
        "classes": [
            {
                "name": name,
                "images": asked[c],
                "recall": recalls.get(c),
                "precision": 100 * right[c] / given[c] if asked[c] and given[c] else None,
            }
            for c, name in enumerate(classes)
        ],
    }
