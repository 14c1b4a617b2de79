"""BD-CSPN (Liu et al. 2020) and LaplacianShot (Ziko et al. 2020), with easyfsl's settings."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from sbmtl_jax.method.algebra import TINY, unit
from sbmtl_jax.method.baselines.transductive import Points, TransductiveHead, squared_distances
from sbmtl_jax.method.parts import hide_absent_classes


def rectified_prototypes(points: Points) -> Array:
    """Each class's mean over its support and the queries nearest to it, weighted by exp(cosine).

    The queries are first shifted to the support set's mean.
    """
    shifted = points.queries + points.support_mean - points.query_mean
    x = jnp.concatenate([points.support, shifted])
    cosines = unit(x) @ unit(points.prototypes).T
    nearest = hide_absent_classes(cosines, points.targets)[len(points.support) :].argmax(axis=1)
    guesses = nn.one_hot(nearest, cosines.shape[1]) * points.mask[:, None]
    weights = jnp.concatenate([points.targets, guesses]) * jnp.exp(cosines)
    return (weights / (weights.sum(axis=0) + TINY)).T @ x


class BDCSPN(TransductiveHead):
    """Its logits are temperature × the cosine to each rectified prototype."""

    temperature: float = 10.0

    independent = True
    assumes_balance = True

    def together(self, points: Points) -> Array:
        return self.temperature * points.queries @ unit(rectified_prototypes(points)).T


class LaplacianShot(TransductiveHead):
    """Repeats logits = −‖x − rectified prototype‖² + smoothing × Σ its neighbours' beliefs."""

    neighbours: int = 2
    smoothing: float = 0.7
    steps: int = 20

    independent = True
    assumes_balance = True

    def together(self, points: Points) -> Array:
        queries, count = points.queries, len(points.queries)
        own = -squared_distances(queries, rectified_prototypes(points))
        own = hide_absent_classes(own, points.targets)
        others = (points.mask > 0) & ~jnp.eye(count, dtype=bool)
        closeness = jnp.where(others, -squared_distances(queries, queries), -jnp.inf)
        _, nearest = lax.top_k(closeness, min(self.neighbours, count))
        links = nn.one_hot(nearest, count).sum(axis=1) * others

        def step(logits: Array, _: None) -> tuple[Array, None]:
            return own + self.smoothing * links @ nn.softmax(logits), None

        return lax.scan(step, own, length=self.steps)[0]
