"""Open a prepared TFDS data set, ours or TFDS's own. Nothing here downloads."""

import dataclasses
import functools
import logging
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from sbmtl_jax.data.benchmarks.rules import apply_rules, identify
from sbmtl_jax.data.images.loading import StoredImage
from sbmtl_jax.data.labels.folders import portable
from sbmtl_jax.data.sets import ImageSet, number_values
from sbmtl_jax.data.tfds.prepared import SplitIndex, read_index
from sbmtl_jax.data.tfds.records import Records, damaged
from sbmtl_jax.errors import InputError

log = logging.getLogger(__name__)

_VERSION = r"\d+\.\d+\.\d+"
_NAME_FEATURES = ("filename", "image/filename", "file_name", "id")


def version_folder(folder: Path) -> Path | None:
    """`folder` if it holds a data set's files, or else its newest version, if it has one."""
    versions = [path for path in folder.glob("*.*.*") if re.fullmatch(_VERSION, path.name)]
    versions.sort(key=lambda path: [int(part) for part in path.name.split(".")], reverse=True)
    for path in (folder, *versions):
        if (path / "dataset_info.json").is_file() and (path / "features.json").is_file():
            return path
    return None


def find_by_name(name: str) -> Path:
    """Finds `NAME[/CONFIG][:VERSION]` in TFDS's data folder or, failing that, as a path."""
    if not name:
        raise InputError("tfds: needs a name; write it as in tfds:eurosat/rgb.")
    data_dir = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    path = Path(re.sub(f":({_VERSION})$", r"/\1", name)).expanduser()
    for folder in (data_dir / path, path):
        if found := version_folder(folder):
            return found
        configs = {p.name: v for p in sorted(folder.glob("*/")) if (v := version_folder(p))}
        if len(configs) > 1:
            choices = " or ".join(f"tfds:{name}/{config}" for config in configs)
            raise InputError(f"{folder} holds several data sets; give {choices}.")
        if configs:
            return configs.popitem()[1]
    raise InputError(
        f"There is no prepared data set {name!r} in {data_dir}, and none is downloaded; set "
        f"TFDS_DATA_DIR, or make it with sbmtl prepare --data=... --out={data_dir / path}."
    )


def read_tfds(folder: Path, split: str | None = None, by_the_rules: bool = True) -> ImageSet:
    """Opens a split in a version's folder: by default `train`, or the only one."""
    import tensorflow_datasets as tfds

    index = read_index(folder)
    try:
        builder = tfds.builder_from_directory(folder)
    except Exception as error:  # TFDS has no one type for bad metadata.
        raise damaged(folder) from error
    splits = list(builder.info.splits)
    split = split or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        choices = " or ".join(f"#{name}" for name in splits)
        raise InputError(f"{folder} has no split {split!r}; end its name with {choices}.")
    if index is None:
        image, label = _image_and_label(builder.info, folder)
        data = _scan(Records(builder, split), builder.info, image, label, folder)
        return apply_rules(data) if by_the_rules else data
    records = Records(builder, split)
    if split not in index.splits or len(index.splits[split].names) != len(records):
        raise damaged(folder)
    log.info("%s: %s images, prepared at %d px.", folder, f"{len(records):,}", index.image_size)
    return _restore(records, index.splits[split], folder)


def _restore(records: Records, index: SplitIndex, folder: Path) -> ImageSet:
    data = ImageSet(
        [_stored(records, i, "image", name, folder) for i, name in enumerate(index.names)],
        np.array(index.labels, np.int32),
        tuple(index.classes),
        index.names,
        None if index.groups is None else np.array(index.groups, np.int32),
    )
    if index.benchmark:
        data = identify(data, index.benchmark)
    return dataclasses.replace(data, augmentation=index.augmentation)


def _stored(records: Records, i: int, feature: str, name: str, folder: Path) -> StoredImage:
    return StoredImage(f"{name} in {folder}", functools.partial(records.read, i, feature))


def _image_and_label(info: Any, folder: Path) -> list[str]:
    import tensorflow_datasets as tfds

    features = dict(info.features.items()) if hasattr(info.features, "items") else {}
    chosen = []
    for kind in (tfds.features.Image, tfds.features.ClassLabel):
        keys = [key for key, feature in features.items() if isinstance(feature, kind)]
        usual = [key for key in keys if key in ("image", "label")]
        keys = [key for key in keys if key in (info.supervised_keys or ())] or usual or keys
        if len(keys) != 1:
            raise InputError(
                f"{folder} has the features {', '.join(features) or 'of no record'}; give a data "
                "set with one image and one class label."
            )
        chosen += keys
    return chosen


def _scan(records: Records, info: Any, image: str, label: str, folder: Path) -> ImageSet:
    """Reads each record's label and name, and undoes TFDS's shuffle by sorting on them."""
    classes = info.features[label].names or range(info.features[label].num_classes)
    rows = []
    for i in range(len(records)):
        try:
            features = records.features(i)
            number = features[label].int64_list.value[0]
            if number < 0:  # TFDS's mark for a label that is withheld.
                continue
            name = portable(str(classes[number]))
        except Exception as error:  # From the record's reader, or from protobuf.
            raise damaged(folder) from error
        given = [value for key in _NAME_FEATURES for value in features[key].bytes_list.value]
        file = portable(given[0].decode(errors="replace")) if given else f"{i:08d}"
        rows.append((name, file.removeprefix(f"{name}/").split("/"), i))
    rows.sort()
    labels, found = number_values([name for name, _, _ in rows])
    if len(found) < 2:
        raise InputError(f"{folder} has labels for under two classes there; give another split.")
    if len(rows) < len(records):
        log.warning("Leaving out %d images of %s with no label.", len(records) - len(rows), folder)
    names = ["/".join([name, *file]) for name, file, _ in rows]
    images = [
        _stored(records, i, image, name, folder)
        for name, (_, _, i) in zip(names, rows, strict=True)
    ]
    return ImageSet(images, labels, found, names)
