"""Matrix products, and their gradients in the layouts that XLA multiplies fastest."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from sbmtl_jax.nets.multilinear import with_pullbacks
from sbmtl_jax.nets.precision import FULL, MIXED, rounded, summed_in_float32

_keep = lax.optimization_barrier


def matmul(x: Array, y: Array, *, precision: str) -> Array:
    return _PRODUCTS[precision](x, y)


def _mixed(x: Array, y: Array) -> Array:
    return summed_in_float32(*(_keep(rounded(z, MIXED)) for z in (x, y)))


def _mixed_after_copying(x: Array, y: Array) -> Array:
    """XLA falls back to float32 for a transposed operand, which a flat barrier makes it copy."""
    return summed_in_float32(*(_keep(rounded(z, MIXED).ravel()).reshape(z.shape) for z in (x, y)))


def _with_gradients(forward: Callable, multiply: Callable) -> Callable[..., Array]:
    def to_left(cotangent: Array, right: Array) -> Array:
        if 4 * cotangent.size > right.size:
            return multiply(cotangent, right.mT)
        # The barriers make XLA transpose the cotangent, where the kernel is far larger.
        return _keep(multiply(right, _keep(cotangent.mT))).mT

    def to_right(cotangent: Array, left: Array) -> Array:
        # JAX's own rule gives it transposed, which makes Adam's pass over it four times slower.
        return multiply(left.mT, cotangent)

    return with_pullbacks(forward, to_left, to_right)


_PRODUCTS = {
    FULL: _with_gradients(jnp.matmul, jnp.matmul),
    MIXED: _with_gradients(_mixed, _mixed_after_copying),
}
