"""Matrix products, and their gradients in the layouts that XLA multiplies fastest."""

import math

import jax.numpy as jnp
from jax import Array, lax

from sbmtl_jax.nets.multilinear import with_pullbacks
from sbmtl_jax.nets.precision import FULL, MIXED, rounded, summed_in_float32

_keep = lax.optimization_barrier


def matmul(x: Array, y: Array, *, precision: str) -> Array:
    return _PRODUCTS[precision](x, y)


def _to_left(cotangent: Array, right: Array) -> Array:
    if 4 * cotangent.size > right.size:
        return cotangent @ right.mT
    # The barriers make XLA transpose the cotangent, where the kernel is far larger.
    return _keep(right @ _keep(cotangent.mT)).mT


def _to_right(cotangent: Array, left: Array) -> Array:
    # JAX's own rule gives it transposed, which makes Adam's pass over it four times slower.
    return left.mT @ cotangent


def _mixed(x: Array, y: Array, subscripts: str = "...mk,...kn->...mn") -> Array:
    operands = (_keep(rounded(z, MIXED)) for z in (x, y))
    return jnp.einsum(subscripts, *operands, preferred_element_type=jnp.float32)


def _mixed_rows_alike(x: Array, y: Array) -> Array:
    """With AMX, XLA sums one or two leftover rows in another order, so none is left over.

    Otherwise an image's features would depend on its place in a batch, whose rows are in a matrix.
    """
    if x.ndim > 2:
        return _mixed(x, y)
    return _mixed(jnp.pad(x, ((0, -len(x) % 4), (0, 0))), y)[: len(x)]


def _mixed_to_left(cotangent: Array, right: Array) -> Array:
    return _mixed(cotangent, right, "...mn,...kn->...mk")


def _mixed_to_right(cotangent: Array, left: Array) -> Array:
    """XLA falls back to float32 for a transposed left operand, unless a reshape makes it copy."""
    *batch, rows, columns = left.shape
    tiles = _keep(rounded(left, MIXED).reshape(*batch, rows, -1, math.gcd(columns, 32)))
    transposed = _keep(jnp.moveaxis(tiles, -3, -1)).reshape(*batch, columns, rows)
    return summed_in_float32(transposed, _keep(rounded(cotangent, MIXED)))


_PRODUCTS = {
    FULL: with_pullbacks(jnp.matmul, _to_left, _to_right),
    MIXED: with_pullbacks(_mixed_rows_alike, _mixed_to_left, _mixed_to_right),
}
