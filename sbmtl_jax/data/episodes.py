"""Episodes, each a pure function of (seed, index)."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sbmtl_jax.config import EpisodeConfig
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.errors import InputError
from sbmtl_jax.files import fingerprint

_GROUP_SPLITS_TO_TRY = 200
_EPISODES_KEPT = 2000


class Episode(NamedTuple):
    """Indices into an `ImageSet`. The labels index `classes`, which holds the set's own labels."""

    classes: np.ndarray
    support: np.ndarray
    support_labels: np.ndarray
    queries: np.ndarray
    query_labels: np.ndarray

    def ordered_by(self, keys: Sequence[bytes] | dict[int, bytes]) -> "Episode":
        """Sorts both sets by a key for each image, such as a digest of its pixels."""
        support, queries = (
            sorted(range(len(part)), key=lambda i: keys[part[i]])
            for part in (self.support, self.queries)
        )
        return Episode(
            self.classes,
            self.support[support],
            self.support_labels[support],
            self.queries[queries],
            self.query_labels[queries],
        )


class EpisodeSampler:
    """Draws episodes. The support set does not depend on the query mix."""

    def __init__(self, data: ImageSet, config: EpisodeConfig, seed: int) -> None:
        self.data, self.config, self.seed = data, config, seed
        self._drawn: dict[int, Episode] = {}
        self._members = [np.flatnonzero(data.labels == c) for c in range(len(data.classes))]
        if len(data.classes) < config.ways:
            raise InputError(
                f"The data has {len(data.classes)} classes and an episode needs {config.ways}; "
                "lower --ways."
            )
        self._smallest = min(map(len, self._members))
        if self._smallest < config.shots + config.queries:
            name = data.classes[int(np.argmin([len(members) for members in self._members]))]
            raise InputError(
                f"The class {name!r} has {self._smallest} images and an episode needs "
                f"{config.shots + config.queries}; add images, or lower --shots or --queries."
            )

    def __call__(self, index: int) -> Episode:
        if index in self._drawn:
            return self._drawn[index]
        episode = self._draw(index)
        if len(self._drawn) < _EPISODES_KEPT:  # An evaluation asks for each several times.
            self._drawn[index] = episode
        return episode

    def _draw(self, index: int) -> Episode:
        rng = np.random.default_rng([self.seed, index])
        classes, support, spare = self._split(rng)
        counts = self._query_counts(rng, np.array([len(images) for images in spare]))
        queries = np.concatenate([images[:n] for images, n in zip(spare, counts, strict=True)])
        labels = np.arange(self.config.ways, dtype=np.int32)
        shuffle = rng.permutation(len(queries))
        return Episode(
            classes,
            np.concatenate(support),
            labels.repeat(self.config.shots),
            queries[shuffle],
            labels.repeat(counts)[shuffle],
        )

    def _split(self, rng: np.random.Generator) -> tuple[np.ndarray, list, list]:
        """Picks the classes and, for each, its support images and those that may be queries."""
        shots, queries, groups = self.config.shots, self.config.queries, self.data.groups
        classes = rng.choice(len(self._members), self.config.ways, replace=False)
        shuffled = [rng.permutation(self._members[c]) for c in classes]
        if groups is None:
            return classes, [x[:shots] for x in shuffled], [x[shots:] for x in shuffled]
        for _ in range(_GROUP_SPLITS_TO_TRY):
            sides = rng.random(groups.max() + 1) < rng.uniform(0.2, 0.8)
            support = [x[sides[groups[x]]][:shots] for x in shuffled]
            used = groups[np.concatenate(support)]
            spare = [x[~np.isin(groups[x], used)] for x in shuffled]
            short = [
                len(s) < shots or len(q) < queries for s, q in zip(support, spare, strict=True)
            ]
            if not any(short):
                return classes, support, spare
        raise InputError(
            f"The class {self.data.classes[classes[short.index(True)]]!r} cannot give {shots} "
            f"support images and {queries} queries from different groups; lower --shots or "
            "--queries."
        )

    def _query_counts(self, rng: np.random.Generator, available: np.ndarray) -> np.ndarray:
        ways, queries, mix = self.config.ways, self.config.queries, self.config.query_mix
        if mix == "balanced":
            return np.full(ways, queries)
        if mix == "dirichlet":
            shares = rng.dirichlet(np.full(ways, self.config.dirichlet_alpha)) + 1e-12
            counts = np.zeros(ways, int)
            while missing := ways * queries - counts.sum():  # What a class lacks, the rest give.
                open_shares = shares * (counts < available)
                counts += rng.multinomial(missing, open_shares / open_shares.sum())
                counts = np.minimum(counts, available)
            return counts
        # Every episode has the same size: what the smallest class is sure to give.
        sure = self._smallest - self.config.shots if self.data.groups is None else queries
        total = 1 if mix == "single" else min(ways * queries, sure)
        return total * (np.arange(ways) == rng.integers(ways))


def query_groups(episode: Episode, grouping: str, seed: int, index: int) -> np.ndarray | None:
    """Returns which queries share a graph, [graphs, ways], or None for one query a graph.

    `by_label` puts one query of each true class in every graph, so it reads the query labels.
    """
    if grouping == "single":
        return None
    rng = np.random.default_rng([seed, index, 1])
    order = rng.permutation(len(episode.queries))
    if grouping == "by_label":
        order = order[np.argsort(episode.query_labels[order], kind="stable")]
    return rng.permuted(order.reshape(len(episode.classes), -1).T, axis=1).astype(np.int32)


def keep_classes(data: ImageSet, classes: np.ndarray, most: int | None = None) -> ImageSet:
    """Returns the first `most` images of each of the given classes, which must be sorted."""
    kept = np.sort(np.concatenate([np.flatnonzero(data.labels == c)[:most] for c in classes]))
    return dataclasses.replace(
        data.subset(kept.tolist()),
        labels=np.searchsorted(classes, data.labels[kept]).astype(np.int32),
        classes=tuple(data.classes[c] for c in classes),
    )


def data_fingerprint(data: ImageSet) -> str:
    return fingerprint(data.classes, list(data.names), data.labels, data.groups)
