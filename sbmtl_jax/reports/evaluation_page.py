"""The page of one evaluation: the interval, the spread, the confusion matrix and mistakes."""

import collections
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sbmtl_jax.data.images.levels import Levels
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.reports.pages import thumbnails, write_page
from sbmtl_jax.reports.predictions import score_notes, weakest_first
from sbmtl_jax.reports.runs import reads_query_labels, run_name

# CropDisease's 38 classes fit whole. Of a larger set, only the most confused are drawn.
_WHOLE_MATRIX, _PART_MATRIX = 40, 20
_PAIRS, _MISTAKES, _BINS = 10, 24, 20


def write_evaluation_page(path: Path, results: dict, data: ImageSet) -> None:
    """Writes `results`, the contents of a results.json, with thumbnails from `data`."""
    write_page(
        path,
        "evaluation.html",
        results=results,
        name=run_name(results),
        reads_query_labels=reads_query_labels(results),
        spread=_spread(results["episode_accuracies"], results["accuracy"], results["ci95"]),
        confusion=_confusion(results.get("confusion", []), results["data"]["classes"]),
        mistakes=_mistakes(results, data),
    )


def write_classifier_page(path: Path, results: dict, data: ImageSet) -> None:
    """The same for a saved classifier's score on a test set."""
    write_page(
        path,
        "classifier.html",
        results=results,
        notes=score_notes(results),
        classes=weakest_first(results["classes"]),
        confusion=_confusion(results["confusion"], results["data"]["classes"]),
        mistakes=_mistakes(results, data),
    )


def _mistakes(results: dict, data: ImageSet) -> list[tuple[dict, str | None]]:
    mistakes = results.get("mistakes", [])[:_MISTAKES]
    levels = Levels.parse(results["config"].get("window"), results["config"].get("bands"))
    pictures = thumbnails([data.images[mistake["image"]] for mistake in mistakes], levels)
    return list(zip(mistakes, pictures, strict=True))


def _spread(accuracies: Sequence[float], mean: float, half_width: float) -> dict:
    """A histogram, with positions in percent of its width and height."""
    values = np.asarray(accuracies, np.float64)
    # Accuracy moves in steps of one query. Bins that hold whole steps draw no false comb.
    steps = np.diff(np.unique(values.round(6)))
    step = float(steps.min()) if steps.size else 1.0
    width = step * max(1, math.ceil(np.ptp(values) / step / _BINS))
    first = values.min() - step / 2
    counts = np.bincount(((values - first) // width).astype(int))
    low = max(0, 10 * math.ceil(min(values.min(), mean - half_width) / 10) - 10)
    high = min(100, 10 * math.floor(max(values.max(), mean + half_width) / 10) + 10)

    def place(value: float) -> float:
        return round(float(np.clip(100 * (value - low) / (high - low), 0, 100)), 2)

    def span(start: float, stop: float) -> dict:
        return {"left": place(start), "width": round(place(stop) - place(start), 2)}

    bars = [
        span(first + i * width, first + (i + 1) * width)
        | {"count": int(count), "height": round(100 * count / counts.max(), 1)}
        for i, count in enumerate(counts)
        if count
    ]
    ticks = range(low, high + 1, 5 if high - low <= 30 else 10)
    return {
        "bars": bars,
        "ticks": [(tick, place(tick)) for tick in ticks],
        "mean": place(mean),
        "interval": span(mean - half_width, mean + half_width),
        "quantiles": np.percentile(values, [0, 5, 50, 95, 100]).tolist(),
    }


def _confusion(sparse: Sequence[Sequence[int]], classes: Sequence[str]) -> dict | None:
    """The matrix and its commonest errors, in percent of each true class's queries."""
    if not sparse:
        return None
    counts = {(true, predicted): count for true, predicted, count in sparse if count}
    totals: collections.Counter[int] = collections.Counter()
    for (true, _), count in counts.items():
        totals[true] += count
    errors = sorted((pair for pair in counts if pair[0] != pair[1]), key=lambda p: -counts[p])

    def share(true: int, predicted: int) -> float:
        return 100 * counts.get((true, predicted), 0) / max(totals[true], 1)

    shown = sorted({index for pair in counts for index in pair})
    seen = len(shown)
    if seen > _WHOLE_MATRIX:
        confused = [index for pair in errors[: _PART_MATRIX**2] for index in pair]
        shown = sorted(list(dict.fromkeys(confused + shown))[:_PART_MATRIX])
    return {
        "seen": seen,
        "rows": [(classes[true], [share(true, other) for other in shown]) for true in shown],
        "pairs": [
            (classes[true], classes[other], counts[true, other], share(true, other))
            for true, other in errors[:_PAIRS]
        ],
    }
