"""Pooling and normalisation."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from sbmtl_jax.nets.convolution import windows

EPSILON = 1e-5


def max_pool(x: Array) -> Array:
    """3 × 3 at stride 2. As a maximum of slices its gradient is several times faster on a CPU."""
    for axis in (1, 2):
        x = functools.reduce(jnp.maximum, windows(x, 3, 2, axis, -jnp.inf))
    return x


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
