"""The one pipeline: `embed`, `adapt` and `score`, each pure and written for one episode.

    images ─ trunk ─┬─ branch ─ scores ─┐
                    └─ branch ─ scores ─┴─ head ─ logits

None of them has an argument for query labels.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sbmtl_jax.config import Count, spelt
from sbmtl_jax.data.augment import TEST_COPIES, Augmentation, augment
from sbmtl_jax.data.turns import turn
from sbmtl_jax.errors import InputError, check_choice
from sbmtl_jax.method.embeddings import with_frames, with_turned
from sbmtl_jax.method.parts import Branch, Encoder, Head, hide_absent_classes, keeps_images_apart
from sbmtl_jax.nets.precision import FULL, MIXED
from sbmtl_jax.types import (
    Answers,
    Embedding,
    Evidence,
    Normalization,
    Scores,
    State,
    Statistics,
    Support,
    Weights,
)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A model without its weights.

    Attributes:
        zoom: a frame is resized to `zoom × image_size` on both sides, and its centre is kept.
        statistics: whose statistics every batch normalisation uses.
    """

    branches: tuple[Branch, ...]
    head: Head
    image_size: int = 224
    zoom: float = 1.0
    statistics: Normalization = Normalization.STORED

    def __post_init__(self) -> None:
        check_choice("statistics", self.statistics, list(Normalization))
        object.__setattr__(self, "statistics", Normalization(self.statistics))

    @property
    def running_branches(self) -> tuple[Branch, ...]:
        return tuple(branch.under(self.statistics) for branch in self.branches)

    @property
    def reads_other_queries(self) -> bool:
        """Whether one query's answer may depend on another."""
        related = self.statistics.reads_queries or self.head.relates_queries
        return self.head.transductive and (related or not self._keeps_images_apart)

    @property
    def must_isolate_queries(self) -> bool:
        """Whether queries may not inform each other, and some part might let them."""
        return not self.head.transductive and not self._keeps_images_apart

    @property
    def _keeps_images_apart(self) -> bool:
        return keeps_images_apart(self.head) and all(map(keeps_images_apart, self.running_branches))

    @property
    def fine_tunes(self) -> bool:
        return any(branch.fine_tunes for branch in self.branches)

    def turns(self, support: int) -> tuple[int, ...]:
        """Those that any branch reads, of a support set of this size."""
        return tuple(sorted({k for branch in self.branches for k in branch.turns(support)}))

    def reads_frames(self, targets: np.ndarray | None = None) -> bool:
        return any(branch.reads_frames(targets) for branch in self.branches)

    @property
    def takes_any_ways(self) -> bool:
        """Whether no weight is tied to a number of classes, so that classes may be padded."""
        return not self.head.fixed_ways and not any(b.fixed_ways for b in self.branches)

    @property
    def takes_padding(self) -> bool:
        """Whether padded images change nothing. A trunk that measures would count them."""
        return self.statistics.has_fixed_trunks and all(b.takes_padding for b in self.branches)

    @property
    def encoders(self) -> tuple[Encoder, ...]:
        return tuple({e.name: e for branch in self.branches for e in branch.encoders}.values())

    @property
    def precision(self) -> str:
        return MIXED if any(e.precision == MIXED for e in self.encoders) else FULL

    @property
    def frame_size(self) -> int:
        return int(self.image_size * self.zoom)

    def check_episodes(self, ways: Count, grouping: str = "single") -> None:
        """Refuses episodes that a part cannot take."""
        if self.head.fixed_ways not in (None, ways):
            raise InputError(
                f"This model's GNN takes exactly {self.head.fixed_ways} classes, not "
                f"{spelt(ways)}; use a shipped model, or train one with --ways to match."
            )
        if grouping != "single" and not self.head.takes_groups:
            raise InputError(f"--grouping={grouping} applies only to the paper's GNN; drop it.")
        for encoder in self.encoders:
            if (encoder.image_size or self.image_size) < encoder.least_side:
                raise InputError(
                    f"{encoder.title} needs an --image_size of {encoder.least_side} or more."
                )


class Model(NamedTuple):
    """A pipeline with its weights.

    Attributes:
        training: how the weights were made; `grouping` is "by_label" if that read query labels.
    """

    pipeline: Pipeline
    weights: Weights
    training: dict

    @property
    def trained_on_label_groups(self) -> bool:
        return self.training.get("grouping") == "by_label"


def preprocess(encoder: Encoder, images: Array, size: int) -> Array:
    """Keeps the centre of images [N, F, F, 3], valued 0 to 255, and normalises it."""
    chex.assert_shape(images, (None, None, None, 3))
    margin = (images.shape[1] - size) // 2
    centre = images[:, margin : margin + size, margin : margin + size]
    if own := encoder.image_size:
        centre = jax.image.resize(centre, (images.shape[0], own, own, 3), "cubic")
    mean, deviation = 255 * np.array([encoder.pixel_mean, encoder.pixel_deviation], np.float32)
    return (centre - mean) / deviation


