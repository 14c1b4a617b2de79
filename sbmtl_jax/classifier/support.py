"""A user's labelled images: checked, put in an order that their pixels fix, and embedded."""

import collections

import jax
import numpy as np

from sbmtl_jax.classifier.labeller import Labeller
from sbmtl_jax.config import MOST_CLASSES, MOST_SUPPORT_IMAGES
from sbmtl_jax.data.frames import Frames
from sbmtl_jax.data.near_copies import Likeness, linked
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.errors import InputError
from sbmtl_jax.method import pipeline as steps
from sbmtl_jax.method import recipes
from sbmtl_jax.method.paper.fine_tune import FineTune
from sbmtl_jax.method.paper.score_gnn import ScoreGNN
from sbmtl_jax.method.pipeline import Model, Pipeline
from sbmtl_jax.runtime import devices
from sbmtl_jax.runtime.cache import Embedder
from sbmtl_jax.types import Embedding, State, Support, Weights

# Past this, a fit costs more than compiling it, and its cost grows faster than the images.
MANY_IMAGES = 3000
_MOST_INNER_STEPS = 300
# The paper's GNN scores every pair of support images again for each query.
_MOST_FOR_THE_PAPERS_GNN = 250


def check_size(data: ImageSet) -> None:
    if len(data.classes) < 2:
        raise InputError(f"There is only one class, {data.classes[0]!r}; label images of another.")
    for count, most, what in (
        (len(data.classes), MOST_CLASSES, "classes"),
        (len(data), MOST_SUPPORT_IMAGES, "labelled images"),
    ):
        if count > most:
            raise InputError(f"There are {count:,} {what} and the limit is {most:,}; use fewer.")


def for_users(model: Model, data: ImageSet) -> Model:
    """The model with stored statistics and a bounded inner loop, if it may label these images."""
    if model.trained_on_label_groups:
        raise InputError(
            "This model was trained with --grouping=by_label and needs the queries' labels; "
            "use another --model."
        )
    recipes.check_head(model.pipeline, len(data.classes), "single")
    if isinstance(model.pipeline.head, ScoreGNN) and len(data) > _MOST_FOR_THE_PAPERS_GNN:
        raise InputError(
            f"The paper's GNN takes at most {_MOST_FOR_THE_PAPERS_GNN} labelled images, not "
            f"{len(data)}; use --model=base."
        )
    pipeline = recipes.with_statistics(model.pipeline, "stored")
    if any(isinstance(b, FineTune) and b.loop.max_steps is None for b in pipeline.branches):
        pipeline = recipes.with_fine_tuning(pipeline, max_steps=_MOST_INNER_STEPS)
    return model._replace(pipeline=pipeline)


def padded_size(count: int, least: int) -> int:
    """Rounds up by at most a quarter, so that most folders share a compiled program."""
    step = max(least, 2 ** (count.bit_length() - 3))
    return int(-(-count // step) * step)


def _adapt(pipeline: Pipeline, weights: Weights, support: Support, seed: jax.Array) -> State:
    return steps.adapt(pipeline, weights, support, jax.random.key(seed))


class SupportSet:
    """The distinct (image, class) pairs of `data`, with rows and columns in order of content.

    Attributes:
        rows: each pair's index in `data`.
        labels: each pair's column.
        columns: each class's column.
        conflicts: the indices of images that are alike and differ in class.
        copies: for each pair, a number that it shares with its near copies.
        groups: the same, for all that must stay in one fold with it.
    """

    def __init__(self, model: Model, data: ImageSet, precision: str, seed: int) -> None:
        self.model, self.seed = model, seed
        frames = Frames(data, model.pipeline.frame_size)
        self.data, digests = frames.data, frames.digests
        pairs = {(digests[i], int(data.labels[i])): i for i in reversed(range(len(data)))}
        members: list[list[bytes]] = [[] for _ in data.classes]
        sharing = collections.defaultdict(list)
        for (key, label), index in sorted(pairs.items()):
            members[label].append(key)
            sharing[key].append(index)
        self.conflicts = [indices for indices in sharing.values() if len(indices) > 1]
        self.columns = np.argsort(sorted(range(len(members)), key=members.__getitem__))
        order = sorted(pairs, key=lambda pair: (pair[0], self.columns[pair[1]]))
        self.rows = np.array([pairs[pair] for pair in order])
        self.labels = self.columns[data.labels[self.rows]]
        keys = [key for key, _ in order]
        self._digests = np.frombuffer(b"".join(keys), np.uint8).reshape(len(keys), -1)

        self.embedder = Embedder(model, precision)
        chunks = list(self.embedder.embed_many(frames, self.rows.tolist()))
        likeness = Likeness.of(frames, self.rows.tolist(), chunks)
        self.copies = linked(keys, likeness.sets())
        given = self.copies if data.groups is None else data.groups[self.rows]
        self.groups = linked(self.copies, given)

        spare = padded_size(len(self.rows), 32) - len(self.rows)
        padding = jax.tree.map(lambda x: x[:1].repeat(spare, axis=0), chunks[0])
        self._embedding = jax.tree.map(
            lambda *x: jax.device_put(np.concatenate(x)), *chunks, padding
        )
        self._weights = jax.device_put(model.weights)

    def adapt(self, kept: np.ndarray | None = None) -> Labeller:
        """Adapts to all rows, or to those `kept`."""
        pipeline, classes = self.model.pipeline, len(self.columns)
        exact = pipeline.head.fixed_ways or any(
            getattr(b, "learned_ways", 0) for b in pipeline.branches
        )
        embedding, size = self._embedding, padded_size(len(self.rows), 32)
        rows = np.arange(len(self.rows)) if kept is None else kept

        def one_hot(rows: np.ndarray) -> np.ndarray:
            targets = np.zeros((size, classes if exact else padded_size(classes, 8)), np.float32)
            targets[rows, self.labels[rows]] = 1
            return targets

        targets = one_hot(rows)
        evidence = one_hot(self._independent(rows)) if pipeline.head.calibrated else targets
        groups = np.arange(size, 2 * size, dtype=np.int32)
        groups[rows] = self.groups[rows]
        # The other rows become padding. Of many images, only enough are left to fill the shape.
        if kept is not None and len(self.rows) > MANY_IMAGES:
            rows = np.argsort(~targets.any(axis=1), kind="stable")[: padded_size(len(kept), 32)]
            embedding = self.embedding(rows)
            targets, evidence, groups = targets[rows], evidence[rows], groups[rows]
        grouped = len(set(self.groups)) < len(self.groups)
        support = Support(*jax.device_put((embedding, targets, None, groups if grouped else None)))
        function = devices.compiled(_adapt, (pipeline,), self.embedder.precision)
        state = {**function(self._weights, support, np.uint32(self.seed)), "targets": evidence}
        return Labeller(self.model, self.embedder, state, self.columns, self._digests)

    def _independent(self, rows: np.ndarray) -> np.ndarray:
        """The rows from which a head may learn how sure to be.

        Near copies count once. A class of one group has no honest score, like a class of one image.
        """
        labels = self.labels[rows]
        groups_of_class = np.bincount(np.unique([labels, self.groups[rows]], axis=1)[0])
        sets = np.where(groups_of_class[labels] > 1, self.copies[rows], -1)
        return rows[np.unique([labels, sets], axis=1, return_index=True)[1]]

    def embedding(self, rows: np.ndarray) -> Embedding:
        return jax.tree.map(lambda x: np.asarray(x)[rows], self._embedding)
