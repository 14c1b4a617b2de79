"""ResNets (He et al. 2016), as a frozen `Trunk` and a `Top` of adaptable blocks."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict
from jax import Array

from sbmtl_jax.fields import later
from sbmtl_jax.nets.layers import Norm, convolve, convolve_and_pool, halve, spatial_mean
from sbmtl_jax.nets.precision import FULL
from sbmtl_jax.nets.pretrained import Loaded, Pretrained, Renames, Tensors
from sbmtl_jax.nets.windows import max_pool

_kernel_init = nn.initializers.variance_scaling(2.0, "fan_out", "normal")


@dataclasses.dataclass(frozen=True)
class ResNet:
    """An architecture. The default is ResNet-10; `depths=(2, 2, 2, 2)` is ResNet-18.

    Attributes:
        width: of the stem. Each stage doubles it, unless `widths` gives each stage's own.
        deep_stem: the widths of two 3 × 3 convolutions that, with a third, replace the 7 × 7.
        pooled_shortcuts: whether a shortcut averages before it strides (He et al. 2019).
    """

    depths: tuple[int, ...] = (1, 1, 1, 1)
    width: int = 64
    bottleneck: bool = False
    widths: tuple[int, ...] = later(())
    deep_stem: tuple[int, ...] = later(())
    pooled_shortcuts: bool = later(False)

    @property
    def places(self) -> list[tuple[int, int]]:
        """Each block's stage, and its position in the stage."""
        return [(stage, i) for stage, depth in enumerate(self.depths) for i in range(depth)]

    @property
    def features(self) -> int:
        return self.channels(-1)

    def channels(self, block: int) -> int:
        stage, _ = self.places[block]
        if self.widths:
            return self.widths[stage]
        return self.width * 2**stage * (4 if self.bottleneck else 1)

    def block(self, index: int, adapted: bool, precision: str) -> "Block":
        stage, position = self.places[index]
        stride = 2 if stage > 0 and position == 0 else 1
        return Block(self, self.channels(index), stride, precision, adapted, name=f"block{index}")


class ConvNorm(nn.Module):
    features: int
    size: int
    stride: int
    precision: str
    adapted: bool = False

    @nn.compact
    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", _kernel_init, shape)
        x = convolve(x, kernel, stride=self.stride, adapted=self.adapted, precision=self.precision)
        return Norm(self.features, name="norm")(x, mask)


