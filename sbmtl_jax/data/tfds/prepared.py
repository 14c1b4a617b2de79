"""Write image sets as a resized TFDS data set of ArrayRecord files.

Beside TFDS's own files lies an index of every split's names, labels and groups, in the order of
its records, so that opening a set reads none of them.
"""

import dataclasses
import functools
import io
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from PIL import Image

from sbmtl_jax.data.episodes import data_fingerprint
from sbmtl_jax.data.frames import Frames, digest, refuse_idle_window
from sbmtl_jax.data.images.levels import Levels
from sbmtl_jax.data.images.loading import ImageSource, load_image, read_image
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.data.tfds.records import damaged, require_array_record
from sbmtl_jax.errors import InputError
from sbmtl_jax.files import check_local, exclusively, fingerprint
from sbmtl_jax.threads import DECODERS, map_ahead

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
    """What a prepared set holds.

    Attributes:
        source: a digest of what was prepared, by which a second run knows its own work.
        levels: the `window` and `bands` that were used; None if 0.2.0 or earlier prepared it.
    """

    image_size: int
    source: str
    splits: dict[str, SplitIndex]
    levels: dict | None = dataclasses.field(default=None, compare=False)


class _NeedsWindow(Exception):
    """A deep image has turned up, and its set has no window yet."""


def read_index(folder: Path) -> Index | None:
    """The index in a version's folder, or None if `prepare` did not write that data set."""
    if not (folder / _INDEX).exists():
        return None
    try:
        found = json.loads((folder / _INDEX).read_bytes())
        if found["format"] == FORMAT:
            splits = {name: SplitIndex(**split) for name, split in found["splits"].items()}
            return Index(found["image_size"], found["source"], splits, found.get("levels"))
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
    if any(data.levels.window for data in splits.values()):
        _with_one_window(splits)  # It refuses a window that would do nothing.
    source = fingerprint({name: _stamp(data) for name, data in splits.items()})
    index = Index(image_size, source, {name: _split_index(data) for name, data in splits.items()})
    out.mkdir(parents=True, exist_ok=True)
    with exclusively(out / ".lock", out):
        found = read_index(out / _VERSION)
        if found and found == index:
            if found.levels is None and _with_one_window(splits)[1].window not in (None, "each"):
                raise InputError(
                    f"--out={out} holds deep images that were each scaled alone; remove it, or "
                    "choose another --out."
                )
            log.info("%s is already prepared.", out)
            return
        if found:
            what = "other images" if found.source != source else f"{found.image_size} px images"
            raise InputError(f"--out={out} holds {what}; remove it, or choose another --out.")
        draft = out / ".incomplete"
        write = functools.partial(_write_records, draft, _tfds_name(out), image_size)
        try:
            try:
                levels = next(iter(splits.values())).levels
                write(splits, advance)
            except _NeedsWindow:  # Found out so, that a set of 8 bits is decoded only once.
                splits, levels = _with_one_window(splits)
                write(splits, advance)
            index = dataclasses.replace(index, levels=dataclasses.asdict(levels))
            text = json.dumps({"format": FORMAT, **dataclasses.asdict(index)})
            (draft / _INDEX).write_text(text, encoding="utf-8")
            for path in draft.iterdir():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            draft.rename(out / _VERSION)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _with_one_window(splits: Mapping[str, ImageSet]) -> tuple[dict[str, ImageSet], Levels]:
    """The window of the first split that has deep images serves all."""
    for data in splits.values():
        frames = Frames(data, 16)
        if frames.has_deep_images:
            break
    refuse_idle_window(data, frames)
    levels = frames.data.levels
    return {name: dataclasses.replace(x, levels=levels) for name, x in splits.items()}, levels


def _check_out(out: Path) -> None:
    check_local(out)
    if str(out) == "-" or (out.exists() and not out.is_dir()):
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
        return digest(load_image(source, 16, Levels(bands=data.levels.bands))).hex()

    stamp = [data_fingerprint(data), list(map_ahead(of, data.images, DECODERS))]
    return stamp if data.levels == Levels() else [*stamp, dataclasses.astuple(data.levels)]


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
    folder: Path,
    name: str,
    size: int,
    splits: Mapping[str, ImageSet],
    advance: Callable[[int], None],
) -> None:
    import tensorflow_datasets as tfds

    shutil.rmtree(folder, ignore_errors=True)  # Left by an attempt that did not finish.
    folder.mkdir()

    def encode(levels: Levels, source: ImageSource) -> io.BytesIO:
        frame, deep = read_image(source, size, levels)
        if deep is not None and levels.window is None:
            raise _NeedsWindow
        png = io.BytesIO()
        Image.fromarray(frame).save(png, "PNG", compress_level=3)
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
        pngs = map_ahead(functools.partial(encode, data.levels), data.images, DECODERS)
        for i, png in enumerate(pngs):
            example = {"image": png, "label": numbers[data.labels[i]], "filename": data.names[i]}
            writer.add_examples({split: [example]})
            advance(1)
    writer.close_all()
