"""Leave-one-out errors of ridge regression, from one inverse."""

import jax
import jax.numpy as jnp
from jax import Array

from sbmtl_jax.method.algebra import spd_inverse


def held_out_errors(inverse: Array, duals: Array, groups: Array | None = None) -> Array:
    """Each label less its prediction from the other groups: (K⁻¹)[G, G]⁻¹ (K⁻¹ y)[G].

    An image's turned copies are in its group. `duals` are [1 + K, S, W].
    """
    copies, count, ways = duals.shape
    if groups is None and copies == 1:
        return duals[0] / jnp.diag(inverse)[:, None]
    if groups is None:
        blocks = jnp.einsum("kili->ikl", inverse.reshape(copies, count, copies, count))
        return jnp.einsum("ik,kiw->iw", jax.vmap(spd_inverse)(blocks)[:, 0], duals)
    groups = jnp.tile(groups, copies)
    within = spd_inverse(jnp.where(groups[:, None] == groups, inverse, 0))
    return within[:count] @ duals.reshape(-1, ways)
