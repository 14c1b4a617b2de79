"""The convolution and the normalisation that every network here is built from."""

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


def windows(x: Array, size: int, stride: int, fill: float = 0.0) -> list[Array]:
    """Returns, for each tap of a size × size window, the pixels that it passes over."""
    _, height, width, _ = x.shape
    margin = (size // 2, size // 2)
    x = jnp.pad(x, ((0, 0), margin, margin, (0, 0)), constant_values=fill)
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
    product = patches.reshape(-1, depth) @ kernel.reshape(depth, features)
    return product.reshape(*patches.shape[:-1], features)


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


def masked_mean(x: Array, mask: Array | None) -> Array:
    """Averages x [N, ..., C] to [C], over the rows that mask [N] keeps."""
    if mask is None:
        return x.reshape(-1, x.shape[-1]).mean(axis=0)
    rows = x.reshape(len(x), -1, x.shape[-1]).mean(axis=1)
    return jnp.where(mask[:, None], rows, 0).sum(axis=0) / mask.sum()


def moments(x: Array, mask: Array | None = None) -> tuple[Array, Array]:
    """Returns each channel's mean and variance."""
    mean = masked_mean(x, mask)
    return mean, masked_mean(jnp.square(x - mean), mask)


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
        return self.normalize(x, lambda: moments(x, mask))

    def normalize(self, x: Array, measure: Callable[[], tuple[Array, Array]]) -> Array:
        if self.is_mutable_collection("statistics"):
            mean, variance = measure()
            self.put_variable("statistics", "mean", mean)
            self.put_variable("statistics", "variance", variance)
        mean, variance = (self.get_variable("statistics", name) for name in ("mean", "variance"))
        return (x - mean) * (self.scale * lax.rsqrt(variance + EPSILON)) + self.bias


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
