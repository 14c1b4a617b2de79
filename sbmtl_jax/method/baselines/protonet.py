"""ProtoNet (Snell et al. 2017): minus the squared distance to each class's mean."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from sbmtl_jax.errors import InputError
from sbmtl_jax.method.edits import on_final_features, trainable
from sbmtl_jax.method.paper.recipes import on_the_benchmark
from sbmtl_jax.method.parts import Branch, Encoder, class_means
from sbmtl_jax.method.pipeline import Pipeline
from sbmtl_jax.method.softmax_sum import SoftmaxSum
from sbmtl_jax.types import Embedding, Scores, Support, Weights

# Of ProtoNet+FWT, as the benchmark runs it.
FEATURE_NOISE = (0.3, 0.5)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prototypes(Branch):
    augmented_output = "views"
    independent = True

    def adapt(self, weights: Weights, support: Support, key: Array) -> dict:
        features = self.finals(support.embedding)
        copies = [self.finals(x) for x in (support.embedding, support.augmented) if x is not None]
        mean_copy = jnp.concatenate(copies).reshape(-1, *features.shape).mean(axis=0)
        prototypes = class_means(support.targets, mean_copy)
        return {"prototypes": prototypes, "scores": _closeness(features, prototypes)}

    def score(self, state: dict, queries: Embedding, query_mask: Array) -> Scores:
        return Scores(state["scores"], _closeness(self.finals(queries), state["prototypes"]))


def _closeness(features: Array, prototypes: Array) -> Array:
    return -jnp.square(features[:, None] - prototypes).sum(axis=-1)


def protonet(encoders: tuple[Encoder, ...], image_size: int = 224) -> Pipeline:
    branch = Prototypes(name="prototypes", encoders=tuple(map(trainable, encoders)))
    return on_the_benchmark((branch,), SoftmaxSum(), image_size)


def arrange(pipeline: Pipeline) -> Pipeline:
    """A model that was trained as ProtoNet runs as it was trained."""
    if _is_protonet(pipeline):
        return pipeline
    return on_final_features(pipeline, Prototypes, "prototypes")


def with_noise(pipeline: Pipeline) -> Pipeline:
    noisy = all(getattr(encoder, "feature_noise", None) for encoder in pipeline.encoders)
    if not (noisy and _is_protonet(pipeline)):
        raise InputError(
            "--method=protonet_fwt needs a model from sbmtl train --method=protonet_fwt."
        )
    return pipeline


def _is_protonet(pipeline: Pipeline) -> bool:
    return pipeline == protonet(pipeline.encoders, pipeline.image_size)
