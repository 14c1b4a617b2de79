"""The vision transformer of DINOv2."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

_EPSILON = 1e-6


class _Block(nn.Module):
    heads: int
    hidden: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        images, tokens, width = x.shape
        y = nn.LayerNorm(_EPSILON, name="norm1")(x)
        query, key, value = (
            nn.Dense(width, name=name)(y).reshape(images, tokens, self.heads, -1).swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        attention = nn.softmax((query * query.shape[-1] ** -0.5) @ key.swapaxes(2, 3))
        y = (attention @ value).swapaxes(1, 2).reshape(x.shape)
        x += nn.Dense(width, name="output")(y) * self.param("gain1", nn.initializers.ones, (width,))

        y = nn.Dense(self.hidden, name="fc1")(nn.LayerNorm(_EPSILON, name="norm2")(x))
        y = nn.Dense(width, name="fc2")(nn.gelu(y, approximate=False))
        return x + y * self.param("gain2", nn.initializers.ones, (width,))


class ViT(nn.Module):
    """Returns every block's tokens [N, 1 + patches, width], each through the final norm.

    `grid` is the side, in patches, of the images that the position embeddings were learned on.
    """

    width: int = 384
    depth: int = 12
    heads: int = 6
    hidden: int = 1536
    patch: int = 14
    grid: int = 37

    @nn.compact
    def __call__(self, images: Array) -> list[Array]:
        count, side = len(images), images.shape[1] // self.patch
        patches = images[:, : side * self.patch, : side * self.patch]
        patches = patches.reshape(count, side, self.patch, side, -1).swapaxes(2, 3)
        x = nn.Dense(self.width, name="patches")(patches.reshape(count, side * side, -1))

        normal = nn.initializers.normal(0.02)
        positions = jax.image.resize(
            self.param("positions", normal, (self.grid, self.grid, self.width)),
            (side, side, self.width),
            jax.image.ResizeMethod.CUBIC_PYTORCH,
            antialias=False,
        )
        token = jnp.tile(self.param("class_token", normal, (self.width,)), (count, 1, 1))
        x = jnp.concatenate([token, x + positions.reshape(-1, self.width)], axis=1)

        norm = nn.LayerNorm(_EPSILON, name="norm")
        outputs = []
        for index in range(self.depth):
            x = _Block(self.heads, self.hidden, name=f"block{index}")(x)
            outputs.append(norm(x))
        return outputs
