"""ResNets, as a frozen `Trunk` and a `Top` of adaptable blocks over one dictionary of weights."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from sbmtl_jax.nets.convolution import convolve, direct_conv, in_chunks
from sbmtl_jax.nets.layers import Norm, masked_mean, max_pool

_kernel_init = nn.initializers.variance_scaling(2.0, "fan_out", "normal")


@dataclasses.dataclass(frozen=True)
class ResNet:
    """An architecture. The default is ResNet-10; `depths=(2, 2, 2, 2)` is ResNet-18."""

    depths: tuple[int, ...] = (1, 1, 1, 1)
    width: int = 64
    bottleneck: bool = False

    @property
    def places(self) -> list[tuple[int, int]]:
        """Each block's stage, and its position in the stage."""
        return [(stage, i) for stage, depth in enumerate(self.depths) for i in range(depth)]

    @property
    def features(self) -> int:
        return self.channels(-1)

    def channels(self, block: int) -> int:
        return self.width * 2 ** self.places[block][0] * (4 if self.bottleneck else 1)

    def block(self, index: int, adapted: bool) -> "Block":
        stage, position = self.places[index]
        stride = 2 if stage > 0 and position == 0 else 1
        return Block(self.width * 2**stage, stride, self.bottleneck, adapted, name=f"block{index}")


class ConvNorm(nn.Module):
    features: int
    size: int
    stride: int
    adapted: bool

    @nn.compact
    def __call__(self, x: Array, mask: Array | None) -> Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        x = convolve(x, self.param("kernel", _kernel_init, shape), self.stride, self.adapted)
        return Norm(self.features, name="norm")(x, mask)


class Block(nn.Module):
    width: int
    stride: int
    bottleneck: bool
    adapted: bool

    @nn.compact
    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        if self.bottleneck:
            layers = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        else:
            layers = [(self.width, 3, self.stride), (self.width, 3, 1)]
        y = x
        for i, layer in enumerate(layers):
            y = ConvNorm(*layer, self.adapted, name=f"conv{i + 1}")(nn.relu(y) if i else y, mask)
        if y.shape[-1] != x.shape[-1]:
            x = ConvNorm(y.shape[-1], 1, self.stride, self.adapted, name="shortcut")(x, mask)
        return nn.relu(x + y)


def _conv_and_pool(images: Array, kernel: Array) -> tuple[Array, Array, Array]:
    x = direct_conv(images, kernel, 2)
    rows = x.reshape(len(x), -1, x.shape[-1])
    return max_pool(x), masked_mean(rows), masked_mean(jnp.square(rows))


class Stem(nn.Module):
    """A 7 × 7 convolution, normalisation, ReLU and max pooling.

    It pools before it normalises, so the largest map of the network is never stored. That is
    exact once each channel whose scale is negative has been negated around the pooling.
    """

    features: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        kernel = self.param("kernel", _kernel_init, (7, 7, 3, self.features))
        norm = Norm(self.features, name="norm")
        sign = jnp.where(norm.scale < 0, -1, 1).astype(kernel.dtype)
        numbers = images[0].size * 7 * 7 // 4
        pooled, means, squares = in_chunks(_conv_and_pool, images, kernel * sign, numbers)

        def measure() -> tuple[Array, Array]:
            mean = means.mean(axis=0)
            return mean * sign, jnp.maximum(squares.mean(axis=0) - jnp.square(mean), 0)

        return nn.relu(norm.normalize(pooled * sign, measure))


class Trunk(nn.Module):
    """The stem and the first `blocks` blocks. Returns the output of each, [N, H, W, C]."""

    net: ResNet
    blocks: int

    @nn.compact
    def __call__(self, images: Array) -> list[Array]:
        maps = [Stem(self.net.width, name="stem")(images)]
        for index in range(self.blocks):
            maps.append(self.net.block(index, adapted=False)(maps[-1]))
        return maps


class Top(nn.Module):
    """The last `blocks` blocks in matrix form, and the global mean. Returns [N, features]."""

    net: ResNet
    blocks: int

    @property
    def indices(self) -> range:
        return range(len(self.net.places) - self.blocks, len(self.net.places))

    def select(self, tree: dict) -> dict:
        """Picks this module's part from a whole network's parameters or statistics."""
        return {f"block{index}": tree[f"block{index}"] for index in self.indices}

    @nn.compact
    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        for index in self.indices:
            x = self.net.block(index, adapted=True)(x, mask)
        return masked_mean(x.reshape(len(x), -1, x.shape[-1]))


def init_resnet(net: ResNet, key: Array) -> dict:
    """Returns fresh `params` and unit `statistics` for the whole network."""
    variables = Trunk(net, len(net.places)).init(key, jnp.zeros((1, 32, 32, 3)))
    statistics = jax.tree.map_with_path(
        lambda path, x: jnp.full(x.shape, float(path[-1].key == "variance"), x.dtype),
        variables["statistics"],
    )
    return {"params": variables["params"], "statistics": statistics}
