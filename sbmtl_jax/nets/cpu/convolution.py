"""One convolution in three forms, and the choice among them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from sbmtl_jax.nets.cpu import winograd
from sbmtl_jax.nets.cpu.products import matmul
from sbmtl_jax.nets.multilinear import with_pullbacks
from sbmtl_jax.nets.precision import FULL, MIXED
from sbmtl_jax.nets.windows import taps, windows, xla_conv

# XLA's convolution of maps this small is up to 100 times slower than a matrix product.
_SMALL_MAP = 4
# The numbers in a chunk's largest array: what stays in the cache.
_CHUNK = 2**20
# With fewer channels, gathering the patches costs more than bfloat16 saves.
_DEEP_MAP = 32
_COSTS = {FULL: 1.0, MIXED: 0.5}  # Of a multiplication.
_keep = lax.optimization_barrier


def convolve(x: Array, kernel: Array, *, stride: int, adapted: bool, precision: str) -> Array:
    """Only the matrix form gains from bfloat16, so the others stay in float32 where they win."""
    if len(kernel) == 1:
        return matrix_conv(x, kernel, stride, precision)
    if stride == 1 and len(kernel) == 3 and winograd.pays(x.shape, _COSTS[precision]):
        return winograd_conv(x, kernel)
    deep = precision == MIXED and x.shape[-1] >= _DEEP_MAP
    form = matrix_conv if adapted or deep or x.shape[1] <= _SMALL_MAP else direct_conv
    patch_numbers = math.prod(x.shape[1:]) * len(kernel) ** 2 // stride**2
    one_chunk = functools.partial(form, stride=stride, precision=precision)
    return in_chunks(one_chunk, x, kernel, patch_numbers)


def convolve_depthwise(x: Array, kernel: Array) -> Array:
    weights = kernel.reshape(-1, kernel.shape[-1])
    return functools.reduce(jnp.add, map(jnp.multiply, taps(x, len(kernel), 1), weights))


def in_chunks(function: Callable, images: Array, kernel: Array, numbers: int) -> Any:
    """`function(images, kernel)`, for as few images as keep the kernel busy.

    A chunk's arrays, of `numbers` for each image, stay in the cache, where a batch's do not. A
    gradient recomputes them, which costs less than reading them back.
    """
    count = len(images)
    chunks = count // math.ceil(max(_CHUNK, kernel.size) / numbers)
    if chunks < 2:
        return function(images, kernel)
    size = math.ceil(count / chunks)
    # A size that divides the count saves a padded copy.
    size = next((n for n in range(size, size // 2, -1) if count % n == 0), size)
    padded = jnp.pad(images, [(0, -count % size)] + [(0, 0)] * 3)
    one = jax.checkpoint(lambda chunk: function(chunk, kernel), prevent_cse=False)
    outputs = lax.map(one, padded.reshape(-1, size, *images.shape[1:]))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], outputs)


def direct_conv(x: Array, kernel: Array, stride: int, precision: str = FULL) -> Array:
    """XLA's own convolution, with matrix products as its gradients: several times faster."""
    image, shape = jax.ShapeDtypeStruct(x.shape, x.dtype), kernel.shape

    def to_images(cotangent: Array, kernel: Array) -> Array:
        conv = functools.partial(matrix_conv, kernel=kernel, stride=stride, precision=precision)
        return jax.linear_transpose(conv, image)(cotangent)[0]

    def to_kernel(cotangent: Array, x: Array) -> Array:
        patches = _keep(jnp.moveaxis(x, -1, 0))
        for axis in (-1, -2):
            patches = _keep(jnp.stack(windows(patches, shape[0], stride, axis)))
        rows = cotangent.reshape(-1, shape[-1])
        return matmul(patches.reshape(-1, len(rows)), rows, precision=precision).reshape(shape)

    forward = functools.partial(xla_conv, stride=stride)
    return with_pullbacks(forward, to_images, to_kernel)(x, kernel)


def matrix_conv(x: Array, kernel: Array, stride: int, precision: str = FULL) -> Array:
    """Patches times a matrix, whose gradient stays fast inside `lax.scan`."""
    patches = jnp.concatenate(taps(x, len(kernel), stride), axis=-1)
    depth, features = patches.shape[-1], kernel.shape[-1]
    product = matmul(
        patches.reshape(-1, depth), kernel.reshape(depth, features), precision=precision
    )
    return product.reshape(*patches.shape[:-1], features)


def winograd_conv(x: Array, kernel: Array) -> Array:
    """3 × 3 at stride 1, with a quarter of the multiplications. It needs float32."""
    exact = functools.partial(matmul, precision=FULL)

    def conv(multiply: Callable, x: Array, kernel: Array) -> Array:
        tiles = winograd.transform_tiles(x)
        product = multiply(tiles.reshape(*tiles.shape[:2], -1, x.shape[-1]), kernel)
        y = winograd.interpolate(product.reshape(*tiles.shape[:-1], -1))
        return y[:, : x.shape[1], : x.shape[2]]

    @jax.checkpoint
    def one_row(tiles: Array, kernel: Array) -> Array:
        return exact(tiles, _keep(winograd.transform_kernel(kernel, 0)))

    def row_by_row(tiles: Array, kernel: Array) -> Array:
        return jnp.stack(list(map(one_row, jnp.unstack(tiles), map(_keep, jnp.unstack(kernel)))))

    half = winograd.transform_kernel(kernel, 0)
    if kernel.size > _CHUNK:  # Transformed whole, it would not stay in the cache.
        return conv(row_by_row, x, half)
    whole = _keep(winograd.transform_kernel(_keep(half), 1))
    return in_chunks(functools.partial(conv, exact), x, whole, 3 * math.prod(x.shape[1:]))
