"""A model adapted to a support set, through which queries stream."""

import collections
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Container, Iterable, Iterator

import jax
import numpy as np
from flax import serialization
from jax import Array

from sbmtl_jax.classifier.answer import Answer
from sbmtl_jax.classifier.examples import keys
from sbmtl_jax.data.frames import changed, digest
from sbmtl_jax.data.images.levels import Levels
from sbmtl_jax.data.images.loading import ImageSource, UnreadableImage, load_image
from sbmtl_jax.errors import Diverged, InputError
from sbmtl_jax.method import edits
from sbmtl_jax.method import pipeline as steps
from sbmtl_jax.method.embeddings import with_frames
from sbmtl_jax.method.pipeline import Model, Pipeline
from sbmtl_jax.nets.precision import FULL
from sbmtl_jax.runtime import devices
from sbmtl_jax.runtime.cache import Embedder
from sbmtl_jax.threads import DECODERS, chunked, map_ahead
from sbmtl_jax.types import Answers, Embedding, State

# The sizes of the graphs in which queries inform each other. The GNNs were trained on the first.
GRAPH_SIZES = (80, 160, 320, 640, 1280)


Outcome = tuple[int, Answer | UnreadableImage]
_Read = tuple[int, np.ndarray | UnreadableImage]


def _classify(
    pipeline: Pipeline, head: dict, state: State, embedding: Embedding, mask: Array
) -> Answers:
    return steps.classify(pipeline, {"head": head}, state, None, mask, embedding)


