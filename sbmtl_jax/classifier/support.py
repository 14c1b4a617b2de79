"""A user's labelled images: checked, put in an order that their pixels fix, and adapted to."""

import collections
import dataclasses
import logging
import math
from typing import Any

import jax
import numpy as np

from sbmtl_jax.classifier.examples import Examples, keys
from sbmtl_jax.classifier.labeller import Labeller
from sbmtl_jax.config import MOST_CLASSES, MOST_SUPPORT_IMAGES
from sbmtl_jax.data.near_copies import Likeness, features_of, linked
from sbmtl_jax.errors import InputError
from sbmtl_jax.method import edits
from sbmtl_jax.method import pipeline as steps
from sbmtl_jax.method.embeddings import with_frames, without
from sbmtl_jax.method.pipeline import Model, Pipeline
from sbmtl_jax.progress import progress
from sbmtl_jax.runtime import devices
from sbmtl_jax.runtime.cache import Embedder
from sbmtl_jax.types import FRAMES, Embedding, Normalization, State, Support, Weights

# Past this, a fit costs more than compiling it, and its cost grows faster than the images.
MANY_IMAGES = 3000


def check_size(model: Model | None, classes: tuple[str, ...], images: int) -> None:
    """Refuses what no model can take or, if one is given, what that one cannot."""
    if len(classes) < 2:
        raise InputError(f"There is only one class, {classes[0]!r}; label images of another.")
    for count, most, what in (
        (len(classes), MOST_CLASSES, "classes"),
        (images, MOST_SUPPORT_IMAGES, "labelled images"),
    ):
        if count > most:
            raise InputError(f"There are {count:,} {what} and the limit is {most:,}; use fewer.")
    if model:
        model.pipeline.check_episodes(len(classes))
        if (most := model.pipeline.head.most_support or images) < images:
            raise InputError(
                f"This model's GNN takes at most {most} labelled images, not {images}; use "
                "--model=base."
            )


def for_folders(model: Model) -> Model:
    """The model with stored statistics, since a folder's mix of classes is unknown."""
    if model.trained_on_label_groups:
        raise InputError(
            "This model was trained with --grouping=by_label and needs the queries' labels; "
            "use another --model."
        )
    pipeline = edits.each_branch(model.pipeline, lambda branch: branch.for_folders())
    return model._replace(pipeline=dataclasses.replace(pipeline, statistics=Normalization.STORED))


def padded_size(count: int, least: int) -> int:
    """Rounds up by at most a quarter, so that most folders share a compiled program."""
    step = max(least, 2 ** (count.bit_length() - 3))
    return math.ceil(count / step) * step


def _adapt(pipeline: Pipeline, weights: Weights, support: Support, seed: jax.Array) -> State:
    return steps.adapt(pipeline, weights, support, jax.random.key(seed))


def _start(branch: Any, weights: Weights, support: Support, seed: jax.Array) -> Any:
    return branch.start(weights, support, jax.random.key(seed))


def _one_round(branch: Any, weights: Weights, support: Support, seed: jax.Array, *rest: Any) -> Any:
    return branch.one_round(weights, support, jax.random.key(seed), *rest)


