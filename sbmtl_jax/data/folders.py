"""Find the images in a folder tree."""

import os
from collections.abc import Iterator
from pathlib import Path

from sbmtl_jax.data.sets import ImageSet, number_values
from sbmtl_jax.errors import InputError

_SUFFIXES = {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif"}


def find_images(path: str | os.PathLike) -> Iterator[Path]:
    """Yields one file, or every image under a folder, in sorted order."""
    path = Path(path)
    if path.is_file():
        yield path
        return
    for child in sorted(path.iterdir(), key=lambda child: child.name):
        if not child.name.startswith(".") and (child.is_dir() or child.suffix.lower() in _SUFFIXES):
            yield from find_images(child)


def read_class_folders(root: str | os.PathLike) -> ImageSet:
    """Reads a folder that has one subfolder a class."""
    root = Path(root)
    if not root.is_dir():
        raise InputError(f"There is no folder {root}; check the path.")
    images = [path for path in find_images(root) if path.parent != root]
    labels, classes = number_values([path.relative_to(root).parts[0] for path in images])
    return ImageSet(images, labels, classes, [p.relative_to(root).as_posix() for p in images])
