"""The head with no weights."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from sbmtl_jax.method.parts import Head, hide_absent_classes
from sbmtl_jax.types import Evidence


class SoftmaxSum(Head):
    """Linear MTL: the mean of the branches' probabilities."""

    independent = True
    relates_queries = False
    learns = False

    def __call__(self, evidence: Evidence) -> Array:
        logits = jnp.stack([scores.queries for scores in evidence.scores.values()])
        log_probabilities = nn.log_softmax(hide_absent_classes(logits, evidence.targets))
        return jax.nn.logsumexp(log_probabilities, axis=0) - math.log(len(logits))