class SupportSet:
    """The distinct (image, class) pairs of `examples`, with rows and columns in order of content.

    Attributes:
        rows: each pair's index in `examples`.
        labels: each pair's column.
        columns: each class's column.
        conflicts: the indices of images that are alike and differ in class.
        copies: for each pair, a number that it shares with its near copies.
        groups: the same, for all that must stay in one fold with it.
    """

    def __init__(
        self,
        model: Model,
        embedder: Embedder,
        examples: Examples,
        classes: tuple[str, ...],
        seed: int,
    ) -> None:
        self.model, self.embedder, self.seed = model, embedder, seed
        self.examples, self.classes = examples, classes
        pairs: dict[tuple[bytes, int], int] = {}
        for index, pair in enumerate(zip(keys(examples.digests), examples.labels, strict=True)):
            pairs.setdefault(pair, index)
        members: list[list[bytes]] = [[] for _ in classes]
        sharing = collections.defaultdict(list)
        for (key, label), index in sorted(pairs.items()):
            members[label].append(key)
            sharing[key].append(index)
        self.conflicts = [indices for indices in sharing.values() if len(indices) > 1]
        self.columns = np.argsort(sorted(range(len(members)), key=members.__getitem__))
        order = sorted(pairs, key=lambda pair: (pair[0], self.columns[pair[1]]))
        self.rows = np.array([pairs[pair] for pair in order])
        self.labels = self.columns[examples.labels[self.rows]]

        features = features_of([examples.embedding], examples.thumbnails)[self.rows]
        likeness = Likeness(features, examples.thumbnails[self.rows], self.labels)
        self.copies = linked([key for key, _ in order], likeness.sets())
        self.groups = linked(self.copies, keys(examples.groups[self.rows]))

        padded = np.resize(np.arange(len(self.rows)), padded_size(len(self.rows), 32))
        self._embedding = jax.device_put(self.embedding(padded))
        self._weights = jax.device_put(model.weights)

    def adapt(self, kept: np.ndarray | None = None) -> Labeller:
        """Adapts to all rows, or to those `kept`. Only the first is worth tuning adapters for."""
        pipeline, classes = self.model.pipeline, len(self.columns)
        ways = padded_size(classes, 8) if pipeline.takes_any_ways else classes
        embedding, size = self._embedding, padded_size(len(self.rows), 32)
        rows = np.arange(len(self.rows)) if kept is None else kept

        def one_hot(rows: np.ndarray) -> np.ndarray:
            targets = np.zeros((size, ways), np.float32)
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
        state = function(self._weights, support, np.uint32(self.seed))._replace(targets=evidence)
        for branch in pipeline.running_branches if kept is None else ():
            if branch.rounds and support.advice:
                state.branches[branch.name] = self._tune(branch, support)
            support = support._replace(advice=branch.advice(state.branches[branch.name]))
        known = (self.examples.digests[self.rows], self.examples.labels[self.rows])
        return Labeller(self.model, self.embedder, state, self.columns, *known)

    def _tune(self, branch: Any, support: Support) -> dict:
        """Its `adapt`, a round at a time, so that it can show progress and be stopped."""
        if not branch.pays(support):
            return {}
        if FRAMES not in self.examples.embedding:
            logging.getLogger(__name__).warning(
                "A saved classifier holds no images, so this one is not fine-tuned; for the best "
                "accuracy, fit again on all the images."
            )
            return {}
        frames = self.examples.embedding[FRAMES]["pixels"][
            np.resize(self.rows, len(support.targets))
        ]
        support = support._replace(embedding=with_frames({}, jax.device_put(frames)))
        inputs, how = (self._weights, support, np.uint32(self.seed)), self.embedder.precision
        with progress("fine-tuning", branch.rounds) as advance:
            carry = devices.compiled(_start, (branch,), how)(*inputs)
            for index in range(branch.rounds):
                carry = devices.compiled(_one_round, (branch,), how)(
                    *inputs, carry, np.int32(index)
                )
                jax.block_until_ready(carry)
                advance(1)
        return devices.compiled(type(branch).finish, (branch,), how)(self._weights, carry)

    def _independent(self, rows: np.ndarray) -> np.ndarray:
        """The rows from which a head may learn how sure to be.

        Near copies count once. A class of one group has no honest score, like a class of one image.
        """
        labels = self.labels[rows]
        groups_of_class = np.bincount(np.unique([labels, self.groups[rows]], axis=1)[0])
        sets = np.where(groups_of_class[labels] > 1, self.copies[rows], -1)
        return rows[np.unique([labels, sets], axis=1, return_index=True)[1]]

    def embedding(self, rows: np.ndarray) -> Embedding:
        return jax.tree.map(lambda x: x[self.rows[rows]], without(self.examples.embedding, FRAMES))
