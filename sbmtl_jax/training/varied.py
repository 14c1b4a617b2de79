"""Episodes as varied as users' folders, for a head that takes any number of classes.

A pool is a support set and many queries, scored once. An example is one mix of its queries. A
lesson is a smaller task, on which a branch meta-trains.
"""

from typing import NamedTuple

import numpy as np

from sbmtl_jax.config import EpisodeConfig
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.data.turns import HALF, MIRROR, QUARTER, TURNS, UPSIDE_DOWN
from sbmtl_jax.runtime.runner import Task, episode_key
from sbmtl_jax.types import Evidence, Graph, Scores

_POOL_QUERIES, _EXAMPLE_QUERIES, _MOST_SUPPORT = 160, 80, 128
_SHOTS = (1, 1, 1, 1, 2, 3, 5, 5, 5, 10, 20, 50)
# The shares of lessons whose images lie any way up, and whose classes are directions.
_TUMBLED, _DIRECTED = 0.2, 0.15
_DIRECTIONS = ((0, 1, 2, 3), (0, HALF), (0, QUARTER), (0, MIRROR), (0, UPSIDE_DOWN))


class Lessons(NamedTuple):
    """Their padded sizes, the shots to draw from, and whether to make domains by turning."""

    support: int
    queries: int
    shots: tuple[int, ...]
    turned: bool


SHORT, LONG = Lessons(64, 64, _SHOTS, True), Lessons(192, 64, (10, 15, 20, 20, 30, 50), False)


class Pool(NamedTuple):
    """A padded task, and the label of each query that is not padding."""

    task: Task
    labels: np.ndarray


