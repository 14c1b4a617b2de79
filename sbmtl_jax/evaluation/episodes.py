"""Predicts episodes: adapts once to each support set, then scores every variant from it."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from sbmtl_jax.data.episodes import Episode, query_groups
from sbmtl_jax.data.frames import Frames
from sbmtl_jax.method.pipeline import Pipeline
from sbmtl_jax.method.softmax_sum import SoftmaxSum
from sbmtl_jax.runtime import devices
from sbmtl_jax.runtime.runner import Runner, Task, episode_bytes, episode_key

Sampler = Callable[[int], Episode]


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


def make_task(episode: Episode, seed: int, index: int) -> Task:
    """Leaves the query labels behind."""
    targets = np.eye(len(episode.classes), dtype=np.float32)[episode.support_labels]
    return Task(episode.support, targets, episode.queries, episode_key(seed, index))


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
    example = variants[0].sampler(0)
    counts = len(example.support), len(example.queries)
    size = episode_bytes(runner.pipeline, *counts, runner.augmentation is not None)
    at_once = at_once or devices.episodes_at_once(size)
    streams = devices.streams(size * at_once * jax.local_device_count())
    predict = functools.partial(_adapt_and_score, runner, variants, seed)
    for round_, logits in devices.in_rounds(predict, indices, at_once, streams):
        for position, index in enumerate(round_):
            yield index, [x[position] for x in logits]


def _adapt_and_score(
    runner: Runner, variants: Sequence[Variant], seed: int, indices: list[int]
) -> list[np.ndarray]:
    by_queries = collections.defaultdict(list)
    for place, variant in enumerate(variants):
        by_queries[variant.sampler, variant.pipeline.statistics].append((place, variant))

    state, logits = None, {}
    for (sampler, statistics), alike in by_queries.items():
        episodes = [in_pixel_order(sampler(index), runner.frames) for index in indices]
        tasks = [make_task(e, seed, index) for e, index in zip(episodes, indices, strict=True)]
        embedded = runner.embed(tasks, statistics)
        if state is None or statistics.adapts_to_queries:
            state = runner.adapt(tasks, embedded)
        every_branch = dataclasses.replace(
            runner.pipeline, statistics=statistics, head=SoftmaxSum()
        )
        evidence = runner.score(every_branch, state, embedded.queries)

        for place, (pipeline, head_params, _, grouping) in alike:
            if pipeline.must_isolate_queries:
                logits[place] = runner.predict(pipeline, head_params, state, embedded.queries)
                continue
            pairs = zip(episodes, indices, strict=True)
            groups = devices.stack([query_groups(e, grouping, seed, index) for e, index in pairs])
            scores = {branch.name: evidence.scores[branch.name] for branch in pipeline.branches}
            own = evidence._replace(scores=scores, groups=devices.shard(groups))
            logits[place] = runner.decide(pipeline, head_params, own)
    return [logits[place] for place in range(len(variants))]
