"""The `X` and `y` that Python programs pass."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from sbmtl_jax.config import MOST_SUPPORT_IMAGES
from sbmtl_jax.data.images.loading import ImageSource, as_numpy, is_array
from sbmtl_jax.data.sets import ImageSet, spelling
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


def labelled_set(X: Any, y: Any, groups: Any) -> tuple[ImageSet, np.ndarray]:
    """Returns the set, and its classes in the type that `y` has."""
    images = list(itertools.islice(as_images(X), 2 * MOST_SUPPORT_IMAGES))
    if len(images) == 2 * MOST_SUPPORT_IMAGES:  # It may have no end.
        raise InputError(f"X has more images than the limit of {MOST_SUPPORT_IMAGES:,}; use fewer.")
    classes, labels = numbered(y, "y", len(images))
    names = [
        os.fspath(x) if isinstance(x, str | os.PathLike) else f"X[{i}]"
        for i, x in enumerate(images)
    ]
    data = ImageSet(images, labels, tuple(map(str, classes)), names)
    if groups is not None:
        group_names, numbers = numbered(groups, "groups", len(images))
        data = dataclasses.replace(data, groups=numbers, group_names=tuple(map(str, group_names)))
    return data, classes


def joined_classes(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns all the classes, sorted, and the places there of the old and of the new."""
    if (old.dtype.kind == "U") != (new.dtype.kind == "U"):
        kind = "strings" if old.dtype.kind == "U" else "integers"
        raise InputError(f"This classifier's labels are {kind}; give {kind}.")
    every, places = np.unique(np.concatenate([old, new]), return_inverse=True)
    if old.dtype.kind == "U":
        refuse_respelt(old.tolist(), new.tolist())
    return every, places[: len(old)].astype(np.int32), places[len(old) :].astype(np.int32)


def refuse_respelt(known: Sequence[str], others: Iterable[str]) -> None:
    spellings = {spelling(name): name for name in known}
    for name in sorted(set(others) - set(known)):
        if spelling(name) in spellings:
            raise InputError(
                f"The class {name!r} differs from the classifier's {spellings[spelling(name)]!r} "
                "only in case, spacing or notation; spell them alike."
            )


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
