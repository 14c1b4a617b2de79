"""Keeps junk and images of unknown classes from getting a confident answer.

With u an image's unfamiliarity, the chance that it is of none of the classes is

    s = sigmoid(slope × (u − threshold) / spread + bias)

and its probabilities become (1 − s) × p + s / classes, which keeps their order.
`experiments/strangers.py` fits the slope and the bias.
"""

from typing import NamedTuple

import numpy as np

SLOPE, BIAS = 1.73, -1.92
# The share of ordinary images that are flagged as unfamiliar.
_FALSE_ALARMS = 0.05
# A few images may agree by chance, so the spread is taken as if so many more had the usual one.
_USUAL_SPREAD, _PRIOR_COUNT = 0.25, 8


class Familiarity(NamedTuple):
    """Of the held-out labelled images: the 95th percentile, and its distance from the median."""

    threshold: float
    spread: float

    @classmethod
    def of(cls, values: list[float]) -> "Familiarity":
        median, threshold = np.quantile(values, [0.5, 1 - _FALSE_ALARMS]).tolist()
        total = len(values) * (threshold - median) + _PRIOR_COUNT * _USUAL_SPREAD
        return cls(threshold, total / (len(values) + _PRIOR_COUNT))

    @property
    def doubt(self) -> np.ndarray:
        """For a `State`: the logit of s, as a gain and a shift of u."""
        gain = SLOPE / self.spread
        return np.array([gain, BIAS - gain * self.threshold], np.float32)
