"""A labelled collection of images, however it was stored."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from sbmtl_jax.data.images.levels import Levels
from sbmtl_jax.data.images.loading import ImageSource


@dataclasses.dataclass(frozen=True)
class LabelColumns:
    """How to read a label file. The fields are also flag names; None means "work it out"."""

    image_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    image_folder: str | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class ImageSet:
    """Images that are not decoded yet, with their classes.

    Attributes:
        images: N sources for `load_image`.
        labels: int32 [N], indices into `classes`.
        classes: the class names, sorted.
        names: for messages and reports, each image's path from the set's root, with `/`.
        groups: int32 [N], equal for images that must stay together, such as one patient's.
        augmentation: the test-time preset that suits these images, a key of `augment.PRESETS`.
        benchmark: "miniimagenet", "eurosat", "cropdisease", "isic" or "chestx", if the classes
            are that set's. The images may be only a part of it.
        levels: how its deep and many-band images become RGB.
        group_names: what `groups` are indices into, if they had names.
        domains: if it was joined from several sets, the name of each class's.
    """

    images: Sequence[ImageSource]
    labels: np.ndarray
    classes: tuple[str, ...]
    names: Sequence[str]
    groups: np.ndarray | None = None
    augmentation: str = "default"
    benchmark: str | None = None
    levels: Levels = Levels()
    group_names: tuple[str, ...] = ()
    domains: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.images)

    @property
    def classes_by_domain(self) -> dict[str, np.ndarray]:
        """A set that was not joined is one domain, with no name."""
        domains = np.array(self.domains or [""] * len(self.classes))
        return {name: np.flatnonzero(domains == name) for name in dict.fromkeys(domains.tolist())}

    def subset(self, rows: Sequence[int]) -> "ImageSet":
        """Only these images, under the same classes."""
        return dataclasses.replace(
            self,
            images=[self.images[i] for i in rows],
            labels=self.labels[list(rows)],
            names=[self.names[i] for i in rows],
            groups=None if self.groups is None else self.groups[list(rows)],
        )


def join_domains(sets: Mapping[str, ImageSet]) -> ImageSet:
    """One set, whose episodes each stay in one of `sets`. It takes the first one's levels."""
    labels, groups, classes, images = [], [], 0, 0
    for data in sets.values():
        labels.append(classes + data.labels)
        own = np.arange(len(data)) if data.groups is None else np.unique_inverse(data.groups)[1]
        groups.append(images + own)
        classes, images = classes + len(data.classes), images + len(data)
    grouped = any(data.groups is not None for data in sets.values())
    return ImageSet(
        [image for data in sets.values() for image in data.images],
        np.concatenate(labels),
        tuple(f"{name}/{label}" for name, data in sets.items() for label in data.classes),
        [f"{name}/{image}" for name, data in sets.items() for image in data.names],
        np.concatenate(groups).astype(np.int32) if grouped else None,
        levels=next(iter(sets.values())).levels,
        domains=tuple(name for name, data in sets.items() for _ in data.classes),
    )


def spelling(label: str) -> str:
    """Equal for labels that differ in case, spacing, width or a full stop, or as `1` and `1.0`."""
    label = unicodedata.normalize("NFKC", re.sub("[\0\u200b\ufeff]", "", label)).casefold().strip()
    label = label.rstrip(".") or label
    if re.fullmatch(r"[-+]?\d+(\.\d+|,0{1,2})", label):
        return label.rstrip("0").rstrip(".,")
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"[\s_]+", " ", label)) or label


def spelt_twice(labels: Iterable[str]) -> tuple[str, str] | None:
    """The first two labels that are likely meant as one class."""
    firsts: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        if (first := firsts.setdefault(spelling(label), label)) != label:
            return first, label
    return None


def number_values(values: Sequence[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Returns each value's int32 index among the sorted distinct values, and those values."""
    distinct = tuple(sorted(set(values)))
    index = {value: i for i, value in enumerate(distinct)}
    return np.array([index[value] for value in values], np.int32), distinct
