"""Sliding windows as slices. They pad as PyTorch does."""

import functools

import jax.numpy as jnp
from jax import Array, lax


def windows(x: Array, size: int, stride: int, axis: int, fill: float = 0) -> list[Array]:
    """Returns, for each tap of a window that slides along an axis, what the tap passes over."""
    axis, side = axis % x.ndim, x.shape[axis]
    x = jnp.pad(x, [(size // 2 * (a == axis),) * 2 for a in range(x.ndim)], constant_values=fill)
    return [lax.slice_in_dim(x, tap, tap + side, stride, axis) for tap in range(size)]


def taps(x: Array, size: int, stride: int) -> list[Array]:
    """The same for a square window over x [N, H, W, C], row by row."""
    return [tap for row in windows(x, size, stride, 1) for tap in windows(row, size, stride, 2)]


def max_pool(x: Array) -> Array:
    """3 × 3 at stride 2. As a maximum of slices, its gradient needs no scatter."""
    for axis in (1, 2):
        x = functools.reduce(jnp.maximum, windows(x, 3, 2, axis, -jnp.inf))
    return x


def xla_conv(x: Array, kernel: Array, stride: int, groups: int = 1) -> Array:
    padding, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=layout, feature_group_count=groups
    )
