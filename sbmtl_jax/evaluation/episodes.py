"""Runs episodes, and sets each prediction beside its label only afterwards."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from sbmtl_jax.data.augment import Augmentation
from sbmtl_jax.data.episodes import Episode, query_groups
from sbmtl_jax.data.frames import Frames
from sbmtl_jax.method.paper.score_gnn import SoftmaxSum
from sbmtl_jax.method.pipeline import Model, Pipeline
from sbmtl_jax.runtime import devices
from sbmtl_jax.runtime.runner import Runner, Task, episode_bytes, episode_key
from sbmtl_jax.threads import chunked, map_ahead

Sampler = Callable[[int], Episode]


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    """One way to answer an episode from an adaptation that is shared with other variants.

    Attributes:
        pipeline: some or all of the adapted model's branches, under any head.
        head_params: that head's weights.
        sampler: gives the queries. Its support sets must be those of the first variant.
    """

    pipeline: Pipeline
    head_params: dict
    sampler: Sampler
    grouping: str = "single"


def make_task(episode: Episode, seed: int, index: int) -> Task:
    """Leaves the query labels behind."""
    targets = np.eye(len(episode.classes), dtype=np.float32)[episode.support_labels]
    return Task(episode.support, targets, episode.queries, episode_key(seed, index))


def used_images(samplers: Iterable[Sampler], indices: Iterable[int]) -> list[int]:
    used: set[int] = set()
    for sampler in set(samplers):
        for episode in map(sampler, indices):
            used.update(episode.support.tolist(), episode.queries.tolist())
    return sorted(used)


class Evaluator:
    """Predicts episodes under several variants of one model. `frames` must have been checked."""

    def __init__(
        self,
        model: Model,
        frames: Frames,
        variants: Mapping[str, Variant],
        seed: int,
        precision: str = "float32",
        augmentation: Augmentation | None = None,
        at_once: int | None = None,
    ) -> None:
        self.runner = Runner(model, frames, precision)
        self.variants, self.seed, self.augmentation = variants, seed, augmentation
        self._heads = {name: devices.replicate(v.head_params) for name, v in variants.items()}
        self._first = next(iter(variants.values()))
        example = self._first.sampler(0)
        size = episode_bytes(
            model.pipeline, len(example.support), len(example.queries), augmentation is not None
        )
        self.at_once = at_once or devices.episodes_at_once(size)
        self._streams = devices.streams(size * self.at_once * jax.local_device_count())

    def episode(self, variant: str, index: int) -> Episode:
        return self._ordered(self.variants[variant].sampler, index)

    def embed_images(self, indices: Sequence[int]) -> None:
        """Computes ahead whatever none of these episodes changes."""
        self.runner.embed_all(used_images((v.sampler for v in self.variants.values()), indices))

    def logits(self, indices: Sequence[int]) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        """Yields, on every process, each episode's index and each variant's logits [Q, W]."""
        processes, process = jax.process_count(), jax.process_index()
        at_once = min(self.at_once, max(1, -(-len(indices) // jax.device_count())))
        rounds = list(chunked(indices, at_once * jax.device_count()))

        def run(round_: list[int]) -> dict[str, np.ndarray]:
            # A short last round is filled with repeats, whose results are dropped.
            filled = np.resize(round_, at_once * jax.device_count())
            return self._run(filled.reshape(processes, -1)[process].tolist())

        def results() -> Iterator[dict[str, np.ndarray]]:
            with devices.one_blas_thread():
                yield from map(run, rounds[:1])  # Alone, so that compilation time is known exactly.
                yield from map_ahead(run, rounds[1:], self._streams)

        for round_, result in zip(rounds, results(), strict=True):
            everyone = {n: np.concatenate(x) for n, x in devices.gather(result).items()}
            for position, index in enumerate(round_):
                yield index, {name: x[position] for name, x in everyone.items()}

    def _ordered(self, sampler: Sampler, index: int) -> Episode:
        # By content, so that not even rounding can depend on the order that the sampler gave.
        return sampler(index).ordered_by(self.runner.frames.digests)

    def _run(self, indices: list[int]) -> dict[str, np.ndarray]:
        runner, memory = self.runner, {}

        def once(function: Callable, *key: Any) -> Any:
            if (function, key) not in memory:
                memory[function, key] = function(*key)
            return memory[function, key]

        def episodes(sampler: Sampler) -> list[Episode]:
            return [self._ordered(sampler, index) for index in indices]

        def tasks(sampler: Sampler) -> list[Task]:
            pairs = zip(once(episodes, sampler), indices, strict=True)
            return [make_task(episode, self.seed, index) for episode, index in pairs]

        def embedded(sampler: Sampler, statistics: str) -> tuple:
            return runner.embed(once(tasks, sampler), statistics)

        def state(sampler: Sampler) -> dict:
            embedding = once(embedded, sampler, runner.pipeline.statistics)
            return runner.adapt(once(tasks, sampler), embedding, self.augmentation)

        def adapted(sampler: Sampler, pipeline: Pipeline) -> tuple:
            # Under episode statistics the adaptation depends on the queries, so it is not shared.
            adapted_on = sampler if pipeline.statistics == "episode" else self._first.sampler
            return once(state, adapted_on), once(embedded, sampler, pipeline.statistics)[1]

        def evidence(sampler: Sampler, pipeline: Pipeline) -> Any:
            return runner.score(pipeline, *adapted(sampler, pipeline))

        logits = {}
        for name, variant in self.variants.items():
            if variant.pipeline.must_isolate_queries:
                inputs = adapted(variant.sampler, variant.pipeline)
                logits[name] = runner.predict(variant.pipeline, self._heads[name], *inputs)
                continue
            found = once(evidence, variant.sampler, self._scored_as(variant.pipeline))
            found = found._replace(
                scores={b.name: found.scores[b.name] for b in variant.pipeline.branches}
            )
            if variant.grouping != "single":
                pairs = zip(once(episodes, variant.sampler), indices, strict=True)
                groups = [query_groups(e, variant.grouping, self.seed, i) for e, i in pairs]
                found = found._replace(groups=devices.shard(devices.stack(groups)))
            logits[name] = runner.decide(variant.pipeline, self._heads[name], found)
        memory.clear()  # It is in a cycle with the functions above, and holds large arrays.
        return logits

    def _scored_as(self, pipeline: Pipeline) -> Pipeline:
        """One key for all variants whose branches score alike, so that they are scored once."""
        adapted = self.runner.pipeline.branches
        branches = adapted if set(pipeline.branches) <= set(adapted) else pipeline.branches
        return dataclasses.replace(pipeline, branches=branches, head=SoftmaxSum())
