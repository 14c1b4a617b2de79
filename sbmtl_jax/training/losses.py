"""The losses of the stages, each for one episode or one batch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from sbmtl_jax.data.augment import TRAINING, augment
from sbmtl_jax.method import pipeline as steps
from sbmtl_jax.method.embeddings import with_frames, with_turned
from sbmtl_jax.method.parts import Encoder, Head
from sbmtl_jax.method.pipeline import Pipeline
from sbmtl_jax.nets.layers import masked_mean
from sbmtl_jax.types import Embedding, Evidence, Support, Weights

_REGRET_WEIGHT, _SHARPNESS = 14, 4
# The loss, the accuracy, and the statistics that each encoder measured.
Outcome = tuple[Array, Array, dict]


class TrainingEpisode(NamedTuple):
    """All but the frames. The query labels reach the loss and nothing before it."""

    targets: Array
    query_labels: Array
    groups: Array | None
    key: Array
    query_mask: Array | None = None


def cross_entropy(logits: Array, labels: Array, mask: Array | None = None) -> tuple[Array, Array]:
    """Returns the mean loss and the accuracy."""
    # By one-hot labels, whose gradient needs no scatter.
    losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[1]))
    loss, accuracy = masked_mean(jnp.stack([losses, logits.argmax(axis=1) == labels], axis=1), mask)
    return loss, accuracy


def supervised_loss(
    encoder: Encoder, size: int, weights: Weights, frames: Array, batch: tuple
) -> Outcome:
    """Of a linear classifier over all training classes, whose weights are under "head"."""
    labels, key = batch
    frames = augment(TRAINING, frames, size, jax.random.wrap_key_data(key))
    params = weights["encoders"][encoder.name]["params"]
    outputs, statistics = steps.run_encoder(encoder, params, None, frames, size)
    logits = outputs["views"] @ weights["head"]["kernel"] + weights["head"]["bias"]
    return *cross_entropy(logits, labels), {encoder.name: statistics}


def query_loss(
    pipeline: Pipeline,
    weights: Weights,
    support: Embedding,
    queries: Embedding,
    episode: TrainingEpisode,
    key: Array,
) -> tuple[Array, Array]:
    """Algorithm 1's outer loss: adapt to the support set, then classify the queries."""
    state = steps.adapt(pipeline, weights, Support(support, episode.targets), key)
    logits = steps.score(pipeline, weights, state, queries, episode.query_mask, episode.groups)
    return cross_entropy(logits, episode.query_labels, episode.query_mask)


def episode_loss(
    pipeline: Pipeline, weights: Weights, frames: Array, episode: TrainingEpisode
) -> Outcome:
    """`query_loss` under the training augmentation. The support set's frames come first."""
    support_key, query_key, key = jax.random.split(jax.random.wrap_key_data(episode.key), 3)
    count, size = len(episode.targets), pipeline.image_size
    support = augment(TRAINING, frames[:count], size, support_key)
    queries = augment(TRAINING, frames[count:], size, query_key)
    encoders = dict(weights["encoders"])
    for i, encoder in enumerate(pipeline.encoders):
        own = encoders[encoder.name]
        params = encoder.for_training(own["params"], jax.random.fold_in(support_key, i))
        encoders[encoder.name] = own | {"params": params}
    weights = weights | {"encoders": encoders}
    labelled, asked, statistics = steps.embed_episode(pipeline, weights, support, queries)
    return *query_loss(pipeline, weights, labelled, asked, episode, key), statistics


def embedded_loss(
    pipeline: Pipeline, weights: Weights, inputs: Embedding | tuple, episode: TrainingEpisode
) -> Outcome:
    """`query_loss` on the cached outputs of frozen trunks.

    The rows are the support set's, the queries', and then each support image's turned copies.
    They may come paired with the frames of the first two.
    """
    embedding, frames = inputs if isinstance(inputs, tuple) else (inputs, None)
    count, key = len(episode.targets), jax.random.wrap_key_data(episode.key)
    end = count + len(episode.query_labels)
    support = jax.tree.map(lambda x: x[:count], embedding)
    queries = jax.tree.map(lambda x: x[count:end], embedding)
    if len(jax.tree.leaves(embedding)[0]) > end:
        turned = jax.tree.map(lambda x: x[end:].reshape(count, -1, *x.shape[1:]), embedding)
        support = with_turned(support, turned)
    if frames is not None:
        support = with_frames(support, frames[:count])
        queries = with_frames(queries, frames[count:])
    return *query_loss(pipeline, weights, support, queries, episode, key), {}


def head_loss(head: Head, weights: Weights, _: None, example: tuple[Evidence, Array]) -> Outcome:
    """Of a head on stored branch scores."""
    evidence, labels = example
    logits = steps.decide(head, weights["head"], evidence)
    loss, accuracy = cross_entropy(logits, labels, evidence.query_mask)
    if head.fixed_ways is None:  # It will also be asked about queries one at a time.
        alone = steps.decide(head.clone(transductive=False), weights["head"], evidence)
        loss += cross_entropy(alone, labels, evidence.query_mask)[0]
        loss += _REGRET_WEIGHT * _regret(logits, lax.stop_gradient(alone), evidence, labels)
    return loss, accuracy, {}


def _regret(together: Array, alone: Array, evidence: Evidence, labels: Array) -> Array:
    """The accuracy, smoothed, that an episode lost by letting its queries inform each other.

    Cross-entropy hardly notices such a loss in an episode that is close to chance, so it counts
    for more the harder the episode is.
    """
    spread = jnp.std(alone, axis=1, where=evidence.targets.any(axis=0)).mean() + 1e-6

    def accuracy(logits: Array) -> Array:
        own = jnp.take_along_axis(jax.nn.softmax(_SHARPNESS * logits / spread), labels[:, None], 1)
        return masked_mean(own, evidence.query_mask)[0]

    before = accuracy(alone)
    return (1 - before) * jax.nn.relu(before - accuracy(together))
