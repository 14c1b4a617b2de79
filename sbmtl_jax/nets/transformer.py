"""The vision transformer (Dosovitskiy et al. 2021) that DINOv2, SigLIP and CLIP all are."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from sbmtl_jax.fields import later
from sbmtl_jax.nets.layers import Tap, dense, gelu, linear, matmul, patchify, softmax
from sbmtl_jax.nets.precision import FULL
from sbmtl_jax.nets.pretrained import Renames, Tensors

_ACTIVATIONS: dict[str, Any] = {
    "gelu": gelu,
    "gelu_pytorch_tanh": nn.gelu,
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
}
# By width, for a file that has no config.json.
_USUAL_HEADS = {192: 3, 384: 6, 768: 12, 1024: 16}


class _Layer(nn.Module):
    heads: int
    hidden: int
    activation: str
    epsilon: float
    precision: str

    def project(self, x: Array, features: int, name: str) -> Array:
        """A dense layer. If its parameters hold "a" and "b", their product adds to its kernel."""
        layer = dense(features, self.precision, name)
        y, params = layer(x), layer.variables["params"]
        if "a" not in params:
            return y
        # Apart from the kernel, they need no gradient of its size, and episodes can share it.
        return y + linear(linear(x, params["a"], self.precision), params["b"], self.precision)

    def attend(self, asking: Array, tokens: Array) -> Array:
        """softmax(Q Kᵀ / √d) V in each head, with the queries Q from `asking`."""
        width = tokens.shape[-1]
        query, key, value = (
            self.project(x, width, name).reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)
            for name, x in (("query", asking), ("key", tokens), ("value", tokens))
        )
        scores = matmul(query * query.shape[-1] ** -0.5, key.mT, precision=self.precision)
        mixed = matmul(softmax(scores), value, precision=self.precision)
        mixed = mixed.swapaxes(1, 2).reshape(asking.shape)
        return self.project(mixed, width, "output")

    def perceptron(self, x: Array) -> Array:
        y = self.project(nn.LayerNorm(self.epsilon, name="norm2")(x), self.hidden, "fc1")
        return self.project(_ACTIVATIONS[self.activation](y), x.shape[-1], "fc2")


class _Block(_Layer):
    layer_scale: bool

    @nn.compact
    def __call__(self, x: Array, wanted: int | None = None) -> Array:
        """Returns only the first `wanted` tokens, if that is given."""
        first, second = (
            self.param(name, nn.initializers.ones, x.shape[-1:]) if self.layer_scale else 1
            for name in ("gain1", "gain2")
        )
        y = nn.LayerNorm(self.epsilon, name="norm1")(x)
        x = x[:, :wanted] + self.attend(y[:, :wanted], y) * first
        return x + self.perceptron(x) * second


class _AttentionPool(_Layer):
    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        probe = self.param("probe", nn.initializers.normal(0.02), (1, tokens.shape[-1]))
        x = self.attend(_for_each_image(probe, tokens), tokens)
        return (x + self.perceptron(x))[:, 0]


def _for_each_image(tokens: Array, images: Array) -> Array:
    return jnp.broadcast_to(tokens, (images.shape[0], *tokens.shape))


class ViT(nn.Module):
    """Returns a `Tap` for every block, each through the final norm. The default is DINOv2-small.

    Attributes:
        grid: the side, in patches, of the images that the position embeddings were learned on.
        class_token: without one, attention pools the last block's patches.
        registers: tokens that belong to no patch, and that nothing reads.
        first_norm: whether the tokens are normalised before the first block.
        antialias: whether the position embeddings are smoothed when they are shrunk.
        projection: the size of a linear map of the last token, if there is one.
    """

    width: int = 384
    depth: int = 12
    heads: int = 6
    hidden: int = 1536
    patch: int = 14
    grid: int = 37
    class_token: bool = later(True)
    registers: int = later(0)
    layer_scale: bool = later(True)
    first_norm: bool = later(False)
    activation: str = later("gelu")
    epsilon: float = later(1e-6)
    antialias: bool = later(False)
    projection: int = later(0)

    @property
    def least_side(self) -> int:
        return self.patch

    @property
    def tap_sizes(self) -> list[tuple[int, int]]:
        """The channels of each tap's patches and token; 0 for no token."""
        inner = (self.width, self.width if self.class_token else 0)
        return [*[inner] * (self.depth - 1), (self.width, self.projection or self.width)]

    @nn.compact
    def __call__(self, images: Array, precision: str = FULL) -> list[Tap]:
        x, side = self._tokens(images, precision), images.shape[1] // self.patch
        norm, taps = nn.LayerNorm(self.epsilon, name="norm"), []
        for index in range(self.depth):
            x = self._block(index, precision)(x)
            tokens = norm(x)
            patches = tokens[:, -(side**2) :].reshape(-1, side, side, self.width)
            taps.append(Tap(patches, tokens[:, 0] if self.class_token else None))
        return [*taps[:-1], taps[-1]._replace(token=self._final(tokens, precision))]

    @nn.compact
    def trunk(self, images: Array, blocks: int, precision: str) -> Array:
        """The tokens after the first `blocks` blocks, [N, T, width]."""
        x = self._tokens(images, precision)
        for index in range(blocks):
            x = self._block(index, precision)(x)
        return x

    @nn.compact
    def top(self, x: Array, blocks: int, precision: str) -> Array:
        """From the tokens before the last `blocks` blocks to the final features."""
        for index in range(self.depth - blocks, self.depth):
            is_last = index == self.depth - 1
            x = self._block(index, precision)(x, 1 if is_last and self.class_token else None)
        return self._final(nn.LayerNorm(self.epsilon, name="norm")(x), precision)

    def _tokens(self, images: Array, precision: str) -> Array:
        patches = dense(self.width, precision, "patches")(patchify(images, self.patch))
        x = (patches + self._positions(patches.shape[1:])).reshape(images.shape[0], -1, self.width)
        if self.class_token:
            x = jnp.concatenate([_for_each_image(self._extra_tokens(), images), x], axis=1)
        return nn.LayerNorm(self.epsilon, name="first_norm")(x) if self.first_norm else x

    def _block(self, index: int, precision: str) -> _Block:
        return _Block(*self._layer(precision), self.layer_scale, name=f"block{index}")

    def _layer(self, precision: str) -> tuple[int, int, str, float, str]:
        return self.heads, self.hidden, self.activation, self.epsilon, precision

    def _final(self, tokens: Array, precision: str) -> Array:
        if self.class_token:
            x = tokens[:, 0]
        else:
            x = _AttentionPool(*self._layer(precision), name="pool")(tokens)
        return dense(self.projection, precision, "projection")(x) if self.projection else x

    def _positions(self, shape: tuple[int, ...]) -> Array:
        normal, methods = nn.initializers.normal(0.02), jax.image.ResizeMethod
        learned = self.param("positions", normal, (self.grid, self.grid, self.width))
        # PyTorch takes another cubic when it antialiases.
        method = methods.CUBIC if self.antialias else methods.CUBIC_PYTORCH
        return jax.image.resize(learned, shape, method, antialias=self.antialias)

    def _extra_tokens(self) -> Array:
        normal = nn.initializers.normal(0.02)
        tokens = [self.param("class_token", normal, (self.width,))]
        if self.registers:
            tokens += [self.param("registers", normal, (self.registers, self.width))]
        return jnp.vstack(tokens)


