"""A model adapted to a support set, through which queries stream."""

import collections
import dataclasses
import functools
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sbmtl_jax.data.frames import DECODERS, chunked, digest, map_ahead
from sbmtl_jax.data.images import ImageSource, UnreadableImage, load_image
from sbmtl_jax.errors import Diverged
from sbmtl_jax.method import pipeline as steps
from sbmtl_jax.method.heads import ScoreGNN
from sbmtl_jax.method.parts import hide_absent_classes
from sbmtl_jax.method.pipeline import Model, Pipeline
from sbmtl_jax.method.probe import Probe
from sbmtl_jax.runtime import devices
from sbmtl_jax.runtime.cache import Embedder
from sbmtl_jax.types import Embedding, Evidence, State

# The most queries that inform each other: as many as the shipped GNNs were trained on.
TRANSDUCTIVE_CHUNK = 80


class Answer(NamedTuple):
    """What is said of one image.

    Attributes:
        probabilities: [classes].
        unfamiliarity: higher is less like anything labelled.
    """

    probabilities: np.ndarray
    unfamiliarity: float


Outcome = tuple[int, Answer | UnreadableImage]


def _answer(
    pipeline: Pipeline, head: dict, state: State, queries: Embedding, mask: Array
) -> tuple[Array, Array]:
    scores, targets = steps.score_branches(pipeline, state, queries, mask), state["targets"]
    logits = steps.decide(pipeline.head, head, Evidence(scores, targets, mask))
    probabilities = jax.nn.softmax(logits)
    # The cosine to the nearest class's mean or, in a model with no probe, the confidence.
    likeness = next((s.graph.to_classes for s in scores.values() if s.graph), probabilities)
    unfamiliarity = 1 - jnp.max(hide_absent_classes(likeness, targets), axis=1)
    for branch in pipeline.branches:
        # A classifier of format 1 has no radii, and its threshold was set without them.
        if isinstance(branch, Probe) and "radii" in (own := state["branches"][branch.name]):
            unfamiliarity += branch.remoteness(own, queries)
    return probabilities, unfamiliarity


class Labeller:
    """`columns[c]` is the column of the state's targets that holds class c."""

    def __init__(self, model: Model, embedder: Embedder, state: State, columns: np.ndarray) -> None:
        self.model, self.embedder, self.columns = model, embedder, columns
        self.state = jax.device_put(state)
        self._head = jax.device_put(model.weights.get("head", {}))
        self._chunk = max(16, embedder.chunk)

    def label(
        self, images: Sequence[ImageSource], transductive: bool, done: Container[int] = ()
    ) -> Iterator[Outcome]:
        """Yields each position in `images` with its answer, but may pass over those `done`."""
        # The paper's GNN would take its statistics from the queries, whose mix is unknown.
        if transductive and not isinstance(self.model.pipeline.head, ScoreGNN):
            return self._together(images, done)
        chunks = chunked((i for i in range(len(images)) if i not in done), self._chunk)
        results = map_ahead(functools.partial(self._alone, images), chunks, self._workers)
        return (outcome for chunk in results for outcome in chunk)

    def answer(self, embedding: Embedding, transductive: bool = False) -> list[Answer]:
        """Answers embedded images, in chunks of one size, so that one program serves any count."""
        pipeline, size = self.model.pipeline, TRANSDUCTIVE_CHUNK if transductive else self._chunk
        pipeline = dataclasses.replace(
            pipeline, head=pipeline.head.clone(transductive=transductive)
        )
        function = devices.compiled(_answer, (pipeline,), self.embedder.precision)
        answers: list[Answer] = []
        for rows in chunked(range(len(jax.tree.leaves(embedding)[0])), size):
            padded = jax.tree.map(lambda x, rows=rows: x[np.resize(rows, size)], embedding)
            outputs = function(self._head, self.state, padded, np.arange(size) < len(rows))
            probabilities, unfamiliarity = (np.asarray(x)[: len(rows)] for x in outputs)
            if not np.isfinite(probabilities).all():
                raise Diverged("The model's scores are NaN; check the model file.")
            answers += map(Answer, probabilities[:, self.columns], unfamiliarity.tolist())
        return answers

    @property
    def _workers(self) -> int:
        return devices.streams(2**27) if devices.on_cpu() else DECODERS

    def _read(self, image: ImageSource) -> np.ndarray | UnreadableImage:
        try:
            return load_image(image, self.model.pipeline.frame_size)
        except UnreadableImage as error:
            return UnreadableImage(error.name, error.reason)  # Without the frames of its traceback.

    def _alone(self, images: Sequence[ImageSource], positions: list[int]) -> list[Outcome]:
        read = {i: self._read(images[i]) for i in positions}
        frames = [frame for frame in read.values() if isinstance(frame, np.ndarray)]
        embedding = frames and self.embedder(
            [digest(frame) for frame in frames], lambda at: np.stack([frames[i] for i in at])
        )
        answers = iter(self.answer(embedding) if isinstance(embedding, dict) else ())
        return [(i, next(answers) if isinstance(x, np.ndarray) else x) for i, x in read.items()]

    def _together(self, images: Sequence[ImageSource], done: Container[int]) -> Iterator[Outcome]:
        """Chunks the distinct images by their digests, which neither names nor order can change."""

        def identify(image: ImageSource) -> bytes | UnreadableImage:
            frame = self._read(image)
            return digest(frame) if isinstance(frame, np.ndarray) else frame

        copies = collections.defaultdict(list)
        for position, found in enumerate(map_ahead(identify, images, DECODERS)):
            if isinstance(found, bytes):
                copies[found].append(position)
            else:
                yield position, found

        def run(digests: list[bytes]) -> list[Outcome]:
            def load(at: list[int]) -> np.ndarray:
                size = self.model.pipeline.frame_size
                return np.stack([load_image(images[copies[digests[i]][0]], size) for i in at])

            answers = self.answer(self.embedder(digests, load), transductive=True)
            return [(i, a) for key, a in zip(digests, answers, strict=True) for i in copies[key]]

        ordered, count = sorted(copies), -(-len(copies) // TRANSDUCTIVE_CHUNK)
        chunks = (ordered[start::count] for start in range(count))
        left = (c for c in chunks if not all(i in done for key in c for i in copies[key]))
        for outcomes in map_ahead(run, left, self._workers):
            yield from outcomes
