"""Networks as encoders: read at many depths, or split for fine-tuning."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sbmtl_jax.errors import InputError
from sbmtl_jax.fields import later
from sbmtl_jax.method.parts import Encoder, View
from sbmtl_jax.nets.layers import apply_normalized, masked_mean, spatial_mean
from sbmtl_jax.nets.precision import rounded
from sbmtl_jax.nets.resnet import ResNet, Top, Trunk, init_resnet
from sbmtl_jax.nets.transformer import ViT

# The deviation of the centre-weighted pooling, as a share of the frame.
_CENTRE_WIDTH = 0.2
_GRID, _POOLINGS = 3, ("centre", "deviation", "mean")
# The depths at which a network is read, and the one that also gives a grid, in sixths.
_SIXTHS, _GRID_SIXTHS = (2, 3, 4, 5, 6), 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Views(Encoder):
    """A network read at five depths. Its last view is its final features.

    Attributes:
        net: a Flax module that returns a `Tap` for each block, with `tap_sizes` and `least_side`.
    """

    net: Any
    independent = True

    @property
    def least_side(self) -> int:
        return self.net.least_side

    @property
    def view_sizes(self) -> tuple[int, ...]:
        return tuple(view.size for view in self.view_kinds)

    @property
    def view_kinds(self) -> tuple[View, ...]:
        channels, _ = _at(self.net.tap_sizes, _GRID_SIXTHS)
        views = [View(_GRID**2 * channels, _GRID_SIXTHS / 6, "grid")]
        for sixths in _SIXTHS:
            channels, token = _at(self.net.tap_sizes, sixths)
            views += [View(channels, sixths / 6, pooling) for pooling in _POOLINGS]
            views += [View(token, sixths / 6, "token")] if token else []
        return tuple(views)

    def init(self, key: Array) -> dict:
        images = jnp.zeros((1, self.least_side, self.least_side, 3))
        return {"params": self.net.init(key, images)["params"], "statistics": {}}

    def embed(self, params: Any, statistics: Any | None, images: Array) -> tuple[dict, Any]:
        taps = self.net.apply({"params": params}, images, self.precision)
        views = [_flat(_grid(_at(taps, _GRID_SIXTHS).patches))]
        for patches, token in (_at(taps, sixths) for sixths in _SIXTHS):
            views += [*_pool(patches)] + ([] if token is None else [token])
        return {"views": jnp.concatenate(views, axis=1)}, {}

    def final(self, outputs: dict) -> Array:
        return outputs["views"][:, -self.view_sizes[-1] :]

    def pooled_blocks(self, params: Any, statistics: Any, images: Array) -> tuple[list, Any]:
        taps = self.net.apply({"params": params}, images, self.precision)
        return [spatial_mean(patches) if token is None else token for patches, token in taps], {}

    def for_inference(self, params: Any) -> Any:
        def once(path: tuple, x: Array) -> Array:
            is_dense = path[-1].key == "kernel" and x.ndim == 2
            return rounded(x, self.precision) if is_dense else x

        return jax.tree.map_with_path(once, params)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViTViews(Views):
    net: Any = ViT()
    independent = True
    knows_objects = True

    def split(self, blocks: int) -> Encoder:
        _check_blocks(self, blocks, self.net.depth)
        return _recast(self, SplitViT, adapted_blocks=blocks)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitViT(ViTViews):
    """Gives "maps", the tokens before the last `adapted_blocks` blocks."""

    adapted_blocks: int = 1

    independent = True

    @property
    def tunable(self) -> bool:
        return True

    @property
    def features(self) -> int:
        return self.net.tap_sizes[-1][1]

    @property
    def view_sizes(self) -> tuple[int, ...]:
        return ()

    def embed(self, params: Any, statistics: Any | None, images: Array) -> tuple[dict, Any]:
        inputs = (images, self.net.depth - self.adapted_blocks, self.precision)
        return {"maps": self.net.apply({"params": params}, *inputs, method="trunk")}, {}

    def top_params(self, params: dict) -> dict:
        blocks = (f"block{self.net.depth - 1 - i}" for i in range(self.adapted_blocks))
        return {n: params[n] for n in (*blocks, "norm", "pool", "projection") if n in params}

    def run_top(
        self, params: dict, statistics: Any, maps: Array, mask: Array | None
    ) -> tuple[Array, Any]:
        inputs = (maps, self.adapted_blocks, self.precision)
        return self.net.apply({"params": params}, *inputs, method="top"), {}

    def whole(self) -> Encoder:
        return _recast(self, ViTViews)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNetEncoder(Encoder):
    """Gives "maps", the input of the last `adapted_blocks` blocks; with none, the last mean.

    Attributes:
        feature_noise: in training, the deviations of a random gain and shift for each channel of
            each block's second normalisation (Tseng et al. 2020).
    """

    net: ResNet = ResNet()
    adapted_blocks: int = 0
    feature_noise: tuple = later(())
    independent = True

    @property
    def tunable(self) -> bool:
        return self.adapted_blocks > 0

    @property
    def top(self) -> Top:
        return Top(self.net, self.adapted_blocks, self.precision, parent=None)

    @property
    def features(self) -> int:
        return self.net.features

    @property
    def title(self) -> str:
        layers = (2 + self.net.bottleneck) * sum(self.net.depths) + 2
        width = "" if self.net.width == ResNet().width else f" of width {self.net.width}"
        return self.source or f"ResNet-{layers}{width}"

    @property
    def view_sizes(self) -> tuple[int, ...]:
        return () if self.tunable else (self.features,)

    def init(self, key: Array) -> dict:
        return init_resnet(self.net, key)

    def embed(self, params: Any, statistics: Any | None, images: Array) -> tuple[dict, Any]:
        trunk = Trunk(self.net, len(self.net.places) - self.adapted_blocks, self.precision)
        maps, statistics = apply_normalized(trunk, params, statistics, images)
        return {"maps": maps[-1]} if self.tunable else {"views": spatial_mean(maps[-1])}, statistics

    def top_params(self, params: dict) -> dict:
        return self.top.select(params)

    def run_top(
        self, params: dict, statistics: Any, maps: Array, mask: Array | None
    ) -> tuple[Array, Any]:
        return apply_normalized(self.top, params, statistics, maps, mask)

    def pooled_blocks(self, params: Any, statistics: Any, images: Array) -> tuple[list, Any]:
        trunk = Trunk(self.net, len(self.net.places), self.precision, adapted=True)
        maps, statistics = apply_normalized(trunk, params, statistics, images)
        return list(map(spatial_mean, maps[1:])), statistics

    def for_training(self, params: Any, key: Array) -> Any:
        """Scaling and shifting a normalisation's output is the same as doing so to its weights."""
        if not self.feature_noise:
            return params
        noisy = jax.tree.map(lambda x: x, params)
        for index in range(len(self.net.places)):
            norm = noisy[f"block{index}"]["conv2"]["norm"]
            draws = jax.random.normal(jax.random.fold_in(key, index), (2, len(norm["bias"])))
            gain, shift = 1 + self.feature_noise[0] * draws[0], self.feature_noise[1] * draws[1]
            norm.update(scale=norm["scale"] * gain, bias=norm["bias"] * gain + shift)
        return noisy

    def split(self, blocks: int) -> Encoder:
        _check_blocks(self, blocks, len(self.net.places))
        return _recast(self, ResNetEncoder, adapted_blocks=blocks)

    def whole(self) -> Encoder:
        return dataclasses.replace(self, adapted_blocks=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNetViews(ResNetEncoder):
    """A whole ResNet read at many depths: the last two blocks of every stage but the first.

    Its "maps" are shrunk to a 3 × 3 grid, which makes fine-tuning five times cheaper.
    """

    adapted_blocks: int = 1
    independent = True

    @property
    def _read(self) -> list[int]:
        places = enumerate(self.net.places)
        return [i for i, (stage, at) in places if stage and at >= self.net.depths[stage] - 2]

    @property
    def _grid_block(self) -> int:
        return sum(self.net.depths[:-1]) - 1

    @property
    def view_sizes(self) -> tuple[int, ...]:
        return tuple(view.size for view in self.view_kinds)

    @property
    def view_kinds(self) -> tuple[View, ...]:
        def view(block: int, pooling: str, cells: int = 1) -> View:
            depth = (block + 1) / len(self.net.places)
            return View(cells * self.net.channels(block), depth, pooling)

        pooled = (view(block, pooling) for block in self._read for pooling in _POOLINGS)
        return (view(self._grid_block, "grid", _GRID**2), *pooled)

    def embed(self, params: Any, statistics: Any | None, images: Array) -> tuple[dict, Any]:
        trunk = Trunk(self.net, len(self.net.places), self.precision)
        maps, statistics = apply_normalized(trunk, params, statistics, images)
        views = [_flat(_grid(maps[1 + self._grid_block]))]
        views += [view for index in self._read for view in _pool(maps[1 + index])]
        # The square root tames the long tails of features that follow a ReLU.
        outputs = {"views": _root(jnp.concatenate(views, axis=1))}
        if self.tunable:
            outputs["maps"] = _grid(maps[-1 - self.adapted_blocks])
        return outputs, statistics

    def final(self, outputs: dict) -> Array:
        return outputs["views"][:, -self.features :] ** 2

    def whole(self) -> Encoder:
        return self


def _recast(encoder: Encoder, kind: type, **changes: Any) -> Encoder:
    shared = (f.name for f in dataclasses.fields(kind) if hasattr(encoder, f.name))
    return kind(**{name: getattr(encoder, name) for name in shared} | changes)


def _check_blocks(encoder: Encoder, blocks: int, depth: int) -> None:
    if blocks > depth:
        raise InputError(
            f"--adapted_blocks={blocks} is more than the {depth} of {encoder.title}; lower it."
        )


def _at(blocks: Any, sixths: int) -> Any:
    return blocks[math.ceil(len(blocks) * sixths / 6) - 1]


def _root(x: Array) -> Array:
    """A square root whose gradient at zero, which a ReLU often gives, is not NaN."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _flat(x: Array) -> Array:
    return x.reshape(x.shape[0], -1)


def _pool(x: Array) -> tuple[Array, Array, Array]:
    """Pools x [N, H, H, C] to its centre-weighted mean and deviation, and its plain mean."""
    offsets = (np.arange(x.shape[1]) + 0.5) / x.shape[1] - 0.5
    bell = np.exp(-(offsets[:, None] ** 2 + offsets**2) / (2 * _CENTRE_WIDTH**2)).ravel()
    bell = (bell / bell.mean()).astype(x.dtype)[:, None]
    rows = x.reshape(x.shape[0], -1, x.shape[-1])
    centre = masked_mean(bell * rows)
    deviation = _root(masked_mean(bell * jnp.square(rows - centre[:, None])))
    return centre, deviation, masked_mean(rows)


def _grid(x: Array) -> Array:
    return jax.image.resize(x, (x.shape[0], _GRID, _GRID, x.shape[-1]), "linear")
