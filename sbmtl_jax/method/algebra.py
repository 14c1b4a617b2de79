"""Linear algebra, in full float32 on every device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

TINY = 1e-12


def unit(x: Array) -> Array:
    """Scales each row to length 1. A row of zeros stays so."""
    return x * lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + TINY)


def full_precision(function: Callable) -> Callable:
    """Keeps a function's matrix products in float32, whatever the run's precision."""

    @functools.wraps(function)
    def exact(*args: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*args)

    return exact


def _invert(matrix: Array) -> Array:
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    half = lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)
    return half.T @ half


@jax.custom_jvp
def spd_inverse(matrix: Array) -> Array:
    """Inverts a symmetric positive definite matrix."""
    # A batched LAPACK call blocks its thread until others of XLA's pool have done its work, so
    # as many such calls as there are cores wait for each other for ever.
    one_by_one = jax.custom_batching.sequential_vmap(_invert)
    return lax.platform_dependent(matrix, cpu=one_by_one, default=_invert)


spd_inverse.defjvps(lambda tangent, inverse, _: -inverse @ tangent @ inverse)