def draw_pool(data: ImageSet, config: EpisodeConfig, seed: int, index: int) -> Pool:
    """Its ways and shots lie in the ranges of `config`, where one number is the most."""
    rng, domains = np.random.default_rng([seed, index]), list(data.classes_by_domain.values())
    classes = domains[index % len(domains)]
    fewest_ways = config.ways[0] if isinstance(config.ways, tuple) else 2
    fewest_shots = config.shots[0] if isinstance(config.shots, tuple) else 1
    most_ways = min(config.most_ways, len(classes))
    if rng.random() < 0.5:
        ways = int(np.clip(5, fewest_ways, most_ways))
    else:
        ways = int(rng.integers(fewest_ways, most_ways + 1))
    spare = np.bincount(data.labels)[classes].min() - config.queries
    most_shots = min(config.most_shots, spare, _MOST_SUPPORT // ways)
    shots = np.full(ways, max(fewest_shots, min(rng.choice(_SHOTS), most_shots)))
    if rng.random() < 0.2:
        shots = rng.integers(fewest_shots, shots + 1)
    members = _draw_classes(data, classes, ways, rng)
    support = np.concatenate([images[:n] for images, n in zip(members, shots, strict=True)])
    # The first class gets more, so that an example can be all of one class.
    wanted = [_POOL_QUERIES // 3, *[2 * _POOL_QUERIES // 3 // (ways - 1)] * (ways - 1)]
    queries = [images[n : n + w] for images, n, w in zip(members, shots, wanted, strict=True)]
    labels = np.arange(ways, dtype=np.int32).repeat([len(images) for images in queries])
    shuffle = rng.permutation(len(labels))

    targets = np.zeros(
        (max(16, 2 ** (len(support) - 1).bit_length()), config.most_ways), np.float32
    )
    targets[np.arange(len(support)), np.arange(ways).repeat(shots)] = 1
    padded = np.resize(np.concatenate(queries)[shuffle], _POOL_QUERIES)
    key, everything = episode_key(seed, index), np.ones(_POOL_QUERIES, bool)
    task = Task(np.resize(support, len(targets)), targets, padded, key, everything)
    return Pool(task, labels[shuffle])


def draw_lesson(
    data: ImageSet, config: EpisodeConfig, seed: int, index: int, kind: Lessons = SHORT
) -> Pool:
    """As `draw_pool`, with as many queries of each class. Its indices are those of `Frames`."""
    rng, domains = np.random.default_rng([seed, index]), list(data.classes_by_domain.values())
    classes = domains[index % len(domains)]
    most_ways = min(config.most_ways, len(classes), kind.support // (1 + kind.shots[0]))
    ways = round(np.exp(rng.triangular(*np.log([1.5, min(8, most_ways), most_ways + 0.49]))))
    members = _draw_classes(data, classes, ways, rng)
    members = _oriented(members, len(data), rng) if kind.turned else members
    most_shots = min(config.most_shots, kind.support // ways)
    shots = np.full(ways, min(rng.choice(kind.shots), most_shots))
    if rng.random() < 0.25:
        fewest = min(kind.shots[0], most_shots)
        shots = np.exp(rng.uniform(np.log(fewest), np.log(most_shots + 1), ways)).astype(int)
    shots = np.clip(shots, 1, [2 * len(images) // 3 for images in members])
    support = np.concatenate([images[:n] for images, n in zip(members, shots, strict=True)])
    queries = [x[n : n + kind.queries // ways] for x, n in zip(members, shots, strict=True)]
    labels = np.arange(ways, dtype=np.int32).repeat([len(images) for images in queries])
    targets = np.zeros((kind.support, config.most_ways), np.float32)
    targets[np.arange(len(support)), np.arange(ways).repeat(shots)] = 1
    padded = np.resize(np.concatenate(queries), kind.queries)
    key, mask = episode_key(seed, index), np.arange(kind.queries) < len(labels)
    return Pool(Task(np.resize(support, kind.support), targets, padded, key, mask), labels)


def _oriented(members: list[np.ndarray], count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Sometimes makes a domain with no upright, or one whose classes differ only in direction."""
    kind = rng.random()
    if kind < _TUMBLED:
        return [images + count * rng.integers(TURNS, size=len(images)) for images in members]
    turns = _DIRECTIONS[rng.integers(len(_DIRECTIONS))]
    if kind > _TUMBLED + _DIRECTED or min(map(len, members)) < 2 * len(turns):
        return members
    parts = (x[i :: len(turns)] + count * k for x in members for i, k in enumerate(turns))
    return list(parts)[: len(members)]


def _draw_classes(
    data: ImageSet, classes: np.ndarray, ways: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Each class's images, shuffled. Some classes are mixtures, and some overlap."""
    order = rng.permutation(classes)
    parts = min(rng.choice([1, 1, 1, 1, 2, 3]), len(order) // ways)
    members = [
        np.flatnonzero(np.isin(data.labels, order[c::ways][: rng.integers(1, parts + 1)]))
        for c in range(ways)
    ]
    images = np.concatenate(members)
    if rng.random() < 0.2:
        strays = rng.random(len(images)) < rng.uniform(0.1, 0.9)
        images[strays] = rng.permutation(images[strays])
    return [rng.permutation(x) for x in np.split(images, np.cumsum([len(m) for m in members])[:-1])]


def draw_example(
    pool: Pool, scores: dict[str, Scores], rows: int, rng: np.random.Generator
) -> tuple[Evidence, np.ndarray]:
    """Picks a mix of the pool's queries, and pads the support set to `rows`."""
    members = [np.flatnonzero(pool.labels == c) for c in range(pool.labels.max() + 1)]
    ways, kind = len(members), rng.random()
    total = rng.integers(50, _EXAMPLE_QUERIES + 1) if rng.random() < 0.7 else rng.integers(2, 50)
    if kind < 0.5:
        counts = np.full(ways, max(1, total // ways))
    elif kind < 0.95:
        counts = rng.multinomial(total, rng.dirichlet(np.full(ways, 10 ** rng.uniform(-0.7, 0.7))))
    else:
        counts = total * (np.arange(ways) == 0)
    chosen = np.concatenate([rng.permutation(m)[:n] for m, n in zip(members, counts, strict=True)])
    mask = np.arange(_EXAMPLE_QUERIES) < len(chosen)
    chosen = np.resize(chosen, _EXAMPLE_QUERIES)

    def padded(x: np.ndarray) -> np.ndarray:
        return np.concatenate([x, np.zeros((rows - len(x), x.shape[1]), x.dtype)])

    def cut(s: Scores) -> Scores:
        graph = s.graph and Graph(
            s.graph.to_classes[chosen],
            s.graph.among_queries[chosen][:, chosen],
            s.graph.covariance[chosen][:, chosen],
        )
        return Scores._make((padded(np.asarray(s.support)), s.queries[chosen], graph))

    arrays = ({name: cut(s) for name, s in scores.items()}, padded(pool.task.targets), mask, None)
    return Evidence._make(arrays), pool.labels[chosen]
