"""What a random sample of checked guesses says of the others.

If n images are drawn at random and e are wrong, the errors among M more are bounded by

    BetaBinomial(M, e, n − e + 1) from below, and BetaBinomial(M, e + 1, n − e) from above

which is Clopper and Pearson's interval, for a folder that has an end.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

_TAIL, _RISK = 0.025, 0.04


class Audit(NamedTuple):
    """Of guesses that learned nothing from it.

    Attributes:
        confidences, right: of the guesses that were checked.
        others: the confidences of those that were not.
        since: how many more were among the others when the sample was drawn, and have since been
            picked out and labelled. Those may have been all right or all wrong.
    """

    confidences: np.ndarray
    right: np.ndarray
    others: np.ndarray
    since: int = 0

    def errors(self) -> tuple[int, int]:
        """The 95% interval of the number of wrong guesses among the others."""
        count, pool = len(self.others), len(self.others) + self.since
        fewest = count - _most_errors(~self.right, pool, _TAIL)
        return max(fewest, 0), min(_most_errors(self.right, pool, _TAIL), count)

    def threshold(self, precision: float) -> float:
        """The lowest confidence from which the others are that precise, or else infinity."""
        order = np.argsort(self.confidences, kind="stable")
        ascending, right = self.confidences[order], self.right[order]
        for least in (0.0, *ascending[1:][right[1:] & ~right[:-1]].tolist()):
            checked, count = right[ascending >= least], int((self.others >= least).sum())
            likely = count and checked.mean() >= precision
            allowed = (1 - precision) * count
            if likely and _most_errors(checked, count + self.since, _RISK) <= allowed:
                return least
        return math.inf


def _most_errors(right: np.ndarray, pool: int, risk: float) -> int:
    if not right.any():
        return pool
    k, a, b = np.arange(pool + 1), (~right).sum() + 1, right.sum()
    logs = special.betaln(k + a, pool - k + b) - special.betaln(k + 1, pool - k + 1)
    return int(np.searchsorted(special.softmax(logs).cumsum(), 1 - risk))
