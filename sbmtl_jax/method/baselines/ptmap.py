"""PT-MAP (Hu et al. 2021): moves the prototypes under a transport plan that evens the classes."""

import jax.numpy as jnp
from jax import Array, lax

from sbmtl_jax.method.algebra import TINY, unit
from sbmtl_jax.method.baselines.transductive import Points, TransductiveHead, squared_distances
from sbmtl_jax.method.parts import hide_absent_classes

_MOST_SCALINGS, _TOLERANCE = 1000, 1e-4


class PTMAP(TransductiveHead):
    """With its authors' settings for 5 shots.

    Attributes:
        power: β, of the features' magnitudes. Signs are kept, since a transformer's have both.
        sharpness: λ, in the plan's kernel exp(−λ ‖x − prototype‖²).
        rate: α, how far the prototypes move in a step.
    """

    power: float = 0.5
    sharpness: float = 10.0
    rate: float = 0.2
    steps: int = 20

    independent = True
    assumes_balance = True

    def transformed(self, points: Points) -> Points:
        """To a power, to unit length, each set about its own mean, and to unit length again."""
        support, queries = (unit(jnp.sign(x) * jnp.abs(x) ** self.power) for x in points[:2])
        points = points._replace(support=support, queries=queries)
        # A lone query would be its own mean.
        centre = jnp.where(points.mask.sum() > 1, points.query_mean, points.support_mean)
        return points._replace(
            support=unit(support - points.support_mean), queries=unit(queries - centre)
        )

    def together(self, points: Points) -> Array:
        points = self.transformed(points)
        shots, sums = points.targets.sum(axis=0), points.targets.T @ points.support

        def plan(prototypes: Array, gains: Array) -> tuple[Array, Array]:
            logits = -self.sharpness * squared_distances(points.queries, prototypes)
            logits = hide_absent_classes(logits, points.targets)
            kernel = jnp.exp(logits - logits.max(axis=1, keepdims=True))
            gains = _even_gains(kernel, points.mask, shots > 0, gains)
            return kernel * gains / (kernel @ gains)[:, None], gains

        def step(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
            prototypes, gains = carry
            shares, gains = plan(prototypes, gains)
            shares *= points.mask[:, None]
            counts = shots + shares.sum(axis=0) + TINY
            means = (sums + shares.T @ points.queries) / counts[:, None]
            return (prototypes + self.rate * (means - prototypes), gains), None

        last, _ = lax.scan(step, (points.prototypes, jnp.ones_like(shots)), length=self.steps)
        return jnp.log(plan(*last)[0] + TINY)


def _even_gains(kernel: Array, mask: Array, present: Array, start: Array) -> Array:
    """Sinkhorn's scaling: the gains [W] under which each class gets as many of the queries."""
    fair = mask.sum() / present.sum()

    def scale(carry: tuple) -> tuple:
        gains, _, count = carry
        excess = jnp.where(present, gains * ((mask / (kernel @ gains)) @ kernel) / fair, 1)
        return gains / excess, jnp.abs(excess - 1).max(), count + 1

    def uneven(carry: tuple) -> Array:
        return (carry[1] > _TOLERANCE) & (carry[2] < _MOST_SCALINGS)

    return lax.while_loop(uneven, scale, (start, jnp.inf, 0))[0]
