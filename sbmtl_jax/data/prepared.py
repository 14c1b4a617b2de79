"""Write image sets as a resized TFDS data set of ArrayRecord files.

Beside TFDS's own files lies an index of every split's names, labels and groups, in the order of
its records, so that opening a set reads none of them.
"""

import dataclasses
import io
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import filelock
from PIL import Image

from sbmtl_jax.data.episodes import data_fingerprint, fingerprint
from sbmtl_jax.data.frames import DECODERS, digest, map_ahead
from sbmtl_jax.data.images import ImageSource, load_image
from sbmtl_jax.data.records import damaged, require_array_record
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.errors import InputError

log = logging.getLogger(__name__)

FORMAT = 1
_VERSION = f"{FORMAT}.0.0"
_INDEX = "sbmtl.json"
_SHARD_RECORDS = 4096
_LARGEST_SIZE = 4096


@dataclasses.dataclass(frozen=True)
class SplitIndex:
    """An `ImageSet` without its images, as JSON holds it."""

    classes: list[str]
    names: list[str]
    labels: list[int]
    groups: list[int] | None
    augmentation: str
    benchmark: str | None


@dataclasses.dataclass(frozen=True)
class Index:
    """`source` is a digest of what was prepared, by which a second run knows its own work."""

    image_size: int
    source: str
    splits: dict[str, SplitIndex]


def read_index(folder: Path) -> Index | None:
    """The index in a version's folder, or None if `prepare` did not write that data set."""
    if not (folder / _INDEX).exists():
        return None
    try:
        found = json.loads((folder / _INDEX).read_bytes())
        if found["format"] == FORMAT:
            splits = {name: SplitIndex(**split) for name, split in found["splits"].items()}
            return Index(found["image_size"], found["source"], splits)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(folder) from error
    raise InputError(
        f"{folder} was prepared in format {found['format']} and this version reads format "
        f"{FORMAT}; upgrade sbmtl-jax, or prepare it again."
    )


def prepare(
    splits: Mapping[str, ImageSet],
    out: str | os.PathLike,
    image_size: int = 224,
    advance: Callable[[int], None] = lambda count: None,
) -> None:
    """Writes `splits` to `out`, whole or not at all. If `out` holds them already, does nothing."""
    out = Path(out).expanduser()
    if not 1 <= image_size <= _LARGEST_SIZE:
        raise InputError(f"--image_size must be from 1 to {_LARGEST_SIZE}, not {image_size}.")
    require_array_record("sbmtl prepare")
    _check_out(out)
    source = fingerprint({name: _stamp(data) for name, data in splits.items()})
    index = Index(image_size, source, {name: _split_index(data) for name, data in splits.items()})
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(out / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"Another run is writing to {out}; wait, or choose another --out."
        ) from None
    with lock:
        if (found := read_index(out / _VERSION)) == index:
            log.info("%s is already prepared.", out)
            return
        if found:
            what = "other images" if found.source != source else f"{found.image_size} px images"
            raise InputError(f"--out={out} holds {what}; remove it, or choose another --out.")
        draft = out / ".incomplete"
        shutil.rmtree(draft, ignore_errors=True)  # Left by a run that was killed.
        draft.mkdir()
        try:
            _write_records(splits, draft, _tfds_name(out), image_size, advance)
            text = json.dumps({"format": FORMAT, **dataclasses.asdict(index)})
            (draft / _INDEX).write_text(text, encoding="utf-8")
            for path in draft.iterdir():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            draft.rename(out / _VERSION)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _check_out(out: Path) -> None:
    if out.is_file():
        raise InputError(f"--out={out} is a file; give a folder.")
    used = out.exists() and any(not path.name.startswith(".") for path in out.iterdir())
    if used and not (out / _VERSION / _INDEX).exists():
        raise InputError(f"--out={out} holds other files; choose a new or empty folder.")


def _stamp(data: ImageSet) -> list:
    """Changes with the images, and costs no decoding where they are files."""

    def of(source: ImageSource) -> object:
        if isinstance(source, str | os.PathLike) and Path(source).is_file():
            status = Path(source).stat()
            return status.st_size, status.st_mtime_ns
        return digest(load_image(source, 16)).hex()

    return [data_fingerprint(data), list(map_ahead(of, data.images, DECODERS))]


def _split_index(data: ImageSet) -> SplitIndex:
    return SplitIndex(
        list(data.classes),
        list(data.names),
        data.labels.tolist(),
        None if data.groups is None else data.groups.tolist(),
        data.augmentation,
        data.benchmark,
    )


def _tfds_name(out: Path) -> str:
    """The folder's name, as far as TFDS allows, so that TFDS finds the set by it too."""
    name = re.sub("[^a-z0-9]+", "_", out.resolve().name.lower()).strip("_")
    return name if name[:1].isalpha() else f"images{name}"


def _write_records(
    splits: Mapping[str, ImageSet],
    folder: Path,
    name: str,
    size: int,
    advance: Callable[[int], None],
) -> None:
    import tensorflow_datasets as tfds

    def encode(source: ImageSource) -> io.BytesIO:
        png = io.BytesIO()
        Image.fromarray(load_image(source, size)).save(png, "PNG", compress_level=3)
        png.seek(0)
        return png

    classes = sorted({label for data in splits.values() for label in data.classes})
    info = tfds.core.DatasetInfo(
        builder=tfds.core.DatasetIdentity(name, tfds.core.Version(_VERSION), str(folder), __name__),
        description=f"Labelled images, resized to {size} px by sbmtl prepare.",
        features=tfds.features.FeaturesDict(
            {
                "image": tfds.features.Image(shape=(size, size, 3), encoding_format="png"),
                "label": tfds.features.ClassLabel(names=classes),
                "filename": tfds.features.Text(),
            }
        ),
        supervised_keys=("image", "label"),
    )
    # Unlike a builder, this writer neither shuffles the records nor gathers them first.
    writer = tfds.core.SequentialWriter(info, _SHARD_RECORDS, file_format="array_record")
    writer.initialize_splits(list(splits))
    for split, data in splits.items():
        numbers = [classes.index(label) for label in data.classes]
        for i, png in enumerate(map_ahead(encode, data.images, DECODERS)):
            example = {"image": png, "label": numbers[data.labels[i]], "filename": data.names[i]}
            writer.add_examples({split: [example]})
            advance(1)
    writer.close_all()
