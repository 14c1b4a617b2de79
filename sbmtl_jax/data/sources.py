"""Turn the value of `--data` or `--support` into an `ImageSet`."""

import dataclasses
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sbmtl_jax.data.benchmarks import rules
from sbmtl_jax.data.benchmarks.classes import MINIIMAGENET
from sbmtl_jax.data.benchmarks.downloads import find_download, subfolders, top_folder
from sbmtl_jax.data.benchmarks.labels import read_benchmark_labels
from sbmtl_jax.data.images.formats import format_by_name
from sbmtl_jax.data.images.levels import Levels
from sbmtl_jax.data.labels.folders import read_class_folders
from sbmtl_jax.data.labels.label_files import check_classes, has_label_column, read_label_file
from sbmtl_jax.data.sets import ImageSet, LabelColumns, number_values, spelt_twice
from sbmtl_jax.data.tfds import reading
from sbmtl_jax.data.tfds.prepared import read_index
from sbmtl_jax.errors import InputError

log = logging.getLogger(__name__)

_NO_COLUMNS = LabelColumns()
_CHOICES = "a folder of class folders, a label file, a benchmark's download, tfds:NAME or `digits`"


def open_images(
    spec: str | os.PathLike, columns: LabelColumns = _NO_COLUMNS, levels: Levels = Levels()
) -> ImageSet:
    """Opens class folders, a label file, a benchmark's download, a TFDS data set or `digits`.

    A benchmark's set is read by its rules. A folder named like the last is `./digits`. After a
    TFDS data set or miniImageNet's top folder, `#SPLIT` chooses a split.
    """
    return dataclasses.replace(_open(spec, columns, by_the_rules=True), levels=levels)


def split_list(text: str) -> list[str]:
    """Splits a flag at its commas, but not at those inside a path that exists."""
    pieces, found = text.split(","), []
    while pieces:
        runs = (",".join(pieces[:count]) for count in range(len(pieces), 1, -1))
        found.append(next(filter(_exists, runs), pieces[0]))
        pieces = pieces[found[-1].count(",") + 1 :]
    return found


def _exists(spec: str) -> bool:
    places = (spec, spec.rpartition("#")[0])
    return any(os.path.exists(os.path.expanduser(x)) for x in places)  # noqa: PTH110, PTH111


def set_names(specs: Sequence[str]) -> dict[str, str]:
    """Each spec by a short name that can be a folder's: as much of its end as tells it apart."""
    parts = [Path(spec).expanduser().resolve().parts[1:] for spec in specs]
    names: dict[str, str] = {}
    for spec, own in zip(specs, parts, strict=True):
        unique = (n for n in range(1, len(own) + 1) if [p[-n:] for p in parts].count(own[-n:]) == 1)
        name = re.sub(r"[^\w.-]", "_", "_".join(own[-next(unique, 1) :]))
        if name.casefold() in map(str.casefold, names):
            raise InputError(f"Two of the data sets would be called {name}; give each once.")
        names[name] = spec
    return names


def open_labelled(
    specs: Sequence[str], columns: LabelColumns = _NO_COLUMNS, whole: bool = True
) -> ImageSet:
    """A user's labelled images, from one source or several. No benchmark's rule drops any.

    Unless they are the `whole` of the labels, they may be of one class.
    """
    if len(specs) == 1:
        return _open(specs[0], columns, by_the_rules=False, whole=whole)
    if columns.group_column:
        raise InputError("--group_column needs all the labels in one file; give one --support.")
    files = [spec for spec in specs if Path(spec).expanduser().is_file()] or specs
    parts = [_open(x, columns if x in files else _NO_COLUMNS, False, whole=False) for x in specs]
    given = [part.classes[label] for part in parts for label in part.labels]
    labels, classes = number_values([*given, *(name for part in parts for name in part.classes)])
    if pair := spelt_twice(classes):
        raise InputError(
            f"The classes {pair[0]!r} and {pair[1]!r} of --support differ only in case, spacing or "
            "notation; spell them alike, or rename one if they are two classes."
        )
    images = [image for part in parts for image in part.images]
    names = [name for part in parts for name in part.names]
    data = ImageSet(images, labels[: len(given)], classes, names)
    if whole:
        check_classes(data, " and ".join(specs))
    return data