# From the names in transformers, which differ by model and by release, to ours.
RENAMES: Renames = (
    (r"^vision_model\.", ""),
    (r"^(encoder\.)?layers?\.", "block."),
    (r"(attention\.attention\.query|\w+\.q_proj)", "query"),
    (r"(attention\.attention\.key|\w+\.k_proj)", "key"),
    (r"(attention\.attention\.value|\w+\.v_proj)", "value"),
    (r"(attention\.output\.dense|\w+\.o(ut)?_proj)", "output"),
    (r"(intermediate\.dense|mlp\.fc1)", "fc1"),
    (r"(output\.dense|mlp\.fc2)", "fc2"),
    (r"(layernorm_before|layer_norm1)", "norm1"),
    (r"(layernorm_after|layer_norm2)", "norm2"),
    (r"^(post_)?layernorm", "norm"),
    (r"patch_embedding(s\.projection)?", "patches"),
    (r"position_embedding(s|\.weight)", "positions"),
    (r"(cls_token|class_embedding)", "class_token"),
)


def read_transformer(
    config: dict, tensors: Tensors, activation: str, epsilon: float, **family: Any
) -> tuple[ViT, dict]:
    """The network, and those parameters that all families share. `family` are its other fields."""
    width, _, patch, _ = tensors.shape("embeddings.patches.weight")
    positions = tensors["embeddings.positions"].reshape(-1, width)
    net = ViT(
        width=width,
        depth=tensors.count("block."),
        heads=config.get("num_attention_heads") or _USUAL_HEADS.get(width, 0),
        hidden=tensors.shape("block.0.fc1.weight")[0],
        patch=patch,
        grid=math.isqrt(len(positions) - ("embeddings.class_token" in tensors)),
        class_token="embeddings.class_token" in tensors,
        layer_scale="block.0.layer_scale1.lambda1" in tensors,
        activation=config.get("hidden_act", activation),
        epsilon=config.get("layer_norm_eps", epsilon),
        **family,
    )
    if not net.heads:
        raise ValueError("no config.json beside it gives its num_attention_heads")
    if net.activation not in _ACTIVATIONS:
        raise ValueError(f"its config.json sets hidden_act to {net.activation}")
    params = {
        "patches": tensors.dense("embeddings.patches"),
        "positions": positions[net.class_token :].reshape(net.grid, net.grid, width),
        "norm": tensors.affine("norm"),
    }
    if net.class_token:
        params["class_token"] = tensors["embeddings.class_token"].ravel() + positions[0]
    for index in range(net.depth):
        at, linears = f"block.{index}", ("query", "key", "value", "output", "fc1", "fc2")
        block: dict = {name: tensors.dense(f"{at}.{name}") for name in linears}
        block |= {name: tensors.affine(f"{at}.{name}") for name in ("norm1", "norm2")}
        if net.layer_scale:
            block |= {f"gain{i}": tensors[f"{at}.layer_scale{i}.lambda1"] for i in (1, 2)}
        params[f"block{index}"] = block
    tensors.check_all_read(r"block\.|embeddings\.(?!register_tokens)")
    return net, params
