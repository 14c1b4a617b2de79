"""Load any image a user brings as a square of 8-bit RGB."""

import dataclasses
import io
import os
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from sbmtl_jax.data import decoding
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


def load_image(source: ImageSource, size: int) -> np.ndarray:
    """Resizes the whole frame to `size` a side.

    Safe to call from many threads, and never changes `source`.

    Returns:
        uint8 [size, size, 3].

    Raises:
        UnreadableImage: if the source is missing, damaged, too large or in another format.
    """
    if size < 1:
        raise ValueError(f"size must be at least 1, not {size}")
    try:
        image = _opaque(_decode(source, least_side=2 * size))
    except (ImportError, MemoryError):
        raise  # No fault of the image.
    except Exception as error:  # On damaged data, decoders raise nearly every type there is.
        raise UnreadableImage(_name(source), _reason(source, error)) from error
    gap = 3.0 if image.width * image.height > decoding.LARGE_PIXELS else None
    image = image.resize((size, size), Image.Resampling.BICUBIC, reducing_gap=gap)
    return np.array(image.convert("RGB"))


def _name(source: ImageSource) -> str:
    if isinstance(source, StoredImage):
        return source.name
    return os.fspath(source) if isinstance(source, str | os.PathLike) else _NAMELESS


def _decode(source: ImageSource, least_side: int) -> Image.Image:
    if isinstance(source, np.ndarray):
        return decoding.from_array(source)
    if isinstance(source, Image.Image):
        decoding.check_size(*source.size)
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
    raise decoding.Refusal(
        f"it is of type {type(source).__name__}; give a path, bytes, a PIL image or a NumPy array"
    )


def _opaque(image: Image.Image) -> Image.Image:
    """Returns RGB on a white background, or grey, which resizes three times as fast."""
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _reason(source: ImageSource, error: Exception) -> str:
    if isinstance(error, decoding.Refusal):
        return str(error)
    # Only an error from opening a path carries a file name; a decoder's does not.
    if isinstance(error, OSError) and error.filename and isinstance(source, str | os.PathLike):
        if isinstance(error, PermissionError) or Path(source).exists():
            return f"it cannot be opened ({error.strerror}); check that it is a readable file"
        if Path(source).is_symlink():
            return "it is a broken link; mend or remove it"
        return "there is no such file; check the path"
    return "it is damaged or truncated; replace or remove it"
