"""What the support set's held-out scores say of a task, for the any-way GNN to condition on."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from sbmtl_jax.method.parts import hide_absent_classes

# Brings ridge scores and cosines to about unit size, as inputs of an MLP.
SCORE_SCALE = 3
# A mean over images is shrunk as if so many more had given zero.
PRIOR_COUNT = 4
_TEMPERATURES = tuple(2 ** (i / 3) for i in range(-3, 19))
_USUAL_TEMPERATURE = 7.0
# Past these, more shots or classes change nothing.
_MOST_SHOTS, _MOST_WAYS = 32, 10


class Task(NamedTuple):
    """Scalars, each of about unit size. Their order is that of the stored weights.

    Attributes:
        sharpness: the log of the fitted temperature over the usual one.
        own_score: a support image's mean held-out score for its own class.
        margin: the same, less its best other class's.
        scarcity, plenty: 1 / shots and log(shots), at the harmonic mean of the classes' shots.
        narrowness: 1 / ways.
    """

    sharpness: Array
    own_score: Array
    margin: Array
    scarcity: Array
    plenty: Array
    narrowness: Array


def summarize(scores: Array, targets: Array) -> tuple[Array, Task]:
    """Returns log τ and the `Task`, from held-out scores s [S, W].

    log τ is its posterior mean over a grid of temperatures, under

        p(τ) ∝ exp(−log²(τ / 7)) × Πᵢ softmax(τ sᵢ)[class of i] ^ weightᵢ
    """
    shots = targets.sum(axis=0)
    ways = jnp.count_nonzero(shots)
    typical_shots = ways / jnp.where(shots > 0, 1 / jnp.maximum(shots, 1), 0).sum()
    # The only image of a class has no honest score. The rest count so that classes are equal.
    weights = targets @ jnp.where(shots > 1, typical_shots / jnp.maximum(shots, 1), 0)
    own = (scores * targets).sum(axis=1)
    rival = hide_absent_classes(scores, targets).max(axis=1, where=targets == 0, initial=-1)

    def log_likelihood(temperature: Array) -> Array:
        logits = hide_absent_classes(temperature * scores, targets)
        return weights @ (temperature * own - nn.logsumexp(logits, axis=1))

    temperatures = jnp.array(_TEMPERATURES, scores.dtype)
    log_prior = -jnp.square(jnp.log(temperatures / _USUAL_TEMPERATURE))
    # In two halves, because all at once is large at the limit of 10,000 images × 1,000 classes.
    log_likelihoods = lax.map(log_likelihood, temperatures, batch_size=len(temperatures) // 2)
    log_temperature = nn.softmax(log_likelihoods + log_prior) @ jnp.log(temperatures)

    total = weights.sum() + PRIOR_COUNT
    return log_temperature, Task(
        sharpness=log_temperature - jnp.log(_USUAL_TEMPERATURE),
        own_score=SCORE_SCALE * (weights @ own) / total,
        margin=SCORE_SCALE * (weights @ (own - rival)) / total,
        scarcity=2 / typical_shots - 1,
        plenty=jnp.log(jnp.minimum(typical_shots, _MOST_SHOTS)) / 2 - 1,
        narrowness=4 / jnp.minimum(ways, _MOST_WAYS) - 1,
    )
