"""One convolution in three forms, and the choice among them. All pad as PyTorch does."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from sbmtl_jax.nets.cpu import winograd

# On a CPU, XLA's convolution of maps this small is up to 100 times slower than a matrix product.
_SMALL_MAP = 4
# The numbers in a chunk's largest array: what stays in a CPU's cache.
_CHUNK = 2**20
_keep = lax.optimization_barrier


@functools.partial(jax.jit, static_argnums=(2, 3))  # So that layers of one shape are traced once.
def convolve(x: Array, kernel: Array, stride: int, adapted: bool = False) -> Array:
    """Convolves x [N, H, W, in] with kernel [k, k, in, out], which if `adapted` is an episode's."""
    form = matrix_conv if adapted or x.shape[1] <= _SMALL_MAP else direct_conv
    if jax.default_backend() != "cpu":
        return form(x, kernel, stride)
    if len(kernel) == 1:
        return matrix_conv(x, kernel, stride)
    # Winograd's form needs full precision and `Compiled`'s options, and `Compiled` asks for both.
    exact = jax.config.values["jax_default_matmul_precision"] == "highest"
    if exact and stride == 1 and len(kernel) == 3 and winograd.pays(x.shape):
        return winograd_conv(x, kernel)
    patch_numbers = x[0].size * len(kernel) ** 2 // stride**2
    return in_chunks(functools.partial(form, stride=stride), x, kernel, patch_numbers)


def in_chunks(function: Callable, images: Array, kernel: Array, numbers: int) -> Any:
    """`function(images, kernel)`, on a CPU for as few images as keep the kernel busy.

    A chunk's arrays, of `numbers` for each image, stay in the cache, where a batch's do not. A
    gradient recomputes them, which costs less than reading them back.
    """
    count = len(images)
    chunks = count // -(-max(_CHUNK, kernel.size) // numbers)
    if chunks < 2 or jax.default_backend() != "cpu":
        return function(images, kernel)
    size = -(-count // chunks)
    # A size that divides the count saves a padded copy.
    size = next((n for n in range(size, size // 2, -1) if count % n == 0), size)
    padded = jnp.pad(images, [(0, -count % size)] + [(0, 0)] * 3)
    one = jax.checkpoint(lambda chunk: function(chunk, kernel), prevent_cse=False)
    outputs = lax.map(one, padded.reshape(-1, size, *images.shape[1:]))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], outputs)


def direct_conv(x: Array, kernel: Array, stride: int) -> Array:
    """XLA's own convolution. On a CPU its gradients are matrix products, several times faster."""

    def plain(x: Array, kernel: Array) -> Array:
        padding = [(len(kernel) // 2,) * 2] * 2
        return lax.conv_general_dilated(
            x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )

    def gradients(inputs: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
        x, kernel = inputs
        (x_gradient,) = jax.vjp(lambda x: matrix_conv(x, kernel, stride), x)[1](cotangent)
        patches = _keep(jnp.moveaxis(x, -1, 0))
        for axis in (-1, -2):
            patches = _keep(jnp.stack(windows(patches, len(kernel), stride, axis)))
        rows = cotangent.reshape(-1, kernel.shape[-1])
        return x_gradient, (patches.reshape(-1, len(rows)) @ rows).reshape(kernel.shape)

    if jax.default_backend() != "cpu":
        return plain(x, kernel)
    conv = jax.custom_vjp(plain)
    conv.defvjp(lambda *inputs: (plain(*inputs), inputs), gradients)
    return conv(x, kernel)


def matrix_conv(x: Array, kernel: Array, stride: int) -> Array:
    """Patches times a matrix.

    Its gradient stays fast inside `lax.scan`, and with a kernel for each episode `vmap` makes it
    a batched product where a convolution would become a grouped one.
    """
    size = len(kernel)
    rows = windows(x, size, stride, 1)
    patches = jnp.concatenate([tap for row in rows for tap in windows(row, size, stride, 2)], -1)
    depth, features = patches.shape[-1], kernel.shape[-1]
    product = _product(patches.reshape(-1, depth), kernel.reshape(depth, features))
    return product.reshape(*patches.shape[:-1], features)


def winograd_conv(x: Array, kernel: Array) -> Array:
    """3 × 3 at stride 1, with a quarter of the multiplications."""

    def conv(multiply: Callable, x: Array, kernel: Array) -> Array:
        tiles = winograd.transform_tiles(x)
        product = multiply(tiles.reshape(*tiles.shape[:2], -1, x.shape[-1]), kernel)
        y = winograd.interpolate(product.reshape(*tiles.shape[:-1], -1))
        return y[:, : x.shape[1], : x.shape[2]]

    @jax.checkpoint
    def one_row(tiles: Array, kernel: Array) -> Array:
        return _product(tiles, _keep(winograd.transform_kernel(kernel, 0)))

    def row_by_row(tiles: Array, kernel: Array) -> Array:
        return jnp.stack(list(map(one_row, jnp.unstack(tiles), map(_keep, jnp.unstack(kernel)))))

    half = winograd.transform_kernel(kernel, 0)
    if kernel.size > _CHUNK:  # Transformed whole, it would not stay in the cache.
        return conv(row_by_row, x, half)
    whole = _keep(winograd.transform_kernel(_keep(half), 1))
    return in_chunks(functools.partial(conv, _product), x, whole, 3 * x[0].size)


def windows(x: Array, size: int, stride: int, axis: int, fill: float = 0) -> list[Array]:
    """Returns, for each tap of a window that slides along an axis, what the tap passes over."""
    axis, side = axis % x.ndim, x.shape[axis]
    x = jnp.pad(x, [(size // 2 * (a == axis),) * 2 for a in range(x.ndim)], constant_values=fill)
    return [lax.slice_in_dim(x, tap, tap + side, stride, axis) for tap in range(size)]


@jax.custom_vjp
def _product(patches: Array, kernel: Array) -> Array:
    return patches @ kernel


def _product_gradients(inputs: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    # JAX's own rule gives the kernel's gradient transposed, which makes Adam's pass over it four
    # times slower. The barriers make XLA transpose the cotangent, where the kernel is far larger.
    patches, kernel = inputs
    if 4 * cotangent.size > kernel.size:
        return cotangent @ kernel.mT, patches.mT @ cotangent
    return _keep(kernel @ _keep(cotangent.mT)).mT, patches.mT @ cotangent


_product.defvjp(lambda *inputs: (_product(*inputs), inputs), _product_gradients)
