"""ConvNeXt (Liu et al. 2022), from timm or transformers."""

import flax.linen as nn
from jax import Array

from sbmtl_jax.nets.layers import Tap, convolve_depthwise, dense, gelu, patchify, spatial_mean
from sbmtl_jax.nets.precision import FULL
from sbmtl_jax.nets.pretrained import Loaded, Pretrained

_EPSILON = 1e-6


class _Block(nn.Module):
    precision: str

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        y = convolve_depthwise(x, self.param("kernel", nn.initializers.normal(), (7, 7, 1, width)))
        y += self.param("bias", nn.initializers.zeros, (width,))
        y = dense(4 * width, self.precision, "fc1")(nn.LayerNorm(_EPSILON, name="norm")(y))
        y = dense(width, self.precision, "fc2")(gelu(y))
        return x + y * self.param("gain", nn.initializers.constant(1e-6), (width,))


class ConvNeXt(nn.Module):
    """Returns a `Tap` for every block. The default is ConvNeXt-T."""

    depths: tuple[int, ...] = (3, 3, 9, 3)
    widths: tuple[int, ...] = (96, 192, 384, 768)
    patch: int = 4
    last_epsilon: float = _EPSILON

    @property
    def least_side(self) -> int:
        return self.patch * 2 ** (len(self.depths) - 1)

    @property
    def tap_sizes(self) -> list[tuple[int, int]]:
        *inner, last = (self.widths[i] for i, depth in enumerate(self.depths) for _ in range(depth))
        return [*((width, 0) for width in inner), (last, last)]

    @nn.compact
    def __call__(self, x: Array, precision: str = FULL) -> list[Tap]:
        taps = []
        for stage, (depth, width) in enumerate(zip(self.depths, self.widths, strict=True)):
            down = dense(width, precision, f"down{stage}")
            norm = nn.LayerNorm(_EPSILON, name=f"norm{stage}")
            x = down(patchify(norm(x), 2)) if stage else norm(down(patchify(x, self.patch)))
            for position in range(depth):
                x = _Block(precision, name=f"block{stage}_{position}")(x)
                taps.append(Tap(x))
        return [*taps[:-1], Tap(x, nn.LayerNorm(self.last_epsilon, name="norm")(spatial_mean(x)))]


_KINDS = r"convnext(_(tiny|small|base|large|xlarge))?"
_ANCHOR = r"stages\.0\.blocks\.0\.conv_dw\.weight|encoder\.stages\.0\.layers\.0\.dwconv\.weight"
_TO_TIMM = (
    (r"^embeddings\.patch_embeddings", "stem.0"),
    (r"^embeddings\.layernorm", "stem.1"),
    (r"^layernorm", "head.norm"),
    (r"^encoder\.", ""),
    (r"\.layers\.", ".blocks."),
    ("downsampling_layer", "downsample"),
    ("dwconv", "conv_dw"),
    ("layernorm", "norm"),
    ("pwconv", "mlp.fc"),
    ("layer_scale_parameter", "gamma"),
)


def read(pretrained: Pretrained) -> Loaded | None:
    if (tensors := pretrained.tensors(_KINDS, _ANCHOR, _TO_TIMM)) is None:
        return None
    pretrained.require(hidden_act="gelu")
    stages = range(tensors.count("stages."))
    net = ConvNeXt(
        tuple(tensors.count(f"stages.{i}.blocks.") for i in stages),
        tuple(tensors.shape(f"stages.{i}.blocks.0.gamma")[0] for i in stages),
        tensors.shape("stem.0.weight")[-1],
        pretrained.config.get("layer_norm_eps", _EPSILON),
    )
    params = {"norm": tensors.affine("head.norm")}
    for i, depth in enumerate(net.depths):
        params[f"down{i}"] = tensors.dense(f"stages.{i}.downsample.1" if i else "stem.0")
        params[f"norm{i}"] = tensors.affine(f"stages.{i}.downsample.0" if i else "stem.1")
        for position in range(depth):
            at = f"stages.{i}.blocks.{position}"
            params[f"block{i}_{position}"] = {
                "kernel": tensors.kernel(f"{at}.conv_dw"),
                "bias": tensors[f"{at}.conv_dw.bias"],
                "norm": tensors.affine(f"{at}.norm"),
                "fc1": tensors.dense(f"{at}.mlp.fc1"),
                "fc2": tensors.dense(f"{at}.mlp.fc2"),
                "gain": tensors[f"{at}.gamma"],
            }
    tensors.check_all_read(r"stages\.|stem\.")
    return Loaded(net, params, {})