def _open(
    spec: str | os.PathLike, columns: LabelColumns, by_the_rules: bool, whole: bool = True
) -> ImageSet:
    if spec == "digits":
        _refuse_columns(spec, columns)
        return _digits()
    if spec == "":  # An unset shell variable, which `Path` would take for the current folder.
        raise InputError(f"The path to the labelled images is empty; give {_CHOICES}.")
    path, split = _parse(spec)
    if folder := reading.version_folder(path):
        _refuse_columns(spec, columns)
        return reading.read_tfds(folder, split, by_the_rules)
    if not path.exists():
        raise InputError(f"There is no file or folder {path}; give {_CHOICES}.")
    found = find_download(path) if path.is_dir() else None
    if split:
        found = _miniimagenet_split(found, split)
        if found is None:
            raise InputError(f"{path} has no split {split!r}; give that split's folder or CSV.")
    if chosen := found or _metadata_file(path, columns):
        if chosen != path:
            log.info("Reading %s.", chosen)
        path = chosen
    if path.is_dir():
        _refuse_columns(spec, columns)
        data = read_class_folders(path, whole)
        return rules.apply_rules(data, split or "train") if by_the_rules or split else data
    _refuse_other_files(path)
    if by_the_rules and (download := read_benchmark_labels(path, columns)):
        return download
    if not columns.image_folder and top_folder(path) != path.absolute().parent:
        columns = dataclasses.replace(columns, image_folder=str(top_folder(path)))
    data = read_label_file(path, columns, whole)
    return rules.identify(data) if by_the_rules else data


def _metadata_file(folder: Path, columns: LabelColumns) -> Path | None:
    """The labels of a Hugging Face image folder. One of captions leaves class folders as such."""
    for file in (folder / "metadata.jsonl", folder / "metadata.csv"):
        if not file.is_file():
            continue
        with file.open("rb") as start:
            if b"file_name" not in start.read(2**16):
                continue
        if columns.label_column or len(subfolders(folder)) < 2 or has_label_column(file):
            return file
    return None


def validation_beside(spec: str | os.PathLike) -> str | Path | None:
    """The held-out classes that belong with `spec`, as a value for `open_images`."""
    if spec in ("digits", ""):
        return None
    path, split = _parse(spec)
    if split not in (None, "train"):
        return None
    whole = os.fspath(spec).removesuffix("#train") if split else os.fspath(spec)
    if folder := reading.version_folder(path):
        if (index := read_index(folder)) and "val" in index.splits:
            return f"{whole}#val"
    elif path.is_dir():
        found = find_download(path)
        if held_out := _miniimagenet_split(found, "val"):
            return f"{whole}#val" if held_out == found else held_out
    return val if path.stem == "train" and (val := path.with_stem("val")).exists() else None


def _parse(spec: str | os.PathLike) -> tuple[Path, str | None]:
    """The place and the split that `spec` names. A `#` in a real path is no split."""
    text = os.fspath(spec)
    place, _, split = text.rpartition("#")
    if isinstance(spec, str) and text.startswith("tfds:"):
        name = (place or text).removeprefix("tfds:")
        return reading.find_by_name(name), split if place else None
    path = Path(text).expanduser()  # Shells leave the tilde in `--data=~/images` alone.
    if place and not path.exists() and Path(place).expanduser().is_dir():
        return Path(place).expanduser(), split
    return path, None


def _miniimagenet_split(found: Path | None, split: str) -> Path | None:
    """Where a split is, given what `find_download` found. None unless that is miniImageNet."""
    if found is None or split not in MINIIMAGENET:
        return None
    if found.is_dir():
        classes = [folder.name for folder in subfolders(found)]
        if rules.is_whole_miniimagenet(classes):
            return found
        if rules.recognise(classes) != "miniimagenet":
            return None
    if found.stem != "train":
        return None
    names = ("val", "validation", "valid") if split == "val" else (split,)
    return next((path for name in names if (path := found.with_stem(name)).exists()), None)


def _refuse_other_files(path: Path) -> None:
    if format_by_name(path.name):
        raise InputError(f"{path} is a single image; give {_CHOICES}.")
    if path.suffix.lower() in (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"):
        raise InputError(f"{path} is an archive; unpack it first.")
    if path.suffix.lower() in (".numbers", ".parquet"):
        raise InputError(f'{path} cannot be read as it is; export it as "CSV UTF-8".')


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
