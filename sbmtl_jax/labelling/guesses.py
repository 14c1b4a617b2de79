"""The model's answer for every image of a catalogue, learned again as its labels change."""

import collections
import dataclasses
import math
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from sbmtl_jax.classifier.answer import Answer
from sbmtl_jax.classifier.examples import Examples, as_rows
from sbmtl_jax.classifier.quality import learn
from sbmtl_jax.classifier.support import SupportSet
from sbmtl_jax.data.frames import Frames
from sbmtl_jax.data.sets import ImageSet, number_values
from sbmtl_jax.labelling.catalogue import Catalogue
from sbmtl_jax.method.embeddings import with_turned
from sbmtl_jax.types import Embedding

# Past this many labels, more would slow each round and teach little.
_MOST_LEARNED = 1024
# The most images that inform each other. An image's cost grows with it.
_GRAPH = 640


class Guesses(NamedTuple):
    """For the first N rows.

    Attributes:
        probabilities: [N, classes].
        best, confidence, unfamiliarity: [N].
        threshold: of unfamiliarity, if the labels can set one.
        doubted: for each labelled row that looks like another class, that class.
    """

    classes: tuple[str, ...]
    probabilities: np.ndarray
    best: np.ndarray
    confidence: np.ndarray
    unfamiliarity: np.ndarray
    threshold: float | None
    doubted: dict[int, str]

    def answer(self, row: int) -> Answer:
        return Answer(self.probabilities[row], float(self.unfamiliarity[row]))

    def label(self, row: int) -> str:
        return self.classes[self.best[row]]


class Guesser:
    def __init__(self, catalogue: Catalogue, seed: int = 0) -> None:
        self._catalogue, self._seed = catalogue, seed
        self._turned: dict[int, Embedding] = {}

    def __call__(
        self, labels: dict[int, str], paths: dict[int, Path], count: int
    ) -> Guesses | None:
        """For the first `count` rows, from the `labels` of some. None with under two classes."""
        catalogue, rows = self._catalogue, _first_of_each_class(labels)
        numbers, classes = number_values([labels[row] for row in rows])
        if len(classes) < 2:
            return None
        embedding = catalogue.embedding(rows)
        if turns := catalogue.model.pipeline.turns(len(rows)):
            embedding = with_turned(embedding, self._turned_copies(rows, paths, turns))
        digests = as_rows([catalogue.digests[row] for row in rows])
        thumbnails = np.stack([catalogue.thumbnails[row] for row in rows])
        examples = Examples(np.array(rows), numbers, digests, digests, thumbnails, embedding)
        support = SupportSet(catalogue.model, catalogue.embedder, examples, classes, self._seed)
        labeller, quality, threshold = learn(support)

        chances, unfamiliarity = np.empty((count, len(classes)), np.float32), np.empty(count)
        dealt = sorted(range(count), key=catalogue.digests.__getitem__)
        for chunk in np.array_split(dealt, math.ceil(count / _GRAPH)):
            answers = labeller.answer(catalogue.embedding(chunk), transductive=True)
            chances[chunk] = [answer.probabilities for answer in answers]
            unfamiliarity[chunk] = [answer.unfamiliarity for answer in answers]
        doubted = {int(image["name"]): image["suggested"] for image in quality["mislabelled"]}
        best, confidence = chances.argmax(axis=1), chances.max(axis=1)
        return Guesses(classes, chances, best, confidence, unfamiliarity, threshold, doubted)

    def _turned_copies(
        self, rows: list[int], paths: dict[int, Path], turns: tuple[int, ...]
    ) -> Embedding:
        catalogue = self._catalogue
        if new := [row for row in rows if row not in self._turned]:
            levels = dataclasses.replace(catalogue.levels, window=catalogue.levels.window or "each")
            images = [paths[row] for row in new]
            data = ImageSet(
                images, np.zeros(len(new)), ("",), list(map(str, images)), levels=levels
            )
            frames = Frames(data, catalogue.model.pipeline.frame_size)
            for row, copies in zip(new, frames.turned(range(len(new)), turns), strict=True):
                self._turned[row] = catalogue.embedder.embed_indices(frames, copies.tolist())
        return jax.tree.map(lambda *x: np.stack(x), *(self._turned[row] for row in rows))


def _first_of_each_class(labels: dict[int, str]) -> list[int]:
    """The classes take turns, each with its oldest label."""
    counts, ranks = collections.Counter[str](), {}
    for row, label in labels.items():
        ranks[row] = counts[label]
        counts[label] += 1
    return sorted(labels, key=ranks.__getitem__)[:_MOST_LEARNED]
