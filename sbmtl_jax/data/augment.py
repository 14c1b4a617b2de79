"""Keyed augmentation, on the device."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

TEST_COPIES = 17
_LUMA = (0.299, 0.587, 0.114)


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """A random resized crop, colour jitter and flips.

    Attributes:
        area: the range of the crop's share of the frame.
        jitter: how far brightness, contrast and saturation may be scaled from 1.
        flips: whether the image may be flipped top to bottom, and left to right.
    """

    area: tuple[float, float]
    jitter: tuple[float, float, float]
    flips: tuple[bool, bool]


TRAINING = Augmentation((0.08, 1.0), (0.4, 0.4, 0.4), (False, True))
PRESETS = {
    "default": Augmentation((0.5, 0.9), (0.1, 0.1, 0.05), (True, True)),
    "cropdisease": Augmentation((0.5, 0.9), (0.2, 0.2, 0.05), (True, True)),
    "chestx": Augmentation((0.6, 0.95), (0.1, 0.1, 0.0), (False, False)),
}


def augment(augmentation: Augmentation, frames: Array, size: int, key: Array) -> Array:
    """Draws one view [size, size, 3] of each square frame [N, F, F, 3]. Values are 0 to 255."""

    def view(frame: Array, uniform: Array) -> Array:
        image = _crop(augmentation, frame, size, uniform[:6])
        return _jitter(augmentation, image, uniform[6:])

    return jax.vmap(view)(frames, jax.random.uniform(key, (len(frames), 9)))


def _crop(augmentation: Augmentation, frame: Array, size: int, uniform: Array) -> Array:
    low, high = augmentation.area
    area = low + (high - low) * uniform[0]
    # Aspect ratios from 3:4 to 4:3, as far as a crop of this area fits in the frame.
    log_aspect = (2 * uniform[1] - 1) * jnp.minimum(math.log(4 / 3), -jnp.log(area))
    extent = len(frame) * jnp.sqrt(area * jnp.exp(jnp.array([log_aspect, -log_aspect])))
    corner = uniform[2:4] * (len(frame) - extent)
    flipped = (uniform[4:6] < 0.5) & jnp.array(augmentation.flips)
    centres = (jnp.arange(size) + 0.5) / size
    for axis in (0, 1):
        shares = jnp.where(flipped[axis], 1 - centres, centres)
        frame = _interpolate(frame, corner[axis] + extent[axis] * shares - 0.5, axis)
    return frame


def _interpolate(image: Array, positions: Array, axis: int) -> Array:
    """Linear, from two neighbours. `jax.image` would multiply by a whole matrix of weights."""
    before = jnp.floor(positions)
    first, second = (image.take(before.astype(int) + i, axis, mode="clip") for i in (0, 1))
    share = (positions - before).reshape(-1, *[1] * (2 - axis))
    return jax.lax.optimization_barrier((1 - share) * first + share * second)


def _jitter(augmentation: Augmentation, image: Array, uniform: Array) -> Array:
    brightness, contrast, saturation = 1 + (2 * uniform - 1) * jnp.array(augmentation.jitter)

    def grey(image: Array) -> Array:
        return sum(weight * image[..., i : i + 1] for i, weight in enumerate(_LUMA))  # type: ignore[return-value]

    def blend(base: Array | float, image: Array, factor: Array) -> Array:
        return jnp.clip(base + factor * (image - base), 0, 255)

    image = blend(0.0, image, brightness)
    image = blend(grey(image).mean(), image, contrast)
    return blend(grey(image), image, saturation)
