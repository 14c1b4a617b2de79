"""How much each view counts in the probe's kernel: a prior, then the support set's evidence."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sbmtl_jax.method.algebra import TINY, spd_inverse, unit
from sbmtl_jax.method.parts import Encoder

# Final features whose spread is above this show different objects, not kinds of one thing.
_DISTINCT_SPREAD, _SPREAD_WIDTH = 0.78, 0.04
# In `drop_views`: the share of episodes that keep every view, and the depth that all may reach.
_WHOLE_EPISODES, _LEAST_DEPTH = 0.2, 0.15


def leading(encoders: Sequence[Encoder]) -> np.ndarray:
    """[V], true for the last views of the encoders that know objects, or else of all."""
    ends = np.cumsum([len(encoder.view_sizes) for encoder in encoders]) - 1
    chosen = [i for i, e in zip(ends, encoders, strict=True) if e.knows_objects] or list(ends)
    return np.isin(np.arange(ends[-1] + 1), chosen)


def spreads(views: list[Array], shares: Array) -> Array:
    """1 − the mean cosine of two images, in each view [S, F]. The `shares` [S] sum to 1."""
    centres = [shares @ unit(view) for view in views]
    return jnp.stack([1 - centre @ centre for centre in centres]) / (1 - shares @ shares)


def prior(encoders: Sequence[Encoder], spreads: Array, bounds: tuple[float, float]) -> Array:
    """One shot says nothing of which views separate the classes, so the prior must.

    With `bounds` (alike, distinct), the leading views together get

        alike + (distinct − alike) × sigmoid((spread − 0.78) / 0.04)

    by the largest of their spreads. The other views divide the rest equally.
    """
    leads = leading(encoders)
    spread = spreads[leads].max()
    alike, distinct = bounds
    share = alike + (distinct - alike) * jax.nn.sigmoid((spread - _DISTINCT_SPREAD) / _SPREAD_WIDTH)
    weights = jnp.where(leads, share / leads.sum(), (1 - share) / max((~leads).sum(), 1))
    return weights / weights.sum()


def drop_views(weights: Array, encoders: Sequence[Encoder], key: Array) -> Array:
    """In most episodes, keeps some of the views up to a random depth, with equal weights."""
    draws = jax.random.uniform(key, (len(weights) + 3,))
    (depth, density, whole), lots = draws[:3], draws[3:]
    depths = np.concatenate([np.arange(n) / n for n in (len(e.view_sizes) for e in encoders)])
    lots = jnp.where(depths <= _LEAST_DEPTH + depth, lots, jnp.inf)
    kept = lots <= jnp.maximum(density, lots.min())
    return jnp.where(whole < _WHOLE_EPISODES, weights, kept / kept.sum())


def evidence(weights: Array, grams: Array, rest: Array, labels: Array) -> Array:
    """What each view explains, over what it costs, under the covariance C = Σᵥ wᵥ Gᵥ + rest:

        tr(Aᵀ Gᵥ A) / tr(Gᵥ C⁻¹)        with A = C⁻¹ Y

    Args:
        grams: [V, S, S].
        rest: [S, S], the intercept and the noise.
        labels: [S, W].
    """
    inverse = spd_inverse(jnp.tensordot(weights, grams, 1) + rest)
    dual = inverse @ labels
    explains, costs = (jnp.abs(jnp.tensordot(grams, m, 2)) + TINY for m in (dual @ dual.T, inverse))
    return explains / costs


def refine(weights: Array, grams: Array, rest: Array, labels: Array, steps: int) -> Array:
    """Climbs the labels' marginal likelihood, by multiplying each weight by its `evidence`."""

    def step(weights: Array, _: None) -> tuple[Array, None]:
        weights *= evidence(weights, grams, rest, labels)
        return weights / weights.sum(), None

    return lax.scan(step, weights, length=steps)[0]