def run_encoder(
    encoder: Encoder, params: Any, statistics: Any | None, frames: Array, size: int
) -> tuple[dict, Any]:
    """Under given statistics, no image's output depends on another image."""
    images = preprocess(encoder, frames, size)
    images = images.astype(jnp.result_type(jnp.float32, *jax.tree.leaves(params)))
    if statistics is None or keeps_images_apart(encoder):
        return encoder.embed(params, statistics, images)
    return each_alone(lambda one: encoder.embed(params, statistics, one)[0], images), statistics


def each_alone(function: Callable, *batches: Any) -> Any:
    """Applies a function of whole batches to one row at a time."""

    def one(rows: tuple) -> Any:
        outputs = function(*jax.tree.map(lambda x: x[None], rows))
        return jax.tree.map(lambda x: x[0], outputs)

    count = jax.tree.leaves(batches)[0].shape[0]
    return lax.map(one, batches, batch_size=None if jax.export.is_symbolic_dim(count) else 16)


def stored_statistics(pipeline: Pipeline, weights: Weights) -> Statistics:
    return {e.name: weights["encoders"][e.name].get("statistics", {}) for e in pipeline.encoders}


def embed(
    pipeline: Pipeline, weights: Weights, frames: Array, statistics: Statistics | None
) -> tuple[Embedding, Statistics]:
    """Runs every trunk on frames [N, F, F, 3], under `statistics` or, given None, their own."""
    embedding, used = {}, {}
    for encoder in pipeline.encoders:
        params = weights["encoders"][encoder.name]["params"]
        embedding[encoder.name], used[encoder.name] = run_encoder(
            encoder,
            lax.stop_gradient(params) if encoder.frozen else params,
            None if statistics is None else statistics[encoder.name],
            frames,
            pipeline.image_size,
        )
    chex.assert_tree_shape_prefix(embedding, frames.shape[:1])
    return with_frames(embedding, frames) if pipeline.reads_frames() else embedding, used


def embed_episode(
    pipeline: Pipeline, weights: Weights, support: Array, queries: Array
) -> tuple[Embedding, Embedding, Statistics]:
    """Embeds both sets as `pipeline.statistics` says. Also returns the support set's statistics."""
    if pipeline.statistics.adapts_to_queries:
        both, statistics = embed(pipeline, weights, jnp.concatenate([support, queries]), None)
        first = jax.tree.map(lambda x: x[: len(support)], both)
        return first, jax.tree.map(lambda x: x[len(support) :], both), statistics
    stored = stored_statistics(pipeline, weights) if pipeline.statistics.has_fixed_trunks else None
    first, statistics = embed(pipeline, weights, support, stored)
    if turns := pipeline.turns(len(support)):
        copies = jnp.stack([turn(support, k) for k in turns])
        turned = lax.map(lambda frames: embed(pipeline, weights, frames, statistics)[0], copies)
        first = with_turned(first, jax.tree.map(lambda x: x.swapaxes(0, 1), turned))
    for_queries = None if pipeline.statistics.reads_queries else statistics
    return first, embed(pipeline, weights, queries, for_queries)[0], statistics


def embed_augmented(
    pipeline: Pipeline,
    augmentation: Augmentation,
    weights: Weights,
    frames: Array,
    statistics: Statistics,
    key: Array,
) -> Embedding:
    """Embeds 17 augmented copies of the support set, one at a time, for branches that use them."""
    users = tuple(branch for branch in pipeline.branches if branch.augmented_output)
    pipeline = dataclasses.replace(pipeline, branches=users)
    wanted = {(e.name, branch.augmented_output) for branch in users for e in branch.encoders}

    def one_copy(key: Array) -> Embedding:
        copy = augment(augmentation, frames, pipeline.image_size, key)
        embedding, _ = embed(pipeline, weights, copy, statistics)
        return {
            name: {kind: x for kind, x in outputs.items() if (name, kind) in wanted}
            for name, outputs in embedding.items()
        }

    copies = lax.map(one_copy, jax.random.split(key, TEST_COPIES))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), copies)


def adapt(pipeline: Pipeline, weights: Weights, support: Support, key: Array) -> State:
    """Fits every branch to the support set."""
    chex.assert_rank(support.targets, 2)
    chex.assert_tree_shape_prefix(support.embedding, support.targets.shape[:1])
    states = {}
    # Every branch gets the same key, so that it adapts alike with or without the others.
    for branch in pipeline.running_branches:
        states[branch.name] = branch.adapt(weights, support, key)
        support = support._replace(advice=branch.advice(states[branch.name]) or support.advice)
    return State(states, support.targets)


