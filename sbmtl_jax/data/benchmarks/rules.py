"""Know the benchmark's sets by their class names, and compare a copy with the full set."""

import dataclasses
import logging
import re
from collections.abc import Collection, Mapping

import numpy as np

from sbmtl_jax.data.benchmarks import classes as known
from sbmtl_jax.data.episodes import keep_classes
from sbmtl_jax.data.sets import ImageSet

log = logging.getLogger(__name__)

_BACKGROUND = "Background_without_leaves"


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """A full set.

    Attributes:
        counts: each class's images, or None where copies differ.
        totals: the sizes of the complete copies, where `counts` does not give them.
        least: fewer classes than this may share its names by chance.
    """

    name: str
    title: str
    counts: Mapping[str, int | None]
    augmentation: str = "default"
    totals: tuple[int, ...] = ()
    least: int = 5

    def shared(self, classes: Collection[str]) -> int:
        return len(set(map(_key, classes)) & set(map(_key, self.counts)))


BENCHMARKS = (
    *(
        Benchmark("miniimagenet", f"miniImageNet ({split})", counts)
        for split, counts in known.MINIIMAGENET.items()
    ),
    Benchmark("eurosat", "EuroSAT", known.EUROSAT, least=8),  # Its names are everyday words.
    Benchmark("cropdisease", "CropDisease", known.CROPDISEASE, "cropdisease", (43456, 54303)),
    Benchmark("isic", "ISIC 2018", known.ISIC),
    Benchmark("chestx", "ChestX", known.CHESTX, "chestx"),
)


def recognise(classes: Collection[str]) -> str | None:
    """The benchmark that these class folders belong to, before its rules remove any."""
    return _matching(_by_the_rules(classes, "train"))


def is_whole_miniimagenet(classes: Collection[str]) -> bool:
    return set(classes) == set().union(*known.MINIIMAGENET.values())


def apply_rules(data: ImageSet, split: str = "train") -> ImageSet:
    """Removes the classes that the benchmark does not use, then calls `identify`."""
    kept = _by_the_rules(data.classes, split)
    if left_out := [name for name in data.classes if name not in kept]:
        # A warning, which Python shows even to a program that has not set up logging.
        what = left_out[0] if len(left_out) == 1 else f"{len(left_out)} classes of other splits"
        log.warning("Leaving out %s, as the benchmark does.", what)
        data = keep_classes(data, np.array([data.classes.index(name) for name in kept]))
    return identify(data)


def identify(data: ImageSet, name: str | None = None) -> ImageSet:
    """Marks and describes a benchmark's set, known by `name` or its classes. It drops nothing."""
    name = name or _matching(data.classes)
    if name is None:
        return data
    benchmark = max((b for b in BENCHMARKS if b.name == name), key=lambda b: b.shared(data.classes))
    _describe(data, benchmark)
    return dataclasses.replace(data, benchmark=name, augmentation=benchmark.augmentation)


def _key(name: str) -> str:
    """Makes `Corn_(maize)___Common_rust_` and `Corn___Common_rust` the same class."""
    return re.sub("[ ,]", "_", re.sub(r"_\(.*?\)", "", name)).rstrip("_").casefold()


def _matching(classes: Collection[str]) -> str | None:
    """One class of the user's own is enough to make the set theirs."""
    return next((b.name for b in BENCHMARKS if b.least <= len(classes) == b.shared(classes)), None)


def _by_the_rules(classes: Collection[str], split: str) -> list[str]:
    if is_whole_miniimagenet(classes):
        return [name for name in classes if name in known.MINIIMAGENET[split]]
    leaves = [name for name in classes if name != _BACKGROUND]
    return leaves if _matching(leaves) == "cropdisease" else list(classes)


def _describe(data: ImageSet, benchmark: Benchmark) -> None:
    full = {_key(name): count for name, count in benchmark.counts.items()}
    parts, same = [], True
    for name, count in zip(data.classes, np.bincount(data.labels), strict=True):
        expected = full.get(_key(name)) or count
        parts.append(f"{name} {count:,}" + ("" if count == expected else f" (of {expected:,})"))
        same &= count == expected
    title = benchmark.title
    log.info(f"{title}: {len(data):,} images in {len(parts)} classes: {', '.join(parts)}.")

    present = set(map(_key, data.classes))
    missing = [name for name in benchmark.counts if _key(name) not in present]
    totals = benchmark.totals or (sum(filter(None, full.values())),)
    if missing or not same or len(data) not in totals:
        log.info(
            f"This differs from the full {title}, which has "
            f"{' or '.join(f'{total:,}' for total in totals)} images in {len(full)} classes, "
            "so accuracies are not the benchmark's."
        )
    if missing:
        log.info(f"Missing classes: {', '.join(missing)}.")
