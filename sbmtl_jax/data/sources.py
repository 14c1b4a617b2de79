"""Turn the value of `--data` or `--support` into an `ImageSet`."""

import dataclasses
import os
from pathlib import Path

import numpy as np

from sbmtl_jax.data.folders import read_class_folders
from sbmtl_jax.data.formats import format_by_name
from sbmtl_jax.data.label_files import read_label_file
from sbmtl_jax.data.sets import ImageSet, LabelColumns
from sbmtl_jax.errors import InputError

_NO_COLUMNS = LabelColumns()
_CHOICES = "a folder of class folders, a label CSV or `digits`"


def open_images(spec: str | os.PathLike, columns: LabelColumns = _NO_COLUMNS) -> ImageSet:
    """Opens class folders, a label CSV or `digits`. A folder of that name is `./digits`."""
    if spec == "digits":
        _refuse_columns(spec, columns)
        return _digits()
    if spec == "":  # An unset shell variable, which `Path` would take for the current folder.
        raise InputError(f"The path to the labelled images is empty; give {_CHOICES}.")
    path = Path(spec).expanduser()  # Shells leave the tilde in `--data=~/images` alone.
    if path.is_dir():
        _refuse_columns(spec, columns)
        return read_class_folders(path)
    if not path.exists():
        raise InputError(f"There is no file or folder {path}; give {_CHOICES}.")
    if format_by_name(path.name):
        raise InputError(f"{path} is a single image; give {_CHOICES}.")
    if path.suffix.lower() in (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"):
        raise InputError(f"{path} is an archive; unpack it first.")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f'{path} is a workbook; save its sheet as "CSV UTF-8".')
    return read_label_file(path, columns)


def _refuse_columns(spec: str | os.PathLike, columns: LabelColumns) -> None:
    for flag, value in dataclasses.asdict(columns).items():
        if value:
            raise InputError(
                f"--{flag} applies to a label CSV, and {spec} is not one; "
                "drop the flag or give the CSV."
            )


def _digits() -> ImageSet:
    from sklearn.datasets import load_digits  # Slow to import, and seldom needed.

    digits = load_digits()
    images = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    names = [f"{label}/{i:04d}" for i, label in enumerate(digits.target)]
    return ImageSet(list(images), digits.target.astype(np.int32), tuple("0123456789"), names)