def with_weights(pipeline: Pipeline, weights: Weights, state: State) -> State:
    """The state as `score_branches` reads it. It is for use, and too large to store."""
    ready = {b.name: b.with_weights(state.branches[b.name], weights) for b in pipeline.branches}
    return state._replace(branches=ready)


def score_branches(
    pipeline: Pipeline, state: State, queries: Embedding, query_mask: Array
) -> dict[str, Scores]:
    """The first half of `score`. What it returns can be stored, and given to many heads."""
    chex.assert_tree_shape_prefix(queries, query_mask.shape)
    scores = {
        branch.name: found
        for branch in pipeline.running_branches
        if (found := branch.score(state.branches[branch.name], queries, query_mask)) is not None
    }
    for found in scores.values():
        chex.assert_shape(found.support, (len(state.targets), None))
        chex.assert_shape(found.queries, (*query_mask.shape, found.support.shape[1]))
    return scores


def decide(head: Head, params: dict, evidence: Evidence) -> Array:
    """The second half of `score`."""
    logits = head.apply({"params": params}, evidence)
    chex.assert_shape(logits, (*evidence.query_mask.shape, evidence.targets.shape[1]))
    return hide_absent_classes(jnp.asarray(logits), evidence.targets)


def score(
    pipeline: Pipeline,
    weights: Weights,
    state: State,
    queries: Embedding,
    query_mask: Array | None = None,
    groups: Array | None = None,
) -> Array:
    """Returns the queries' logits, [Q, W]. `query_mask` [Q] is false for padding."""
    if query_mask is None:
        query_mask = jnp.ones(jax.tree.leaves(queries)[0].shape[0], bool)
    state = with_weights(pipeline, weights, state)

    def together(queries: Embedding, query_mask: Array) -> Array:
        scores = score_branches(pipeline, state, queries, query_mask)
        evidence = Evidence(scores, state.targets, query_mask, groups)
        return decide(pipeline.head, weights.get("head", {}), evidence)

    if pipeline.must_isolate_queries:
        return each_alone(together, queries, jnp.ones_like(query_mask))
    return together(queries, query_mask)


def classify(
    pipeline: Pipeline,
    weights: Weights,
    state: State,
    frames: Array | None,
    query_mask: Array | None = None,
    embedding: Embedding | None = None,
) -> Answers:
    """From frames [Q, F, F, 3] to probabilities. A cached `embedding` may stand in for them."""
    if frames is not None:
        embedding, _ = embed(pipeline, weights, frames, stored_statistics(pipeline, weights))
    assert embedding is not None
    probabilities = jax.nn.softmax(score(pipeline, weights, state, embedding, query_mask))
    opinions = [
        branch.unfamiliarity(state.branches[branch.name], embedding, state.targets)
        for branch in pipeline.running_branches
    ]
    given = [x for x in opinions if x is not None] or [1 - probabilities.max(axis=1)]
    unfamiliarity, present = jnp.stack(given).mean(axis=0), state.targets.any(axis=0)
    if state.doubt is not None:
        strange = jax.nn.sigmoid(state.doubt[0] * unfamiliarity + state.doubt[1])
        probabilities += strange[:, None] * (present / present.sum() - probabilities)
    return Answers(probabilities, unfamiliarity)


def init_weights(pipeline: Pipeline, ways: int, key: Array, given: dict | None = None) -> Weights:
    """Returns fresh weights, but for the encoders in `given`."""
    encoder_key, branch_key, head_key = jax.random.split(key, 3)
    given = given or {}
    weights: Weights = {
        "encoders": {
            e.name: given.get(e.name) or e.init(jax.random.fold_in(encoder_key, i))
            for i, e in enumerate(pipeline.encoders)
        },
        "branches": {
            branch.name: branch.init(jax.random.fold_in(branch_key, i))
            for i, branch in enumerate(pipeline.branches)
        },
    }

    def evidence(weights: Weights) -> Evidence:
        frames = jnp.zeros((ways, pipeline.frame_size, pipeline.frame_size, 3))
        embedding, _ = embed(pipeline, weights, frames, stored_statistics(pipeline, weights))
        targets, mask = jnp.eye(ways), jnp.ones(ways, bool)
        state = adapt(pipeline, weights, Support(embedding, targets), key)
        state = with_weights(pipeline, weights, state)
        return Evidence(score_branches(pipeline, state, embedding, mask), targets, mask)

    example = jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), jax.eval_shape(evidence, weights))
    return {**weights, "head": pipeline.head.init(head_key, example).get("params", {})}
