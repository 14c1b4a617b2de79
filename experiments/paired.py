"""Means and paired differences over several sets' episodes."""

from collections.abc import Sequence

import numpy as np

from sbmtl_jax.evaluation.metrics import interval
from sbmtl_jax.reports.comparison import mean


def estimate(by_set: Sequence[np.ndarray], sign: str = "") -> str:
    """The mean of the sets' means over their episodes, with its 95% interval.

    With one episode a set, the interval is over the sets.
    """
    if all(len(x) == 1 for x in by_set):
        if len(by_set) == 1:
            return f"{by_set[0].item():{sign}.1f}"
        by_set = [np.concatenate(by_set)]
    value, width = mean([(x.mean(), interval(x)) for x in by_set])
    return f"{value:{sign}.1f} ± {width:.1f}"


def accuracies(comparison: dict, row: str) -> list[np.ndarray]:
    """Of each episode of each set, in what `compare` returned."""
    return [np.array(rows[row]["episode_accuracies"]) for rows in comparison.values()]


def gains(better: Sequence[np.ndarray], worse: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [x - y for x, y in zip(better, worse, strict=True)]


def cells(by_set: Sequence[np.ndarray], sign: str = "") -> list[str]:
    """One for each set, and one for their mean."""
    return [*(estimate([x], sign) for x in by_set), estimate(by_set, sign)]
