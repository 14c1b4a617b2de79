"""Products, convolution, pooling and batch normalisation, on maps [N, H, W, C]."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from sbmtl_jax.nets.cpu import convolution as cpu_convolution
from sbmtl_jax.nets.cpu import layers as cpu
from sbmtl_jax.nets.cpu import on_a_cpu
from sbmtl_jax.nets.cpu import products as cpu_products
from sbmtl_jax.nets.multilinear import with_pullbacks
from sbmtl_jax.nets.precision import MIXED, rounded, summed_in_float32
from sbmtl_jax.nets.windows import max_pool, taps, xla_conv

EPSILON = 1e-5


class Tap(NamedTuple):
    """What can be read from a network after one block.

    Attributes:
        patches: [N, H, W, C].
        token: [N, D], if the block has one vector for the image. The last block's is the network's
            final features.
    """

    patches: Array
    token: Array | None = None


# JAX's own gradients would multiply a float32 cotangent, and so in float32.
_mixed_matmul = with_pullbacks(
    summed_in_float32,
    lambda cotangent, y: summed_in_float32(cotangent, y.mT),
    lambda cotangent, x: summed_in_float32(x.mT, cotangent),
)


@on_a_cpu(cpu_products.matmul)
def matmul(x: Array, y: Array, *, precision: str) -> Array:
    """Of x [..., M, K] and y [..., K, N], with the same leading axes."""
    return _mixed_matmul(x, y) if precision == MIXED else x @ y


def linear(x: Array, kernel: Array, precision: str) -> Array:
    """Multiplies the last axis of x by a kernel [in, out]."""
    rows = matmul(x.reshape(-1, len(kernel)), kernel, precision=precision)
    return rows.reshape(*x.shape[:-1], kernel.shape[1])


def dense(features: int, precision: str, name: str) -> nn.Dense:
    return nn.Dense(features, name=name, dot_general=lambda x, y, *_, **__: linear(x, y, precision))


def _plain_conv(x: Array, kernel: Array, stride: int, precision: str) -> Array:
    # An accelerator sums in float32, and has no fast convolution that also returns it.
    return xla_conv(rounded(x, precision), rounded(kernel, precision), stride).astype(x.dtype)


@on_a_cpu(cpu_convolution.convolve)
def convolve(x: Array, kernel: Array, *, stride: int, adapted: bool, precision: str) -> Array:
    """The kernel is [k, k, in, out] and, if `adapted`, an episode's own."""
    if adapted:  # Under `vmap` this is a batched product, where a convolution becomes grouped.
        patches = jnp.concatenate(taps(x, len(kernel), stride), axis=-1)
        return linear(patches, kernel.reshape(-1, kernel.shape[-1]), precision)
    return _plain_conv(x, kernel, stride, precision)


@on_a_cpu(cpu_convolution.convolve_depthwise)
def convolve_depthwise(x: Array, kernel: Array) -> Array:
    """The kernel is [k, k, 1, C]."""
    return xla_conv(x, kernel, 1, groups=x.shape[-1])


@on_a_cpu(cpu.convolve_and_pool)
def convolve_and_pool(
    images: Array, kernel: Array, *, precision: str
) -> tuple[Array, Array, Array]:
    """A convolution at stride 2, max-pooled; and its mean and variance before the pooling."""
    x = _plain_conv(images, kernel, 2, precision)
    return max_pool(x), *moments(x.reshape(-1, x.shape[-1]))


def gelu(x: Array) -> Array:
    """By erf, which costs a third of the erfc that JAX's own takes."""
    return x * (1 + lax.erf(x * 0.5**0.5)) / 2


@on_a_cpu(cpu.softmax)
def softmax(x: Array) -> Array:
    return nn.softmax(x)


def halve(x: Array) -> Array:
    """Averages squares of 2 × 2, or what there is of one at an odd edge."""
    odd = x.shape[1] % 2
    squares = patchify(jnp.pad(x, ((0, 0), (0, odd), (0, odd), (0, 0)), "edge"), 2)
    return squares.reshape(*squares.shape[:3], 4, -1).mean(axis=3)


def patchify(x: Array, size: int) -> Array:
    """Cuts maps into squares, for a convolution whose stride is its size to be a dense layer."""
    count, side = x.shape[0], x.shape[1] // size
    x = x[:, : side * size, : side * size].reshape(count, side, size, side, -1)
    return x.swapaxes(2, 3).reshape(count, side, side, -1)


@on_a_cpu(cpu.sum_rows)
def sum_rows(x: Array) -> Array:
    """Sums x [..., N, C] to [..., C]."""
    return x.sum(axis=-2)


def masked_mean(x: Array, mask: Array | None = None) -> Array:
    """Averages x [..., N, C] to [..., C], over the rows that mask [N] keeps."""
    if mask is None:
        return sum_rows(x) / x.shape[-2]
    return sum_rows(jnp.where(mask[:, None], x, 0)) / mask.sum()


def spatial_mean(x: Array) -> Array:
    return masked_mean(x.reshape(x.shape[0], -1, x.shape[-1]))


def moments(x: Array, mask: Array | None = None) -> tuple[Array, Array]:
    """Returns the mean and variance of each channel of x [..., N, C]."""
    mean = masked_mean(x, mask)
    # About a fixed centre, the gradient saves a pass. The last term is 0, but for its curvature.
    centre = lax.stop_gradient(mean)
    squares = masked_mean(jnp.square(x - centre[..., None, :]), mask)
    return mean, squares - jnp.square(mean - centre)


@on_a_cpu(cpu.shift_and_scale)
def _shift_and_scale(x: Array, mean: Array, gain: Array, bias: Array) -> Array:
    return (x - mean[..., None, :]) * gain[..., None, :] + bias


def standardize(x: Array, mean: Array, variance: Array, scale: Array, bias: Array) -> Array:
    """Normalises x [..., N, C] with moments [..., C], then scales and shifts it."""
    return _shift_and_scale(x, mean, scale * lax.rsqrt(variance + EPSILON), bias)


class Norm(nn.Module):
    """Batch normalisation whose statistics are data.

    With the `statistics` collection mutable it measures the batch and writes what it measured.
    Otherwise it uses the statistics that it is given, whoever measured them.
    """

    features: int

    def setup(self) -> None:
        self.scale = self.param("scale", nn.initializers.ones, (self.features,))
        self.bias = self.param("bias", nn.initializers.zeros, (self.features,))

    def __call__(
        self, x: Array, mask: Array | None = None, measured: tuple[Array, Array] | None = None
    ) -> Array:
        """mask [N] is false for padding. `measured` are the batch's moments, if they are known."""
        rows = x.reshape(-1, self.features)
        if self.is_mutable_collection("statistics"):
            row_mask = None if mask is None else mask.repeat(x.shape[1] * x.shape[2])
            mean, variance = measured or moments(rows, row_mask)
            self.put_variable("statistics", "mean", mean)
            self.put_variable("statistics", "variance", variance)
        mean, variance = (self.get_variable("statistics", name) for name in ("mean", "variance"))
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
