"""The ResNet and the vision transformer as encoders."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from sbmtl_jax.method.parts import Encoder
from sbmtl_jax.nets.layers import apply_normalized
from sbmtl_jax.nets.resnet import ResNet, Top, Trunk, init_resnet


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNetEncoder(Encoder):
    """Gives "maps", the input of the last `adapted_blocks` blocks; with none, the last mean."""

    net: ResNet = ResNet()
    adapted_blocks: int = 0

    @property
    def top(self) -> Top:
        return Top(self.net, self.adapted_blocks, parent=None)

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
