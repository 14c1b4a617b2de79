"""The ResNet and the vision transformer as encoders."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sbmtl_jax.method.parts import Encoder
from sbmtl_jax.nets.layers import apply_normalized, masked_mean
from sbmtl_jax.nets.resnet import ResNet, Top, Trunk, init_resnet
from sbmtl_jax.nets.vit import ViT

# The deviation of the centre-weighted pooling, as a share of the frame.
_CENTRE_WIDTH = 0.2
_GRID = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNetEncoder(Encoder):
    """Gives "maps", the input of the last `adapted_blocks` blocks; with none, the last mean."""

    net: ResNet = ResNet()
    adapted_blocks: int = 0
    independent = True

    @property
    def top(self) -> Top:
        return Top(self.net, self.adapted_blocks, parent=None)

    @property
    def title(self) -> str:
        layers = (2 + self.net.bottleneck) * sum(self.net.depths) + 2
        width = "" if self.net.width == ResNet().width else f" of width {self.net.width}"
        return self.source or f"ResNet-{layers}{width}"

    @property
    def view_sizes(self) -> tuple[int, ...]:
        return () if self.adapted_blocks else (self.net.features,)

    def init(self, key: Array) -> dict:
        return init_resnet(self.net, key)

    def embed(self, params: Any, statistics: Any | None, images: Array) -> tuple[dict, Any]:
        trunk = Trunk(self.net, len(self.net.places) - self.adapted_blocks)
        maps, statistics = apply_normalized(trunk, params, statistics, images)
        if self.adapted_blocks:
            return {"maps": maps[-1]}, statistics
        return {"views": jnp.mean(maps[-1], axis=(1, 2))}, statistics


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNetViews(ResNetEncoder):
    """A whole ResNet read at many depths: the last two blocks of every stage but the first.

    Its "maps" are shrunk to a 3 × 3 grid, which makes fine-tuning five times cheaper.
    """

    independent = True

    @property
    def _read(self) -> list[int]:
        places = enumerate(self.net.places)
        return [i for i, (stage, at) in places if stage and at >= self.net.depths[stage] - 2]

    @property
    def _layout_block(self) -> int:
        return sum(self.net.depths[:-1]) - 1

    @property
    def view_sizes(self) -> tuple[int, ...]:
        pooled = (self.net.channels(index) for index in self._read for _ in range(3))
        return (_GRID**2 * self.net.channels(self._layout_block), *pooled)

    def embed(self, params: Any, statistics: Any | None, images: Array) -> tuple[dict, Any]:
        trunk = Trunk(self.net, len(self.net.places))
        maps, statistics = apply_normalized(trunk, params, statistics, images)
        views = [_grid(maps[1 + self._layout_block]).reshape(len(images), -1)]
        views += [view for index in self._read for view in _pool(maps[1 + index])]
        # The square root tames the long tails of features that follow a ReLU.
        outputs = {"views": jnp.sqrt(jnp.concatenate(views, axis=1))}
        if self.adapted_blocks:
            outputs["maps"] = _grid(maps[-1 - self.adapted_blocks])
        return outputs, statistics


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViTViews(Encoder):
    """A vision transformer read at five depths. Its last view is the final class token."""

    net: ViT = ViT()
    independent = True

    @property
    def view_sizes(self) -> tuple[int, ...]:
        return (_GRID**2 * self.net.width, *[self.net.width] * (4 * 5))

    def init(self, key: Array) -> dict:
        variables = self.net.init(key, jnp.zeros((1, self.net.patch, self.net.patch, 3)))
        return {"params": variables["params"], "statistics": {}}

    def embed(self, params: Any, statistics: Any | None, images: Array) -> tuple[dict, Any]:
        blocks: Any = self.net.apply({"params": params}, images)
        read = [blocks[-(-self.net.depth * sixths // 6) - 1] for sixths in range(2, 7)]
        side = images.shape[1] // self.net.patch
        maps = [tokens[:, 1:].reshape(len(images), side, side, -1) for tokens in read]
        views = [_grid(maps[2]).reshape(len(images), -1)]
        for tokens, patches in zip(read, maps, strict=True):
            views += [*_pool(patches), tokens[:, 0]]
        return {"views": jnp.concatenate(views, axis=1)}, {}


def _pool(x: Array) -> tuple[Array, Array, Array]:
    """Pools x [N, H, H, C] to its centre-weighted mean and deviation, and its plain mean."""
    offsets = (np.arange(x.shape[1]) + 0.5) / x.shape[1] - 0.5
    bell = np.exp(-(offsets[:, None] ** 2 + offsets**2) / (2 * _CENTRE_WIDTH**2)).ravel()
    bell = (bell / bell.mean()).astype(x.dtype)[:, None]
    rows = x.reshape(len(x), -1, x.shape[-1])
    centre = masked_mean(bell * rows)
    deviation = jnp.sqrt(masked_mean(bell * jnp.square(rows - centre[:, None])))
    return centre, deviation, masked_mean(rows)


def _grid(x: Array) -> Array:
    return jax.image.resize(x, (len(x), _GRID, _GRID, x.shape[-1]), "linear")
