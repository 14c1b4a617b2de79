"""`sbmtl suggest` as a function."""

import itertools
import logging
from collections.abc import Iterable
from typing import Any

import numpy as np

from sbmtl_jax.classifier.estimator import FewShotClassifier
from sbmtl_jax.classifier.inputs import as_images, labelled_set
from sbmtl_jax.data.images.loading import ImageSource, UnreadableImage
from sbmtl_jax.errors import InputError
from sbmtl_jax.labelling.catalogue import MOST_IMAGES, Catalogue, check_count
from sbmtl_jax.labelling.choosing import NO_LABEL, choose
from sbmtl_jax.labelling.folder_map import FolderMap
from sbmtl_jax.progress import progress

MOST_SUGGESTIONS = 10_000


def suggest(
    images: Iterable[ImageSource],
    count: int = 20,
    labelled: Iterable[ImageSource] | None = None,
    labels: Any = None,
    audit: bool = False,
    **settings: Any,
) -> list[int]:
    """Returns the positions in `images` of up to `count` to label next, the most useful first.

    Args:
        labelled, labels: what is labelled so far, among `images` or not.
        audit: draw them at random instead, by the `seed`, to test a classifier on.
        settings: those of `FewShotClassifier`, such as `model`.
    """
    if not 1 <= count <= MOST_SUGGESTIONS:
        raise InputError(f"--count is {count:,}; give 1 to {MOST_SUGGESTIONS:,}.")
    images = list(itertools.islice(as_images(images), MOST_IMAGES + 1))
    check_count(len(images), "the query")
    known = None if labelled is None else list(as_images(labelled))
    support = labelled_set(known, labels, None)[0] if known else None
    classifier = FewShotClassifier(**settings)
    catalogue = Catalogue.for_images(classifier, images)

    given: dict[int, int] = {}
    for position, row in enumerate(catalogue.read(support.images) if support else ()):
        assert support
        if isinstance(row, UnreadableImage):
            raise row.named(f"labelled[{position}]")
        given[row] = support.labels[position]
    positions = _first_positions(catalogue, images)
    if audit:
        left = sorted(positions.keys() - given.keys(), key=catalogue.digests.__getitem__)
        rows = np.random.default_rng(classifier.seed).permutation(left)[:count].tolist()
    else:
        folder, numbers = FolderMap(catalogue), np.full(len(catalogue), NO_LABEL)
        numbers[list(given)] = list(given.values())
        wanted = np.isin(np.arange(len(folder)), list(positions))
        seen = sorted(given, key=folder.lots.__getitem__)
        rows = choose(folder.points, numbers, seen, wanted, count, folder.is_copy)
    return [positions[row] for row in rows]


def _first_positions(catalogue: Catalogue, images: list[ImageSource]) -> dict[int, int]:
    """For the row of each readable image."""
    positions: dict[int, int] = {}
    unreadable = []
    with progress("reading images", len(images)) as advance:
        for position, row in enumerate(catalogue.read(images)):
            if isinstance(row, UnreadableImage):
                unreadable.append(row.named(f"images[{position}]"))
            else:
                positions.setdefault(row, position)
            advance(1)
    if not positions:
        raise unreadable[0]
    if unreadable:
        logging.getLogger(__name__).warning(
            "Left out %s of the images. %s", f"{len(unreadable):,}", unreadable[0]
        )
    return positions
