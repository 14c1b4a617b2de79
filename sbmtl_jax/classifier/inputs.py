"""The `X` and `y` that Python programs pass."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from sbmtl_jax.data.images.loading import ImageSource, as_numpy, is_array
from sbmtl_jax.errors import InputError


def as_images(X: Any, one_image: bool = False) -> Iterable[ImageSource]:
    """Reads no further into an iterator than its own reader has.

    `one_image` says that three axes may be the channels and sides of one image.
    """
    shape = tuple(getattr(X, "shape", ()))
    if len(shape) == 2:
        table = as_numpy(X)
        if shape[1] != 1 or table.dtype.kind in "biuf":
            raise InputError(
                "X is a table or one grey image; give one column of paths, or [images, height, "
                "width]."
            )
        return list(table[:, 0])
    single = isinstance(X, str | bytes | os.PathLike | Mapping) or not isinstance(X, Iterable)
    if single or (len(shape) == 3 and shape[2] <= 4):
        raise InputError("X must be a list of images or of their paths; for one image, give [X].")
    if len(shape) == 3 and one_image:
        raise InputError(
            f"X has shape {shape}, which may be one image or {shape[0]} grey ones; give [X] for "
            "one, or list(X) for several."
        )
    return X if isinstance(X, list | tuple | np.ndarray) else map(_snapshot, X)


def _snapshot(image: Any) -> ImageSource:
    """An iterator may write its next image over this one."""
    if is_array(image):
        return as_numpy(image).copy()
    if isinstance(image, Image.Image):
        with contextlib.suppress(Exception):  # Reading it will name the fault.
            return image.copy()
    return bytes(image) if isinstance(image, bytearray | memoryview) else image


def numbered(values: Any, name: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted distinct values, and each value's index among them."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list, with one value for each image.")
    items = list(map(_plain, as_numpy(values) if hasattr(values, "shape") else values))
    if len(items) != count or not count:
        raise InputError(f"X has {count} images and {name} has {len(items)} values; give one each.")
    whole = all(isinstance(x, int) or (isinstance(x, float) and x.is_integer()) for x in items)
    if not whole and not all(isinstance(x, str) for x in items):
        raise InputError(
            f"{name} must be one column, all strings or all integers, with none missing."
        )
    distinct, indices = np.unique(items, return_inverse=True)
    return distinct, indices.astype(np.int32)


def _plain(value: Any) -> Any:
    """A Python value from a NumPy or PyTorch one, or from a row of one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return _plain(value[0]) if isinstance(value, list | tuple) and len(value) == 1 else value
