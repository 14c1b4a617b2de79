"""What the transductive baselines share: each is a head that reads features in place of scores."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sbmtl_jax.method.algebra import full_precision
from sbmtl_jax.method.edits import on_final_features
from sbmtl_jax.method.parts import Branch, Head, class_means
from sbmtl_jax.method.pipeline import Pipeline
from sbmtl_jax.types import Embedding, Evidence, Scores, Support, Weights

# Of the logits of a query that is alone.
_SHARPNESS = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnitFeatures(Branch):
    """The final features at unit length, in which each encoder counts equally."""

    independent = True

    def adapt(self, weights: Weights, support: Support, key: Array) -> dict:
        return {"features": self._features(support.embedding)}

    def score(self, state: dict, queries: Embedding, query_mask: Array) -> Scores:
        return Scores(state["features"], self._features(queries))

    def _features(self, embedding: Embedding) -> Array:
        return self.unit_finals(embedding) / math.sqrt(len(self.encoders))


class Points(NamedTuple):
    """An episode's features, [S, F] and [Q, F], with targets [S, W] and a mask [Q] of 0 and 1."""

    support: Array
    queries: Array
    targets: Array
    mask: Array

    @property
    def prototypes(self) -> Array:
        return class_means(self.targets, self.support)

    @property
    def support_mean(self) -> Array:
        return self.targets.sum(axis=1) @ self.support / self.targets.sum()

    @property
    def query_mean(self) -> Array:
        return self.mask @ self.queries / self.mask.sum()


class TransductiveHead(Head):
    """Where queries may not inform each other, each goes to the nearest class mean."""

    learns = False

    @full_precision
    def __call__(self, evidence: Evidence) -> Array:
        ((support, queries, _),) = evidence.scores.values()
        mask = jnp.asarray(evidence.query_mask, queries.dtype)
        points = Points(support, queries, jnp.asarray(evidence.targets), mask)
        if self.transductive:
            return self.together(points)
        return -_SHARPNESS * squared_distances(queries, points.prototypes)

    def together(self, points: Points) -> Array:
        raise NotImplementedError

    @classmethod
    def arrange(cls, pipeline: Pipeline) -> Pipeline:
        return on_final_features(pipeline, UnitFeatures, "features", cls())


def squared_distances(x: Array, y: Array) -> Array:
    return jnp.square(x).sum(axis=1, keepdims=True) - 2 * x @ y.T + jnp.square(y).sum(axis=1)
