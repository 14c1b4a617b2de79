"""How far to trust a fine-tuned branch, from the labelled images that it scored honestly."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sbmtl_jax.method.parts import hide_absent_classes
from sbmtl_jax.types import Scores

# Each pair is as likely as any other beforehand.
_GAINS, _SHARES = np.reshape(np.meshgrid([0.5**0.5, 1, 2**0.5], np.arange(0.05, 1, 0.1)), (2, -1))


def blend(
    offsets: Array, probe: Scores, tuned: Scores, targets: Array, temperature: Array
) -> Array:
    """The queries' scores, gain × ((1 − share) × probe + share × tuned).

    The gain and the share are their posterior means, given the labels that were held back. The
    learned `offsets` [2] add to the log of one and the logit of the other, because those labels
    test a branch that has not finished.
    """
    tested = tuned.support.any(axis=1)

    def mixed(own: Array, other: Array, gain: Array, share: Array) -> Array:
        centred = other - other.mean(axis=1, keepdims=True, where=targets.any(axis=0))
        return gain * (own + share * (centred - own))

    def log_likelihood(gain: Array, share: Array) -> Array:
        logits = temperature * mixed(probe.support, tuned.support, gain, share)
        return tested @ (nn.log_softmax(hide_absent_classes(logits, targets)) * targets).sum(axis=1)

    belief = nn.softmax(jax.vmap(log_likelihood)(_GAINS, _SHARES))
    gain = jnp.exp(belief @ np.log(_GAINS) + offsets[0])
    share = nn.sigmoid(jax.scipy.special.logit(belief @ _SHARES) + offsets[1])
    return jnp.where(tested.any(), mixed(probe.queries, tuned.queries, gain, share), probe.queries)
