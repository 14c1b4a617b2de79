"""MetaOpt (Lee et al. 2019): a Crammer-Singer SVM on the features, which gradients pass through.

With K the support set's Gram matrix and Y its one-hot labels, the dual is

    minimise tr(Aᵀ K A) / 2 − tr(Yᵀ A)      where A ≤ C Y, and each row of A sums to 0

and the logits are scale × k(x, support) A.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from sbmtl_jax.method.algebra import full_precision, spd_inverse
from sbmtl_jax.method.edits import on_final_features, trainable
from sbmtl_jax.method.paper.recipes import on_the_benchmark
from sbmtl_jax.method.parts import Branch, Encoder, hide_absent_classes, support_mask
from sbmtl_jax.method.pipeline import Pipeline
from sbmtl_jax.method.softmax_sum import SoftmaxSum
from sbmtl_jax.nets.layers import moments
from sbmtl_jax.types import Embedding, Scores, Support, Weights


@dataclasses.dataclass(frozen=True, kw_only=True)
class SVM(Branch):
    """It has no intercept.

    Attributes:
        cost: C.
        learns_scale: if not, the scale is 1.
    """

    cost: float = 0.1
    steps: int = 200
    learns_scale: bool = False

    independent = True

    def init(self, key: Array) -> dict:
        return {"scale": jnp.ones(())} if self.learns_scale else {}

    @full_precision
    def adapt(self, weights: Weights, support: Support, key: Array) -> dict:
        x, targets = self.finals(support.embedding), jnp.asarray(support.targets)
        scale = weights["branches"][self.name]["scale"] if self.learns_scale else 1
        kernel = scale * x.T @ self._solve(x, targets)
        return {"kernel": kernel, "scores": x @ kernel}

    @full_precision
    def score(self, state: dict, queries: Embedding, query_mask: Array) -> Scores:
        return Scores(state["scores"], self.finals(queries) @ state["kernel"])

    def _solve(self, x: Array, targets: Array) -> Array:
        """By ADMM, whose speed does not suffer from the large mean that features share."""
        mask, bound = support_mask(targets), self.cost * targets
        x = x * mask[:, None]
        # About the Gram matrix's typical eigenvalue. The solution does not depend on it.
        stiffness = lax.stop_gradient(moments(x, mask)[1].sum() + 1e-3 * jnp.square(x).max()) + 1e-6
        inverse = spd_inverse(x @ x.T + stiffness * jnp.eye(len(x), dtype=x.dtype))
        onto_simplex = functools.partial(optax.projections.projection_simplex, scale=self.cost)

        def step(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
            dual, excess = carry
            free = inverse @ (targets + stiffness * (dual - excess)) + excess
            slack = jax.vmap(onto_simplex)(hide_absent_classes(bound - free, targets))
            dual = (bound - slack) * mask[:, None]
            return (dual, free - dual), None

        return lax.scan(step, (jnp.zeros_like(bound),) * 2, length=self.steps)[0][0]


def metaopt(encoders: tuple[Encoder, ...], image_size: int = 224) -> Pipeline:
    branch = SVM(name="svm", encoders=tuple(map(trainable, encoders)), learns_scale=True)
    return on_the_benchmark((branch,), SoftmaxSum(), image_size)


def arrange(pipeline: Pipeline) -> Pipeline:
    """A model that was trained as MetaOpt runs as it was trained."""
    trained = pipeline == metaopt(pipeline.encoders, pipeline.image_size)
    return pipeline if trained else on_final_features(pipeline, SVM, "svm")
