"""Which images to label next.

A class's score is taken to be linear in an image's point z, with a Gaussian prior. The images seen
so far leave its weights a covariance Σ, whatever their labels were. The next image j is the one
whose label would most reduce the variance of the scores that are in doubt:

    gainⱼ = Σᵢ doubtᵢ (zᵢ Σ zⱼ)² / (zⱼ Σ zⱼ + noiseⱼ)        doubtᵢ = exp(−3 × marginᵢ)

That seldom visits a small class, so every fourth image is the least like any that was seen.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from sbmtl_jax.method.algebra import TINY

NO_LABEL = -1
_NOISE, _DOUBT_FALL, _ONE_FAR_IN = 0.2, 3, 4
_MOST_LANDMARKS, _MOST_COPIES_PASSED = 512, 200


def choose(
    points: np.ndarray,
    labels: np.ndarray,
    seen: Sequence[int],
    wanted: np.ndarray,
    count: int,
    is_copy: Callable[[int, Sequence[int]], bool] = lambda *_: False,
) -> list[int]:
    """Returns up to `count` rows, the most useful first.

    Args:
        points: [N, D], of length at most 1.
        labels: [N], each a class's number or `NO_LABEL`.
        seen: the rows that are labelled, skipped or about to be shown.
        wanted: [N], true for the rows that need a label.
        is_copy: whether a row is a near copy of any of some others.
    """
    seen, first, offered = list(seen), len(seen), wanted.copy()
    offered[seen] = False
    squares = np.square(points).sum(axis=1)
    noise = _NOISE + (1 - squares).clip(0)  # What the axes miss of an image is its own.
    variance = _Variance(points, noise, seen, offered * doubts(points, labels, noise))
    directions = points / np.sqrt(squares + TINY)[:, None]
    landmarks = seen[:: max(1, math.ceil(len(seen) / _MOST_LANDMARKS))]
    nearness = (directions @ directions[landmarks].T).max(axis=1, initial=-1)
    for _ in range(count + _MOST_COPIES_PASSED):
        if len(seen) == first + count or not offered.any():
            break
        explores = len(seen) > _ONE_FAR_IN and (len(seen) + 1) % _ONE_FAR_IN == 0
        row = int(np.where(offered, -nearness if explores else variance.gains(), -np.inf).argmax())
        offered[row] = False
        if not is_copy(row, seen):
            seen.append(row)
            variance.observe(row)
            nearness = np.maximum(nearness, directions @ directions[row])
    return seen[first:]


def doubts(points: np.ndarray, labels: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """From the margins of a ridge regression in which each class counts equally."""
    rows = np.flatnonzero(labels != NO_LABEL)
    _, classes, shots = np.unique(labels[rows], return_inverse=True, return_counts=True)
    if len(shots) < 2:
        return np.ones(len(points), points.dtype)
    x = np.column_stack([points[rows], np.ones(len(rows))])
    weighted = x.T * (shots.mean() / shots[classes] / noise[rows])
    targets = (classes[:, None] == np.arange(len(shots))) - 1 / len(shots)
    weights = np.linalg.solve(weighted @ x + np.eye(x.shape[1]), weighted @ targets)
    scores = points @ weights[:-1].astype(points.dtype)
    scores += weights[-1]
    scores.partition(-2, axis=1)
    return np.exp(-_DOUBT_FALL * (scores[:, -1] - scores[:, -2]))


class _Variance:
    """Keeps each gain's numerator and denominator, which one more image changes in time N × D."""

    def __init__(
        self, points: np.ndarray, noise: np.ndarray, seen: list[int], doubts: np.ndarray
    ) -> None:
        self._points, self._noise = points, noise
        known, identity = points[seen], np.eye(points.shape[1], dtype=points.dtype)
        self._covariance = np.linalg.inv(known.T / noise[seen] @ known + identity)
        self._stakes = points.T * doubts @ points
        spread = points @ self._covariance
        self._own = (spread * points).sum(axis=1)
        self._shared = (spread @ self._stakes * spread).sum(axis=1)

    def gains(self) -> np.ndarray:
        return self._shared / (self._own + self._noise)

    def observe(self, row: int) -> None:
        """Σ ← Σ − v vᵀ."""
        v = self._covariance @ self._points[row] / np.sqrt(self._own[row] + self._noise[row])
        along, stake = self._points @ v, self._stakes @ v
        self._shared -= along * (
            2 * (self._points @ (self._covariance @ stake)) - along * (v @ stake)
        )
        self._own -= along**2
        self._covariance -= np.outer(v, v)