class Labeller:
    """Puts nothing on a device before it is asked for an answer.

    Attributes:
        columns: for each class, the column of the state's targets that holds it.
        digests, labels: uint8 [labelled images, 16], and each one's class. Before format 3, none.
    """

    def __init__(
        self,
        model: Model,
        embedder: Embedder,
        state: State,
        columns: np.ndarray,
        digests: np.ndarray,
        labels: np.ndarray,
    ) -> None:
        self.model, self.embedder, self.state, self.columns = model, embedder, state, columns
        self.digests, self.labels = digests, labels
        self._chunk = max(16, embedder.chunk)

    @property
    def arrays(self) -> dict:
        """What it takes, beside the model, to make it again."""
        state = serialization.to_state_dict(self.state)
        known = {"columns": self.columns, "digests": self.digests, "labels": self.labels}
        return {"state": state, **known}

    @classmethod
    def from_arrays(cls, model: Model, arrays: dict) -> "Labeller":
        stored = arrays["state"].get("branches", {})
        branches = {b.name: b.restore(stored.get(b.name, {})) for b in model.pipeline.branches}
        state = State(branches, arrays["state"]["targets"], arrays["state"].get("doubt"))
        return cls(
            model, Embedder(model), state, arrays["columns"], arrays["digests"], arrays["labels"]
        )

    def can_be_transductive(self) -> bool:
        """Whether images can inform each other, when their mix of classes is unknown."""
        return (
            self._in_mode(True).reads_other_queries and not self.model.pipeline.head.assumes_balance
        )

    def label(
        self,
        images: Iterable[ImageSource],
        levels: Levels,
        transductive: bool,
        done: Container[int] = (),
    ) -> Iterator[Outcome]:
        """Yields each position in `images` with its answer, but may pass over those `done`."""
        if transductive and self.can_be_transductive():
            return self._together(list(images), levels, done)
        left = (item for item in enumerate(images) if item[0] not in done)
        frames = map_ahead(functools.partial(self._read, levels), left, DECODERS)
        results = map_ahead(self._alone, chunked(frames, self._chunk), self.embedder.workers)
        return (outcome for chunk in results for outcome in chunk)

    def features(self, images: Iterable[ImageSource], levels: Levels) -> np.ndarray:
        """Each encoder's final features, side by side. Raises at an image that is unreadable."""
        embedder = self._whole_embedder

        def run(read: list[_Read]) -> np.ndarray:
            frames = []
            for position, frame in read:
                if isinstance(frame, UnreadableImage):
                    raise frame.named(f"X[{position}]")
                frames.append(frame)
            embedding = embedder(list(map(digest, frames)), np.stack(frames).__getitem__)
            return np.hstack([e.final(embedding[e.name]) for e in embedder.pipeline.encoders])

        frames = map_ahead(functools.partial(self._read, levels), enumerate(images), DECODERS)
        if not (
            chunks := list(map_ahead(run, chunked(frames, self._chunk), self.embedder.workers))
        ):
            raise InputError("X has no images; give at least one.")
        return np.concatenate(chunks)

    def answer(self, embedding: Embedding, transductive: bool = False) -> list[Answer]:
        """Answers embedded images, in chunks of one size, so that one program serves any count."""
        count = len(jax.tree.leaves(embedding)[0])
        size = self.embedder.chunk if self._reads_frames else self._chunk
        if transductive:
            size = next((x for x in GRAPH_SIZES if x >= count), GRAPH_SIZES[-1])
        static = (self._in_mode(transductive),)
        function = devices.compiled(_classify, static, self.embedder.precision)
        answers: list[Answer] = []
        for rows in chunked(range(count), size):
            padded = jax.tree.map(lambda x, rows=rows: x[np.resize(rows, size)], embedding)
            outputs = function(*self._on_device, padded, np.arange(size) < len(rows))
            probabilities, unfamiliarity = (np.asarray(x)[: len(rows)] for x in outputs)
            if not np.isfinite(probabilities).all():
                raise Diverged("The model's scores are NaN; check the model file.")
            answers += map(Answer, probabilities[:, self.columns], unfamiliarity.tolist())
        return answers

    def _in_mode(self, transductive: bool) -> Pipeline:
        pipeline = self.model.pipeline
        return dataclasses.replace(pipeline, head=pipeline.head.clone(transductive=transductive))

    @functools.cached_property
    def _on_device(self) -> tuple[dict, State]:
        pipeline, weights, _ = self.model
        state = self.state
        if self._reads_frames:
            state = devices.compiled(steps.with_weights, (pipeline,), FULL)(weights, state)
        return jax.device_put((weights.get("head", {}), state))

    @property
    def _reads_frames(self) -> bool:
        branches = self.model.pipeline.branches
        return any(b.reads_frames() and self.state.branches[b.name] for b in branches)

    @functools.cached_property
    def _whole_embedder(self) -> Embedder:
        whole = edits.each_encoder(self.model.pipeline, lambda encoder: encoder.whole())
        if whole == self.model.pipeline:
            return self.embedder
        return Embedder(self.model._replace(pipeline=whole))

    @functools.cached_property
    def _labels_of(self) -> dict[bytes, list[int]]:
        found = collections.defaultdict(list)
        for key, label in zip(keys(self.digests), self.labels.tolist(), strict=True):
            found[key].append(label)
        return dict(found)

    def _with_label(self, answer: Answer, key: bytes) -> Answer:
        """An image that is in several classes keeps the likeliest of them."""
        given = self._labels_of.get(key, ())
        return answer._replace(label=max(given, key=answer.probabilities.__getitem__, default=None))

    def _read(self, levels: Levels, item: tuple[int, ImageSource]) -> _Read:
        position, image = item
        try:
            return position, load_image(image, self.model.pipeline.frame_size, levels)
        except UnreadableImage as error:
            # Without the frames of its traceback.
            return position, UnreadableImage(error.name, error.reason)

    def _answer_frames(
        self,
        digests: list[bytes],
        load: Callable[[list[int]], np.ndarray],
        transductive: bool = False,
        lone: bool = False,
    ) -> list[Answer]:
        if not digests:
            return []
        if self._reads_frames:
            frames = load(list(range(len(digests))))
            embedding = with_frames(self.embedder(digests, frames.__getitem__, lone), frames)
        else:
            embedding = self.embedder(digests, load, lone)
        return list(map(self._with_label, self.answer(embedding, transductive), digests))

    def _alone(self, read: list[_Read]) -> list[Outcome]:
        frames = [frame for _, frame in read if isinstance(frame, np.ndarray)]

        def load(at: list[int]) -> np.ndarray:
            return np.stack([frames[i] for i in at])

        lone = [position for position, _ in read] == [0]
        answers = iter(self._answer_frames(list(map(digest, frames)), load, lone=lone))
        return [(i, next(answers) if isinstance(x, np.ndarray) else x) for i, x in read]

    def _together(
        self, images: list[ImageSource], levels: Levels, done: Container[int]
    ) -> Iterator[Outcome]:
        """Chunks the distinct images by their digests, which neither names nor order can change."""

        def identify(item: tuple[int, ImageSource]) -> bytes | UnreadableImage:
            _, frame = self._read(levels, item)
            return digest(frame) if isinstance(frame, np.ndarray) else frame

        copies = collections.defaultdict(list)
        for position, found in enumerate(map_ahead(identify, enumerate(images), DECODERS)):
            if isinstance(found, bytes):
                copies[found].append(position)
            else:
                yield position, found

        def read_again(key: bytes) -> np.ndarray:
            position = copies[key][0]
            _, frame = self._read(levels, (position, images[position]))
            if not isinstance(frame, np.ndarray) or digest(frame) != key:
                is_file = isinstance(images[position], str | os.PathLike)
                raise changed(str(images[position]) if is_file else f"X[{position}]")
            return frame

        def run(digests: list[bytes]) -> list[Outcome]:
            def load(at: list[int]) -> np.ndarray:
                return np.stack([read_again(digests[i]) for i in at])

            answers = self._answer_frames(digests, load, transductive=True)
            return [(i, a) for key, a in zip(digests, answers, strict=True) for i in copies[key]]

        ordered, count = sorted(copies), math.ceil(len(copies) / GRAPH_SIZES[-1])
        chunks = (ordered[start::count] for start in range(count))
        left = (c for c in chunks if not all(i in done for key in c for i in copies[key]))
        for outcomes in map_ahead(run, left, self.embedder.workers):
            yield from outcomes
