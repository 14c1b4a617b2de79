"""How far to trust a fine-tuned branch, from the labelled images that it scored honestly."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from sbmtl_jax.method.anyway.task import PRIOR_COUNT, Task
from sbmtl_jax.method.parts import hide_absent_classes
from sbmtl_jax.types import Scores

_SHARPNESS, _GAIN_SCALE = 10, 10


def blend(weights: Array, probe: Scores, tuned: Scores, targets: Array, task: Task) -> Array:
    """The queries' scores, gain × ((1 − share) × probe + share × tuned).

    The log of the gain and the logit of the share are linear in `signs`, by `weights` [5, 2].
    """
    tested = tuned.support.any(axis=1)

    def accuracy(scores: Array) -> Array:
        beliefs = nn.softmax(hide_absent_classes(_SHARPNESS * scores, targets))
        return tested @ (beliefs * targets).sum(axis=1) / (tested.sum() + PRIOR_COUNT)

    own, other = accuracy(probe.support), accuracy(tuned.support)
    even = accuracy((probe.support + tuned.support) / 2)
    gains = jnp.arcsinh(_GAIN_SCALE * jnp.stack([other - own, even - own]))
    signs = jnp.array([1, *gains, 2 * own - 1, task.plenty])
    log_gain, logit = signs @ weights
    centred = tuned.queries - tuned.queries.mean(axis=1, keepdims=True, where=targets.any(axis=0))
    blended = probe.queries + nn.sigmoid(logit) * (centred - probe.queries)
    return jnp.where(tested.any(), jnp.exp(log_gain) * blended, probe.queries)
