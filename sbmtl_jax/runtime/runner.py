"""Takes batches of episodes through the pipeline's steps, on this process's devices."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sbmtl_jax.data.augment import TEST_COPIES, Augmentation
from sbmtl_jax.data.frames import Frames, spare_memory
from sbmtl_jax.method import pipeline as steps
from sbmtl_jax.method.embeddings import with_frames, with_turned
from sbmtl_jax.method.pipeline import Model, Pipeline
from sbmtl_jax.nets.precision import FULL, MIXED
from sbmtl_jax.runtime import devices, feed
from sbmtl_jax.runtime.cache import Embedder
from sbmtl_jax.types import (
    Embedding,
    Evidence,
    Normalization,
    Scores,
    State,
    Statistics,
    Support,
    Weights,
)

# Of the trunks on a GPU. `make accelerators` holds the estimates against XLA's own.
_BYTES_A_PIXEL = {FULL: 224, MIXED: 80}
_ADAPTER_BYTES = 2**31


class Task(NamedTuple):
    """An episode without its query labels: image indices, one-hot support labels and a key.

    The mask is false for queries that are padding.
    """

    support: np.ndarray
    targets: np.ndarray
    queries: np.ndarray
    key: np.ndarray
    query_mask: np.ndarray


class Embedded(NamedTuple):
    """A batch of episodes after the trunks, with the statistics that their support sets had."""

    support: Embedding
    queries: Embedding
    statistics: Statistics | None


def episode_key(seed: int, index: int, stream: int = 0) -> np.ndarray:
    """Raw key data, made on the host; `jax.random.wrap_key_data` turns it into a key."""
    return np.random.SeedSequence([seed, index, stream]).generate_state(2)


def head_bytes(support: int) -> int:
    return 2**25 + 1000 * support**2


def episode_bytes(
    pipeline: Pipeline, support: int, queries: int, augmented: bool = False, ways: int = 1
) -> int:
    """A rough bound on the memory of one test episode. It only decides how many run at once."""
    pixels, tuned = pipeline.image_size**2, sum(b.fine_tunes for b in pipeline.branches)
    trunk = 0 if pipeline.statistics.has_fixed_trunks else _BYTES_A_PIXEL[pipeline.precision]
    trunk *= pixels * (support + queries)
    extra = 8 * pixels * support * TEST_COPIES * tuned if augmented else 0
    rows = support * (1 + len(pipeline.turns(support)))
    if pipeline.reads_frames(np.eye(ways)[np.arange(support) % ways]):
        extra += _ADAPTER_BYTES
    return head_bytes(rows) + 2**27 * tuned + trunk + extra


def _embed(
    pipeline: Pipeline, shared: tuple, support: Any, queries: Any, turned: Any, frames: Any
) -> Embedded:
    weights, table, pixels = shared
    support, queries = feed.receive(table, support), feed.receive(table, queries)
    if not pipeline.statistics.has_fixed_trunks:
        return Embedded(*steps.embed_episode(pipeline, weights, support, queries))
    if turned is not None:
        support = with_turned(support, feed.receive(table, turned))
    if frames is not None:
        support = with_frames(support, feed.receive(pixels, frames[0]))
        queries = with_frames(queries, feed.receive(pixels, frames[1]))
    return Embedded(support, queries, None)


def _adapt(
    pipeline: Pipeline,
    augmentation: Augmentation | None,
    shared: tuple,
    support: Support,
    sent: Any,
    statistics: Any,
    key_data: jax.Array,
) -> State:
    weights, pixels = shared
    adapt_key, copy_key = jax.random.split(jax.random.wrap_key_data(key_data))
    if augmentation:
        statistics = statistics or steps.stored_statistics(pipeline, weights)
        frames = feed.receive(pixels, sent)
        copies = steps.embed_augmented(
            pipeline, augmentation, weights, frames, statistics, copy_key
        )
        support = support._replace(augmented=copies)
    return steps.adapt(pipeline, weights, support, adapt_key)


def _score(
    pipeline: Pipeline, weights: Weights, state: State, queries: Embedding, mask: jax.Array
) -> dict:
    state = steps.with_weights(pipeline, weights, state)
    return steps.score_branches(pipeline, state, queries, mask)


class Runner:
    """Each method takes as many tasks as the devices share evenly, and returns stacked arrays.

    Making one gets the `used` images ready, which every process must do together. Those that
    may be `labelled` also get the turned copies that a branch reads.
    """

    def __init__(
        self,
        model: Model,
        frames: Frames,
        used: Sequence[int],
        augmentation: Augmentation | None = None,
        labelled: Sequence[int] | None = None,
    ) -> None:
        self.pipeline, self.frames, self.augmentation = model.pipeline, frames, augmentation
        self.precision, self.weights = model.pipeline.precision, devices.replicate(model.weights)
        cached = model.pipeline.statistics.has_fixed_trunks
        self.embedder = Embedder(model, spare_memory()) if cached else None
        if augmentation or not cached or model.pipeline.reads_frames():
            self._pixels = self._inputs = feed.of_pixels(frames, used)
        if self.embedder:
            turned = frames.turned(used if labelled is None else labelled, self.pipeline.turns(1))
            more = np.setdiff1d(turned, used).tolist()
            self._inputs = feed.of_features(self.embedder, frames, [*used, *more])

    def features(self, used: Sequence[int]) -> Iterator[Embedding]:
        """In chunks, what no episode changes of the `used` images. There may be nothing."""
        if self.embedder and self._inputs.table is None:
            yield from self.embedder.embed_many(self.frames, used)
        elif self.embedder:
            yield jax.tree.map(lambda x: np.asarray(x)[: len(used)], self._inputs.table)

    def embed(self, tasks: Sequence[Task], statistics: Normalization | None = None) -> Embedded:
        pipeline = dataclasses.replace(
            self.pipeline, statistics=statistics or self.pipeline.statistics
        )
        function = devices.over_episodes(_embed, (pipeline,), self.precision)
        support = _send(self._inputs, [task.support for task in tasks])
        queries = _send(self._inputs, [task.queries for task in tasks])
        turned = pixels = frames = None
        if self.embedder and (turns := pipeline.turns(len(tasks[0].support))):
            turned = _send(self._inputs, [self.frames.turned(t.support, turns) for t in tasks])
        if self.embedder and any(pipeline.reads_frames(task.targets) for task in tasks):
            sets = ([task.support for task in tasks], [task.queries for task in tasks])
            pixels, frames = self._pixels.table, [_send(self._pixels, x) for x in sets]
        shared = (None if self.embedder else self.weights, self._inputs.table, pixels)
        return function(shared, support, queries, turned, frames)

    def adapt(self, tasks: Sequence[Task], embedded: Embedded) -> State:
        targets, keys = devices.shard(devices.stack([(task.targets, task.key) for task in tasks]))
        pixels = sent = None
        if self.augmentation:
            pixels, sent = self._pixels.table, _send(self._pixels, [t.support for t in tasks])
        function = devices.over_episodes(_adapt, (self.pipeline, self.augmentation), self.precision)
        support = Support(embedded.support, targets)
        return function((self.weights, pixels), support, sent, embedded.statistics, keys)

    def score(
        self, pipeline: Pipeline, tasks: Sequence[Task], state: State, queries: Embedding
    ) -> Evidence:
        """Runs the branches of `pipeline`, which may be some of those that were adapted."""
        mask = devices.shard(np.stack([task.query_mask for task in tasks]))
        function = devices.over_episodes(_score, (pipeline,), self.precision)
        scores: dict[str, Scores] = function(self._to_score, state, queries, mask)
        return Evidence(scores, state.targets, mask)

    def decide(self, pipeline: Pipeline, params: dict, evidence: Evidence) -> np.ndarray:
        function = devices.over_episodes(steps.decide, (pipeline.head,), self.precision)
        return np.asarray(function(params, evidence))

    def predict(
        self, pipeline: Pipeline, head: dict, state: State, queries: Embedding, mask: jax.Array
    ) -> np.ndarray:
        """`score` and `decide` in one, which can then take each query alone."""
        function = devices.over_episodes(steps.score, (pipeline,), self.precision)
        return np.asarray(function(self._to_score | {"head": head}, state, queries, mask))

    @property
    def _to_score(self) -> Weights:
        """Each array of a call costs host time, so weights go only where they are read."""
        return self.weights if self.pipeline.reads_frames() else {}


def _send(source: feed.Feed, indices: list[np.ndarray]) -> Any:
    return devices.shard(source.send(np.stack(indices)))
