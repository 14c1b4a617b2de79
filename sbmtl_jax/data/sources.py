"""Turn the value of `--data` or `--support` into an `ImageSet`."""

import os

import numpy as np

from sbmtl_jax.data.folders import read_class_folders
from sbmtl_jax.data.sets import ImageSet, LabelColumns


def open_images(spec: str | os.PathLike, columns: LabelColumns = LabelColumns()) -> ImageSet:  # noqa: B008
    """Opens `digits` or a folder of class folders."""
    return _digits() if spec == "digits" else read_class_folders(spec)


def _digits() -> ImageSet:
    from sklearn.datasets import load_digits  # Slow to import, and seldom needed.

    digits = load_digits()
    images = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    names = [f"{label}/{i:04d}" for i, label in enumerate(digits.target)]
    return ImageSet(list(images), digits.target.astype(np.int32), tuple("0123456789"), names)
