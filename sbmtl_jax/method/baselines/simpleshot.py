"""SimpleShot (Wang et al. 2019): the nearest class mean, among features of unit length."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sbmtl_jax.method.algebra import full_precision
from sbmtl_jax.method.edits import on_final_features
from sbmtl_jax.method.parts import Branch, class_means
from sbmtl_jax.method.pipeline import Pipeline
from sbmtl_jax.types import Embedding, Scores, Support, Weights


class Means(NamedTuple):
    """Each class's mean, [W, F], and the support set's scores, [S, W]."""

    means: Array
    scores: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimpleShot(Branch):
    """Its logits are −sharpness × ‖x − mean‖², less what is the same for every class.

    This is the paper's L2N. Its CL2N also centres on the training set, which we do not have.
    """

    sharpness: float = 10.0
    independent = True

    @full_precision
    def adapt(self, weights: Weights, support: Support, key: Array) -> Means:
        features = self.unit_finals(support.embedding)
        means = class_means(support.targets, features)
        return Means(means, self._logits(features, means))

    @full_precision
    def score(self, state: Means, queries: Embedding, query_mask: Array) -> Scores:
        return Scores(state.scores, self._logits(self.unit_finals(queries), state.means))

    def restore(self, stored: dict) -> Means:
        return Means(**stored)

    def _logits(self, features: Array, means: Array) -> Array:
        return self.sharpness * (2 * features @ means.T - jnp.square(means).sum(axis=1))


def arrange(pipeline: Pipeline) -> Pipeline:
    return on_final_features(pipeline, SimpleShot, "simpleshot")
