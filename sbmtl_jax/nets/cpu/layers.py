"""Sums, normalisation and the stem."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from sbmtl_jax.nets.cpu.convolution import direct_conv, in_chunks
from sbmtl_jax.nets.multilinear import with_pullbacks
from sbmtl_jax.nets.windows import max_pool

_LANES = 16


def softmax(x: Array) -> Array:
    """XLA does not vectorise a reduction of the last axis either."""
    largest = _fold(jnp.maximum, lax.stop_gradient(x), -jnp.inf).max(axis=-1, keepdims=True)
    powers = lax.optimization_barrier(jnp.exp(x - largest))
    return powers * (1 / _fold(jnp.add, powers, 0).sum(axis=-1, keepdims=True))


def _fold(combine: Callable, x: Array, neutral: float) -> Array:
    """Shortens the last axis to one vector register."""
    *whole, rest = jnp.split(x, list(range(_LANES, x.shape[-1], _LANES)), axis=-1)
    padding = [(0, 0)] * (x.ndim - 1) + [(0, _LANES - rest.shape[-1])]
    folded = functools.reduce(combine, whole, jnp.pad(rest, padding, constant_values=neutral))
    return lax.optimization_barrier(folded)


def sum_rows(x: Array) -> Array:
    """XLA vectorises a sum over leading axes only if it is a product."""
    ones = jnp.ones(x.shape[:-1], x.dtype)
    return jnp.einsum("...n,...nc->...c", ones, lax.optimization_barrier(x))


def _repeat_rows(x: Array, rows: int) -> Array:
    def repeat(x: Array) -> Array:
        return jnp.broadcast_to(x[..., None, :], (*x.shape[:-1], rows, x.shape[-1]))

    return with_pullbacks(repeat, sum_rows)(x)


def shift_and_scale(x: Array, mean: Array, gain: Array, bias: Array) -> Array:
    """Its gradient has two sums over the rows, not three."""
    centre, rows = lax.stop_gradient(mean), x.shape[-2]
    shift = bias + (centre - mean) * gain
    return (x - centre[..., None, :]) * _repeat_rows(gain, rows) + _repeat_rows(shift, rows)


def convolve_and_pool(
    images: Array, kernel: Array, *, precision: str
) -> tuple[Array, Array, Array]:
    """A few images at a time, so that the largest map of the network is never stored."""

    def one_chunk(images: Array, kernel: Array) -> tuple[Array, Array, Array]:
        x = direct_conv(images, kernel, 2, precision)
        rows = x.reshape(len(x), -1, x.shape[-1])
        means, squares = (sum_rows(y) / rows.shape[1] for y in (rows, jnp.square(rows)))
        return max_pool(x), means, squares

    numbers = math.prod(images.shape[1:]) * len(kernel) ** 2 // 4
    pooled, means, squares = in_chunks(one_chunk, images, kernel, numbers)
    mean = means.mean(axis=0)
    return pooled, mean, jnp.maximum(squares.mean(axis=0) - jnp.square(mean), 0)
