"""Copies in a data set. A query that repeats a support image tests nothing."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sbmtl_jax.data.frames import Frames
from sbmtl_jax.data.near_copies import Likeness
from sbmtl_jax.files import shareable

_CHECKED, _EXAMPLES = 1000, 24

log = logging.getLogger(__name__)


class Distinct(NamedTuple):
    """A set without its exact copies.

    Attributes:
        places: for each image that is left, its index in the whole set.
        kept: for each image of the whole set, its index or its copy's among those that are left.
    """

    places: np.ndarray
    kept: np.ndarray


def drop_exact_copies(frames: Frames) -> Distinct:
    """Keeps the first image with each digest."""
    firsts: dict[bytes, int] = {}
    copies = [
        (firsts[key], index)
        for index, key in sorted(frames.digests.items())
        if firsts.setdefault(key, index) != index
    ]
    places = np.array(list(firsts.values()))
    kept = np.searchsorted(places, [firsts[key] for _, key in sorted(frames.digests.items())])
    if copies:
        first, second = (frames.data.names[i] for i in copies[0])
        log.warning(
            f"Counting exact copies once: {len(copies):,} of {len(frames.data):,} images are left "
            f"out, such as {second!r}, which repeats {first!r}."
        )
        frames.keep(list(firsts.values()))
    return Distinct(places, kept)


def near_copies(likeness: Likeness, names: Sequence[str], warn: bool) -> dict:
    """How many of a sample of the images have a near copy, for results.json."""
    sample = likeness.sample(_CHECKED)
    pairs = [sorted((i, j)) for i, j in sample.items() if j is not None]
    examples = list(dict.fromkeys(tuple(shareable(names[i], 2) for i in pair) for pair in pairs))
    if pairs and warn:
        log.warning(
            f"Near copies: {len(pairs):,} of the {len(sample):,} images checked seem to have one, "
            f"such as {examples[0][0]!r} and {examples[0][1]!r}. A query whose copy is a support "
            "image flatters the accuracy; --group_column keeps such images on one side."
        )
    return {
        "near": len(pairs),
        "checked": len(sample),
        "examples": list(map(list, examples[:_EXAMPLES])),
    }
