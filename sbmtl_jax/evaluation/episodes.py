"""Predicts episodes: adapts once to each support set, then scores every variant from it."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from sbmtl_jax.data.episodes import Episode, Shape, query_groups
from sbmtl_jax.data.frames import Frames
from sbmtl_jax.method.pipeline import Pipeline
from sbmtl_jax.method.softmax_sum import SoftmaxSum
from sbmtl_jax.runtime import devices
from sbmtl_jax.runtime.runner import Runner, Task, episode_bytes, episode_key
from sbmtl_jax.threads import chunked

Sampler = Callable[[int], Episode]
# Episodes of several shapes are sorted among so many rounds, which a killed run would lose.
_ROUNDS_SORTED = 32


class Variant(NamedTuple):
    """One way to answer an episode from an adaptation that is shared with other variants.

    Attributes:
        pipeline: some or all of the adapted model's branches, under any head.
        head_params: that head's weights.
        sampler: gives the queries. Its support sets must be those of the other variants.
    """

    pipeline: Pipeline
    head_params: dict
    sampler: Sampler
    grouping: str = "single"


def make_task(episode: Episode, seed: int, index: int, shape: Shape | None = None) -> Task:
    """Leaves the query labels behind. Repeated images pad it to `shape`."""
    ways, support, queries = shape or episode.shape
    targets = np.zeros((support, ways), np.float32)
    targets[np.arange(len(episode.support)), episode.support_labels] = 1
    return Task(
        np.resize(episode.support, support),
        targets,
        np.resize(episode.queries, queries),
        episode_key(seed, index),
        np.arange(queries) < len(episode.queries),
    )


def used_images(sampler: Sampler, episodes: int) -> list[int]:
    used: set[int] = set()
    for episode in map(sampler, range(episodes)):
        used.update(episode.support.tolist(), episode.queries.tolist())
    return sorted(used)


def in_pixel_order(episode: Episode, frames: Frames) -> Episode:
    """So that not even rounding can depend on the order that the sampler gave."""
    return episode.ordered_by(frames.digests)


def predict_episodes(
    runner: Runner,
    variants: Sequence[Variant],
    indices: Sequence[int],
    seed: int,
    at_once: int | None = None,
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Yields, on every process, each episode's index and each variant's logits [Q, W]."""
    variants = [v._replace(head_params=devices.replicate(v.head_params)) for v in variants]
    shapes = _shapes(runner.pipeline, variants, max(indices) + 1)
    most = Shape(*np.max([shape for each in set(shapes) for shape in each], axis=0).tolist())
    augmented, ways = runner.augmentation is not None, most.ways if len(set(shapes)) == 1 else 1
    size = episode_bytes(runner.pipeline, most.support, most.queries, augmented, ways)
    at_once = at_once or devices.episodes_at_once(size)
    streams = devices.streams(size * at_once * jax.local_device_count())
    alike = len(set(shapes)) == 1
    window = len(indices) if alike else _ROUNDS_SORTED * at_once * jax.device_count()
    waiting, ready = collections.deque(indices), {}
    for some in chunked(indices, window):
        for shape in dict.fromkeys(shapes[index] for index in some):
            predict = functools.partial(_adapt_and_score, runner, variants, shape, seed)
            chosen = [index for index in some if shapes[index] == shape]
            for round_, logits in devices.in_rounds(predict, chosen, at_once, streams, alike):
                for position, index in enumerate(round_):
                    own = (variant.sampler(index).shape for variant in variants)
                    pairs = zip(logits, own, strict=True)
                    ready[index] = [x[position, : s.queries, : s.ways] for x, s in pairs]
                while waiting and waiting[0] in ready:
                    yield waiting[0], ready.pop(waiting.popleft())


def _shapes(pipeline: Pipeline, variants: Sequence[Variant], count: int) -> list[tuple[Shape, ...]]:
    """What each variant of each episode runs as. Where they differ, padding makes them few."""
    exact = [tuple(variant.sampler(i).shape for variant in variants) for i in range(count)]
    if len(set(exact)) == 1 or not pipeline.takes_padding:
        return exact
    largest = [Shape(*most) for most in np.max(exact, axis=0).tolist()]

    def padded(shape: Shape, most: Shape) -> Shape:
        support = min(max(16, 2 ** (shape.support - 1).bit_length()), most.support)
        return Shape(most.ways if pipeline.takes_any_ways else shape.ways, support, most.queries)

    return [tuple(map(padded, each, largest)) for each in exact]


def _adapt_and_score(
    runner: Runner,
    variants: Sequence[Variant],
    shapes: Sequence[Shape],
    seed: int,
    indices: list[int],
) -> list[np.ndarray]:
    by_queries = collections.defaultdict(list)
    for place, variant in enumerate(variants):
        by_queries[variant.sampler, variant.pipeline.statistics, shapes[place]].append(place)
    state, logits = None, {}
    for (sampler, statistics, shape), places in by_queries.items():
        episodes = [(in_pixel_order(sampler(index), runner.frames), index) for index in indices]
        tasks = [make_task(episode, seed, index, shape) for episode, index in episodes]
        embedded = runner.embed(tasks, statistics)
        if state is None or statistics.adapts_to_queries:
            state = runner.adapt(tasks, embedded)
        every_branch = dataclasses.replace(
            runner.pipeline, statistics=statistics, head=SoftmaxSum()
        )
        evidence = runner.score(every_branch, tasks, state, embedded.queries)
        for place in places:
            pipeline, head, _, grouping = variants[place]
            if pipeline.must_isolate_queries:
                mask = evidence.query_mask
                logits[place] = runner.predict(pipeline, head, state, embedded.queries, mask)
                continue
            groups = devices.stack([query_groups(e, grouping, seed, i) for e, i in episodes])
            names = [branch.name for branch in pipeline.branches]
            scores = {name: x for name, x in evidence.scores.items() if name in names}
            own = evidence._replace(scores=scores, groups=devices.shard(groups))
            logits[place] = runner.decide(pipeline, head, own)
    return [logits[place] for place in range(len(variants))]
