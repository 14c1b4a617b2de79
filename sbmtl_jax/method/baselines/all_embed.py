"""All Embed (Guo et al. 2020): a linear classifier on several encoders' features, side by side."""

import dataclasses
from typing import Any

from jax import Array

from sbmtl_jax.method.edits import on_final_features
from sbmtl_jax.method.paper.inner_loop import (
    BENCHMARK_LOOP,
    InnerLoop,
    batch_loss,
    fine_tune,
    linear,
    zero_classifier,
)
from sbmtl_jax.method.parts import Branch
from sbmtl_jax.method.pipeline import Pipeline
from sbmtl_jax.types import Embedding, Scores, Support, Weights


def fit_linear(loop: InnerLoop, features: Array, targets: Array, key: Array) -> dict:
    def loss(params: dict, batch: Array) -> Array:
        return batch_loss(linear(params["classifier"], features[batch]), targets, batch)

    start = {"blocks": {}, "classifier": zero_classifier(features.shape[1], targets)}
    return fine_tune(loop, loss, start, targets, key)["classifier"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class AllEmbed(Branch):
    loop: InnerLoop = BENCHMARK_LOOP

    independent = True
    fine_tunes = True

    def with_loop(self, **changes: Any) -> "AllEmbed":
        return dataclasses.replace(self, loop=dataclasses.replace(self.loop, **changes))

    def adapt(self, weights: Weights, support: Support, key: Array) -> dict:
        features = self.finals(support.embedding)
        classifier = fit_linear(self.loop, features, support.targets, key)
        return {"classifier": classifier, "scores": linear(classifier, features)}

    def score(self, state: dict, queries: Embedding, query_mask: Array) -> Scores:
        return Scores(state["scores"], linear(state["classifier"], self.finals(queries)))


def arrange(pipeline: Pipeline) -> Pipeline:
    return on_final_features(pipeline, AllEmbed, "all_embed")
