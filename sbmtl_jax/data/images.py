"""Decode any image a user brings into a square of 8-bit RGB."""

import io
import os

import numpy as np
from PIL import Image, ImageOps

from sbmtl_jax.errors import InputError

ImageSource = str | os.PathLike | bytes | Image.Image | np.ndarray


class UnreadableImage(InputError):
    """An image that cannot be decoded; `reason` says why, without the path."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name = name
        self.reason = reason

    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.reason}."


def load_image(source: ImageSource, size: int, zoom: float = 1.0) -> np.ndarray:
    """Resizes the whole frame to `size * zoom` a side; returns its uint8 [size, size, 3] centre."""
    side = int(size * zoom)
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"
    try:
        if isinstance(source, np.ndarray):
            image = Image.fromarray(source)
        elif isinstance(source, Image.Image):
            image = source.copy()
        else:
            with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as file:
                image = ImageOps.exif_transpose(file)
    except OSError as error:
        raise UnreadableImage(name, "it is damaged or no image; replace or remove it") from error
    pixels = np.array(image.convert("RGB").resize((side, side), Image.Resampling.BICUBIC))
    start = (side - size) // 2
    return pixels[start : start + size, start : start + size]
