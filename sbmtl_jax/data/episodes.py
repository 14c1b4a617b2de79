"""Episodes, each a pure function of (seed, index)."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sbmtl_jax.config import Count, EpisodeConfig, bounds
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.errors import InputError
from sbmtl_jax.files import fingerprint

_GROUP_SPLITS_TO_TRY = 200
_EPISODES_KEPT = 2000


class Shape(NamedTuple):
    """How many classes, support images and queries."""

    ways: int
    support: int
    queries: int

    @classmethod
    def largest(cls, config: EpisodeConfig) -> "Shape":
        ways = config.most_ways
        return cls(ways, ways * config.most_shots, ways * config.queries)


class Episode(NamedTuple):
    """Indices into an `ImageSet`. The labels index `classes`, which holds the set's own labels."""

    classes: np.ndarray
    support: np.ndarray
    support_labels: np.ndarray
    queries: np.ndarray
    query_labels: np.ndarray

    @property
    def shape(self) -> "Shape":
        return Shape(len(self.classes), len(self.support), len(self.queries))

    def ordered_by(self, keys: Sequence[bytes] | dict[int, bytes]) -> "Episode":
        """Sorts both sets by a key for each image, such as a digest of its pixels."""
        support, queries = order_by(keys, self.support), order_by(keys, self.queries)
        return Episode(
            self.classes,
            self.support[support],
            self.support_labels[support],
            self.queries[queries],
            self.query_labels[queries],
        )


def order_by(keys: Sequence[bytes] | dict[int, bytes], images: np.ndarray) -> list[int]:
    return sorted(range(len(images)), key=lambda i: keys[images[i]])


class EpisodeSampler:
    """Draws episodes. The support set does not depend on the query mix.

    Domains come equally often, and so do the ways and the shots of a range, as far as the
    episode's domain has the classes and the images.
    """

    def __init__(self, data: ImageSet, config: EpisodeConfig, seed: int) -> None:
        self.data, self.config, self.seed = data, config, seed
        self._drawn: dict[int, Episode] = {}
        self._members = [np.flatnonzero(data.labels == c) for c in range(len(data.classes))]
        self._domains = data.classes_by_domain
        (ways, _), (shots, _) = bounds(config.ways), bounds(config.shots)
        for name, classes in self._domains.items():
            if len(classes) < ways:
                raise InputError(
                    f"The data {name + ' ' if name else ''}has {len(classes)} classes and an "
                    f"episode needs {ways}; lower --ways."
                )
        self._sizes = np.array([len(members) for members in self._members])
        if self._sizes.min() < shots + config.queries:
            raise InputError(
                f"The class {data.classes[self._sizes.argmin()]!r} has {self._sizes.min()} images "
                f"and an episode needs {shots + config.queries}; add images, or lower --shots or "
                "--queries."
            )

    def __call__(self, index: int) -> Episode:
        if index in self._drawn:
            return self._drawn[index]
        episode = self._draw(index)
        if len(self._drawn) < _EPISODES_KEPT:  # An evaluation asks for each several times.
            self._drawn[index] = episode
        return episode

    def _draw(self, index: int) -> Episode:
        pool, ways, shots = self._draw_task(np.random.default_rng([self.seed, index, 3]))
        rng = np.random.default_rng([self.seed, index])
        classes = pool[rng.choice(len(pool), ways, replace=False)]
        support, spare = self._split(rng, classes, shots)
        available = np.array([len(images) for images in spare])
        counts = self._query_counts(rng, available, self._sizes[pool].min() - shots)
        queries = np.concatenate([images[:n] for images, n in zip(spare, counts, strict=True)])
        labels = np.arange(ways, dtype=np.int32)
        shuffle = rng.permutation(len(queries))
        return Episode(
            classes,
            np.concatenate(support),
            labels.repeat(shots),
            queries[shuffle],
            labels.repeat(counts)[shuffle],
        )

    def _draw_task(self, rng: np.random.Generator) -> tuple[np.ndarray, int, int]:
        """A domain's classes, the ways and the shots."""

        def within(count: Count, available: int) -> int:
            fewest, most = bounds(count)
            return int(rng.integers(fewest, min(most, available), endpoint=True))

        pool = list(self._domains.values())[rng.integers(len(self._domains))]
        spare = self._sizes[pool].min() - self.config.queries
        return pool, within(self.config.ways, len(pool)), within(self.config.shots, spare)

    def _split(
        self, rng: np.random.Generator, classes: np.ndarray, shots: int
    ) -> tuple[list, list]:
        """Picks each class's support images, and those that may be queries."""
        queries, groups = self.config.queries, self.data.groups
        shuffled = [rng.permutation(self._members[c]) for c in classes]
        if groups is None:
            return [x[:shots] for x in shuffled], [x[shots:] for x in shuffled]
        for _ in range(_GROUP_SPLITS_TO_TRY):
            sides = rng.random(groups.max() + 1) < rng.uniform(0.2, 0.8)
            support = [x[sides[groups[x]]][:shots] for x in shuffled]
            used = groups[np.concatenate(support)]
            spare = [x[~np.isin(groups[x], used)] for x in shuffled]
            short = [
                len(s) < shots or len(q) < queries for s, q in zip(support, spare, strict=True)
            ]
            if not any(short):
                return support, spare
        raise InputError(
            f"The class {self.data.classes[classes[short.index(True)]]!r} cannot give {shots} "
            f"support images and {queries} queries from different groups; lower --shots or "
            "--queries."
        )

    def _query_counts(
        self, rng: np.random.Generator, available: np.ndarray, fewest: int
    ) -> np.ndarray:
        ways, queries, mix = len(available), self.config.queries, self.config.query_mix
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
        sure = fewest if self.data.groups is None else queries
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
        domains=data.domains and tuple(data.domains[c] for c in classes),
    )


def data_fingerprint(data: ImageSet) -> str:
    return fingerprint(data.classes, list(data.names), data.labels, data.groups)