class Block(nn.Module):
    net: ResNet
    features: int
    stride: int
    precision: str
    adapted: bool

    @nn.compact
    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        features, stride = self.features, self.stride
        if self.net.bottleneck:
            layers = [(features // 4, 1, 1), (features // 4, 3, stride), (features, 1, 1)]
        else:
            layers = [(features, 3, stride), (features, 3, 1)]
        y, how = x, (self.precision, self.adapted)
        for i, layer in enumerate(layers):
            y = ConvNorm(*layer, *how, name=f"conv{i + 1}")(nn.relu(y) if i else y, mask)
        if y.shape != x.shape or stride > 1:
            if self.net.pooled_shortcuts and stride > 1:
                x, stride = halve(x), 1
            x = ConvNorm(features, 1, stride, *how, name="shortcut")(x, mask)
        return nn.relu(x + y)


class Stem(nn.Module):
    """A 7 × 7 convolution, normalisation, ReLU and max pooling.

    It pools first, which leaves a quarter as much to normalise. That is exact once each channel
    whose scale is negative has been negated around the pooling.
    """

    features: int
    precision: str

    @nn.compact
    def __call__(self, images: Array) -> Array:
        kernel = self.param("kernel", _kernel_init, (7, 7, 3, self.features))
        norm = Norm(self.features, name="norm")
        sign = jnp.where(norm.scale < 0, -1, 1).astype(kernel.dtype)
        pooled, mean, variance = convolve_and_pool(images, kernel * sign, precision=self.precision)
        return nn.relu(norm(pooled * sign, measured=(mean * sign, variance)))


class Trunk(nn.Module):
    """The stem and the first `blocks` blocks. Returns the output of each, [N, H, W, C]."""

    net: ResNet
    blocks: int
    precision: str = FULL
    adapted: bool = False

    @nn.compact
    def __call__(self, x: Array) -> list[Array]:
        if self.net.deep_stem:
            for i, width in enumerate((*self.net.deep_stem, self.net.width)):
                x = nn.relu(ConvNorm(width, 3, 1 if i else 2, self.precision, name=f"stem{i}")(x))
            maps = [max_pool(x)]
        else:
            maps = [Stem(self.net.width, self.precision, name="stem")(x)]
        for index in range(self.blocks):
            maps.append(self.net.block(index, self.adapted, self.precision)(maps[-1]))
        return maps


class Top(nn.Module):
    """The last `blocks` blocks, and the global mean. Returns [N, features]."""

    net: ResNet
    blocks: int
    precision: str = FULL

    @property
    def indices(self) -> range:
        return range(len(self.net.places) - self.blocks, len(self.net.places))

    def select(self, tree: dict) -> dict:
        """Picks this module's part from a whole network's parameters or statistics."""
        return {f"block{index}": tree[f"block{index}"] for index in self.indices}

    @nn.compact
    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        for index in self.indices:
            x = self.net.block(index, adapted=True, precision=self.precision)(x, mask)
        return spatial_mean(x)


def init_resnet(net: ResNet, key: Array) -> dict:
    """Returns fresh `params` and unit `statistics` for the whole network."""
    variables = Trunk(net, len(net.places)).init(key, jnp.zeros((1, 32, 32, 3)))
    statistics = jax.tree.map_with_path(
        lambda path, x: jnp.full(x.shape, float(path[-1].key == "variance"), x.dtype),
        variables["statistics"],
    )
    return {"params": variables["params"], "statistics": statistics}


_FIRST = r"layer1\.0\.conv1\.weight|embedder\.embedder\.convolution\.weight|trunk\.4\.C1\.weight"
_TO_TIMM: Renames = (
    # From transformers.
    (r"^embedder\.embedder\.convolution", "conv1"),
    (r"^embedder\.embedder\.normalization", "bn1"),
    (r"^encoder\.stages\.(\d)\.layers", lambda found: f"layer{int(found[1]) + 1}"),
    (r"\.layer\.(\d)\.convolution", lambda found: f".conv{int(found[1]) + 1}"),
    (r"\.layer\.(\d)\.normalization", lambda found: f".bn{int(found[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
    # From the CD-FSL benchmark's ResNet-10.
    (r"^trunk\.0\.", "conv1."),
    (r"^trunk\.1\.", "bn1."),
    (r"^trunk\.([4-7])\.", lambda found: f"layer{int(found[1]) - 3}.0."),
    (r"\.C(\d)", r".conv\1"),
    (r"\.BN(\d)", r".bn\1"),
    (r"\.shortcut", ".downsample.0"),
    (r"\.BNshortcut", ".downsample.1"),
)


def read(pretrained: Pretrained) -> Loaded | None:
    """From timm, torchvision, transformers or the CD-FSL benchmark."""
    tensors = pretrained.tensors(r"(?i)resnet(\d+[cdst]?)?", _FIRST, _TO_TIMM)
    if tensors is None:
        return None
    pretrained.require(
        hidden_act="relu", downsample_in_first_stage=False, downsample_in_bottleneck=False
    )
    net = _architecture(tensors)
    params, statistics = {}, {}
    for path, conv, norm in _layers(net, tensors):
        params[path] = {"kernel": tensors.kernel(conv), "norm": tensors.affine(norm)}
        mean, variance = tensors[f"{norm}.running_mean"], tensors[f"{norm}.running_var"]
        statistics[path] = {"norm": {"mean": mean, "variance": variance}}
    tensors.check_all_read(r"layer\d|trunk\.|maxpool")
    return Loaded(net, unflatten_dict(params), unflatten_dict(statistics))


def _architecture(tensors: Tensors) -> ResNet:
    def channels(layer: str) -> int:
        return tensors.shape(f"{layer}.weight")[0]

    stages, bottleneck = range(1, 1 + tensors.count("layer")), "layer1.0.conv3.weight" in tensors
    net = ResNet(
        tuple(tensors.count(f"layer{stage}.") for stage in stages),
        channels("bn1"),
        bottleneck,
        deep_stem=() if "conv1.weight" in tensors else (channels("conv1.0"), channels("conv1.3")),
        pooled_shortcuts="layer2.0.downsample.2.weight" in tensors,
    )
    widths = tuple(channels(f"layer{stage}.0.bn{2 + bottleneck}") for stage in stages)
    usual = all(net.channels(i) == widths[stage] for i, (stage, _) in enumerate(net.places))
    return net if usual else dataclasses.replace(net, widths=widths)


def _layers(net: ResNet, tensors: Tensors) -> list[tuple[tuple[str, ...], str, str]]:
    """Each layer's path in our variables, and timm's names for its convolution and its norm."""
    layers: list = [(("stem",), "conv1", "bn1")]
    if net.deep_stem:
        norms = ("conv1.1", "conv1.4", "bn1")
        layers = [((f"stem{i}",), f"conv1.{3 * i}", norm) for i, norm in enumerate(norms)]
    for index, (stage, position) in enumerate(net.places):
        ours, theirs = f"block{index}", f"layer{stage + 1}.{position}"
        for i in range(1, 4 if net.bottleneck else 3):
            layers.append(((ours, f"conv{i}"), f"{theirs}.conv{i}", f"{theirs}.bn{i}"))
        conv, norm = (f"{theirs}.downsample.{i + net.pooled_shortcuts}" for i in (0, 1))
        if f"{conv}.weight" in tensors:
            layers.append(((ours, "shortcut"), conv, norm))
    return layers
