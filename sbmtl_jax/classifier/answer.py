"""An answer, apart from what computes it, so that storing and writing one need no JAX."""

from typing import NamedTuple

import numpy as np


class Answer(NamedTuple):
    """What is said of one image.

    Attributes:
        probabilities: [classes].
        unfamiliarity: higher is less like anything labelled.
        label: if the classifier was fitted on this image, the place of its class.
    """

    probabilities: np.ndarray
    unfamiliarity: float
    label: int | None = None
