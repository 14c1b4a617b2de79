"""The convolution and the normalisation that every network here is built from."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

EPSILON = 1e-5
# On a CPU, XLA's convolution of maps this small is up to 100 times slower than a matrix product.
SMALL_MAP = 4


def direct_conv(x: Array, kernel: Array, stride: int) -> Array:
    """Convolves x [N, H, W, in] with kernel [k, k, in, out], padded as PyTorch pads."""
    padding = [(kernel.shape[0] // 2,) * 2] * 2
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def windows(x: Array, size: int, stride: int) -> list[Array]:
    """Returns, for each tap of a size × size window, the pixels that it passes over."""
    _, height, width, _ = x.shape
    margin = (size // 2, size // 2)
    x = jnp.pad(x, ((0, 0), margin, margin, (0, 0)))
    return [
        lax.slice(
            x, (0, i, j, 0), (len(x), i + height, j + width, x.shape[3]), (1, stride, stride, 1)
        )
        for i in range(size)
        for j in range(size)
    ]


def matrix_conv(x: Array, kernel: Array, stride: int) -> Array:
    """`direct_conv` as patches times a matrix.

    Its gradient stays fast inside `lax.scan`, and with a kernel for each episode `vmap` makes it
    a batched product where a convolution would become a grouped one.
    """
    patches = jnp.concatenate(windows(x, kernel.shape[0], stride), axis=-1)
    depth, features = patches.shape[-1], kernel.shape[-1]
    product = _product(patches.reshape(-1, depth), kernel.reshape(depth, features))
    return product.reshape(*patches.shape[:-1], features)


@jax.custom_vjp
def _product(patches: Array, kernel: Array) -> Array:
    return patches @ kernel


def _product_gradients(inputs: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    # JAX's own rule gives the kernel's gradient transposed, which makes Adam's pass over it four
    # times slower. The barrier keeps XLA from transposing the kernel in place of the cotangent.
    patches, kernel = inputs
    keep = lax.optimization_barrier
    return keep(kernel @ keep(cotangent.T)).T, patches.T @ cotangent


_product.defvjp(lambda *inputs: (_product(*inputs), inputs), _product_gradients)


def max_pool(x: Array) -> Array:
    """3 × 3 at stride 2. As a maximum of slices its gradient is several times faster on a CPU."""
    for axis in (1, 2):
        size, padding = x.shape[axis], [(int(a == axis),) * 2 for a in range(x.ndim)]
        x = jnp.pad(x, padding, constant_values=-jnp.inf)
        x = functools.reduce(
            jnp.maximum, [lax.slice_in_dim(x, i, i + size, 2, axis) for i in range(3)]
        )
    return x


def image_by_image(function: Callable[[Array, Any], Any], images: Array, weights: Any) -> Any:
    """Computes `function(images, weights)`, on a CPU one image at a time.

    One image's maps stay in the processor's cache, where a batch's do not. Derivatives take the
    whole batch, because a convolution's gradient is slow inside a loop.
    """
    if jax.default_backend() != "cpu":
        return function(images, weights)

    @jax.custom_jvp
    def mapped(images: Array, weights: Any) -> Any:
        outputs = lax.map(lambda image: function(image[None], weights), images)
        return jax.tree.map(lambda x: x[:, 0], outputs)

    mapped.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return mapped(images, weights)


def sum_rows(x: Array) -> Array:
    """Sums x [..., N, C] to [..., C]. On a CPU, XLA vectorises this only if it is a product."""
    if jax.default_backend() != "cpu":
        return x.sum(axis=-2)
    ones = jnp.ones(x.shape[:-1], x.dtype)
    return jnp.einsum("...n,...nc->...c", ones, lax.optimization_barrier(x), precision="highest")


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def repeat_rows(x: Array, rows: int) -> Array:
    """Broadcasts x [..., C] to [..., rows, C], with `sum_rows` as its gradient."""
    return jnp.broadcast_to(x[..., None, :], (*x.shape[:-1], rows, x.shape[-1]))


repeat_rows.defvjp(lambda x, rows: (repeat_rows(x, rows), None), lambda _, __, g: (sum_rows(g),))


def masked_mean(x: Array, mask: Array | None = None) -> Array:
    """Averages x [..., N, C] to [..., C], over the rows that mask [N] keeps."""
    if mask is None:
        return sum_rows(x) / x.shape[-2]
    return sum_rows(jnp.where(mask[:, None], x, 0)) / mask.sum()


def moments(x: Array, mask: Array | None = None) -> tuple[Array, Array]:
    """Returns the mean and variance of each channel of x [..., N, C]."""
    mean = masked_mean(x, mask)
    # The variance is least at the mean, so no gradient flows through it.
    return mean, masked_mean(jnp.square(x - lax.stop_gradient(mean)[..., None, :]), mask)


def standardize(x: Array, mean: Array, variance: Array, scale: Array, bias: Array) -> Array:
    """Normalises x [..., N, C] with moments [..., C], then scales and shifts it."""
    gain, rows = scale * lax.rsqrt(variance + EPSILON), x.shape[-2]
    # Equal to (x − mean) × gain + bias, with two sums over the rows in its gradient, not three.
    centre = lax.stop_gradient(mean)
    shift = bias + (centre - mean) * gain
    return (x - centre[..., None, :]) * repeat_rows(gain, rows) + repeat_rows(shift, rows)


class Norm(nn.Module):
    """Batch normalisation whose statistics are data.

    With the `statistics` collection mutable it measures the batch and writes what it measured.
    Otherwise it uses the statistics that it is given, whoever measured them.
    """

    features: int

    def setup(self) -> None:
        self.scale = self.param("scale", nn.initializers.ones, (self.features,))
        self.bias = self.param("bias", nn.initializers.zeros, (self.features,))

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        rows = x.reshape(-1, self.features)
        row_mask = None if mask is None else mask.repeat(len(rows) // len(x))
        return self.normalize(x, lambda: moments(rows, row_mask))

    def normalize(self, x: Array, measure: Callable[[], tuple[Array, Array]]) -> Array:
        if self.is_mutable_collection("statistics"):
            mean, variance = measure()
            self.put_variable("statistics", "mean", mean)
            self.put_variable("statistics", "variance", variance)
        mean, variance = (self.get_variable("statistics", name) for name in ("mean", "variance"))
        rows = x.reshape(-1, self.features)
        return standardize(rows, mean, variance, self.scale, self.bias).reshape(x.shape)


def apply_normalized(
    module: nn.Module, params: Any, statistics: Any | None, *inputs: Any
) -> tuple[Any, Any]:
    """Applies a module under the given statistics or, given None, under those of its inputs.

    Returns the output and the statistics that were used.
    """
    if statistics is not None:
        return module.apply({"params": params, "statistics": statistics}, *inputs), statistics
    output, measured = module.apply({"params": params}, *inputs, mutable=["statistics"])
    return output, measured.get("statistics", {})
