"""Load any image a user brings as a square of 8-bit RGB."""

import dataclasses
import io
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from sbmtl_jax.data.images import decoding, depth
from sbmtl_jax.data.images.bands import on_a_background, split_bands
from sbmtl_jax.data.images.decoding import Picture
from sbmtl_jax.data.images.formats import Refusal, check_size
from sbmtl_jax.data.images.levels import Levels
from sbmtl_jax.errors import InputError


@dataclasses.dataclass(frozen=True, slots=True)
class StoredImage:
    """An encoded image inside a larger file, which `read` fetches when it is wanted."""

    name: str
    read: Callable[[], bytes]


ImageSource = str | os.PathLike | bytes | Image.Image | np.ndarray | StoredImage

# A caller's Pillow image reads its file on first use, which two threads must not do at once.
_FIRST_USE = threading.Lock()
_NAMELESS = "the image"
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImage(InputError):
    """An image that cannot be used. `reason` gives the cause and the remedy, without the path."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name = name
        self.reason = reason

    def named(self, name: str) -> "UnreadableImage":
        """The same error, with a name if the image has no path."""
        return UnreadableImage(name if self.name == _NAMELESS else self.name, self.reason)

    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.reason}."


def load_image(source: ImageSource, size: int, levels: Levels = Levels()) -> np.ndarray:
    """Resizes the whole frame to `size` a side.

    Safe to call from many threads, and never changes `source`.

    Returns:
        uint8 [size, size, 3].

    Raises:
        UnreadableImage: if the source is missing, damaged, too large or in another format.
    """
    return read_image(source, size, levels)[0]


def read_image(
    source: ImageSource, size: int, levels: Levels
) -> tuple[np.ndarray, np.ndarray | None]:
    """`load_image`, and a deep image's colours as they are stored."""
    if size < 1:
        raise ValueError(f"size must be at least 1, not {size}")
    image, deep = _upright(source, 2 * size, levels)
    gap = 3.0 if image.width * image.height > decoding.LARGE_PIXELS else None
    image = image.resize((size, size), Image.Resampling.BICUBIC, reducing_gap=gap)
    return np.array(image.convert("RGB")), deep


def preview(source: ImageSource, side: int, levels: Levels) -> Image.Image:
    """For a person to look at: in its own proportions, and at most `side` pixels a side."""
    image, _ = _upright(source, side, levels)
    image.thumbnail((side, side))
    return image


def _upright(
    source: ImageSource, least_side: int, levels: Levels
) -> tuple[Image.Image, np.ndarray | None]:
    try:
        return _render(_decode(source, least_side), levels)
    except (ImportError, MemoryError):
        raise  # No fault of the image.
    except Exception as error:  # On damaged data, decoders raise nearly every type there is.
        raise UnreadableImage(_name(source), _reason(source, error)) from error


def is_array(value: object) -> bool:
    """Whether it is NumPy's, JAX's or PyTorch's, or the like. A data frame is none."""
    return hasattr(value, "__dlpack__")


def as_numpy(array: Any) -> np.ndarray:
    """NumPy has no bfloat16, and PyTorch hands over only what is detached and on the host."""
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        array = array.float() if "bfloat16" in str(array.dtype) else array
    array = np.asarray(array)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _name(source: ImageSource) -> str:
    if isinstance(source, StoredImage):
        return source.name
    return os.fspath(source) if isinstance(source, str | os.PathLike) else _NAMELESS


def _decode(source: ImageSource, least_side: int) -> Picture:
    if is_array(source):
        pixels = as_numpy(source)
        first, height, last = pixels.shape if pixels.ndim == 3 else (0, 0, 0)
        channels_first = last > 4 and (0 < first <= 4 or 0 < first < min(height, last))
        return Picture(np.moveaxis(pixels, 0, -1) if channels_first else pixels)
    if isinstance(source, Image.Image):
        check_size(*source.size)
        with _FIRST_USE:
            source.load()
            copy = source.copy()
        return decoding.from_pillow(copy)
    if isinstance(source, StoredImage):
        source = source.read()
    if isinstance(source, bytes):
        return decoding.from_file(io.BytesIO(source), "", least_side)
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        with path.open("rb") as file:
            return decoding.from_file(file, path.name, least_side)
    raise Refusal(
        f"it is of type {type(source).__name__}; give a path, bytes, a PIL image or an array"
    )


def _render(picture: Picture, levels: Levels) -> tuple[Image.Image, np.ndarray | None]:
    """Returns upright RGB or grey, which resizes three times as fast, and any deep colours."""
    image, deep = picture.pixels, None
    if isinstance(image, np.ndarray) or image.has_transparency_data or levels.bands:
        colours, opacity = split_bands(picture, levels.bands)
        deep = colours if depth.is_deep(colours) else None
        colours = depth.to_8_bits(colours, None if levels.window == "each" else levels.window)
        image = Image.fromarray(colours[..., 0] if colours.shape[2] == 1 else colours)
        if picture.inverted:
            image = ImageOps.invert(image)
        if opacity is not None:
            image = on_a_background(image, opacity)
    elif image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    turn = _TURNS.get(picture.orientation)
    return (image if turn is None else image.transpose(turn)), deep


def _reason(source: ImageSource, error: Exception) -> str:
    if isinstance(error, Refusal):
        return str(error)
    # Only an error from opening a path carries a file name; a decoder's does not.
    if isinstance(error, OSError) and error.filename and isinstance(source, str | os.PathLike):
        if isinstance(error, PermissionError) or Path(source).exists():
            return f"it cannot be opened ({error.strerror}); check that it is a readable file"
        if Path(source).is_symlink():
            return "it is a broken link; mend or remove it"
        return "there is no such file; check the path"
    return "it is damaged or truncated; replace or remove it"
