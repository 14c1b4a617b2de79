"""Sums, normalisation and the stem."""

import math

import jax.numpy as jnp
from jax import Array, lax

from sbmtl_jax.nets.cpu.convolution import direct_conv, in_chunks
from sbmtl_jax.nets.multilinear import with_pullbacks
from sbmtl_jax.nets.windows import max_pool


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
