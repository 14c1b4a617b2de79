"""Logistic regression on final features, as scikit-learn fits it with balanced classes."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from sbmtl_jax.method.algebra import full_precision
from sbmtl_jax.method.edits import on_final_features
from sbmtl_jax.method.parts import Branch, hide_absent_classes
from sbmtl_jax.method.pipeline import Pipeline
from sbmtl_jax.types import Embedding, Scores, Support, Weights

_MOST_STEPS, _TOLERANCE = 200, 1e-4


class Linear(NamedTuple):
    """A kernel [F, W] and a bias [W], and the support set's scores, [S, W]."""

    kernel: Array
    bias: Array
    scores: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Logistic(Branch):
    """Minimises Σᵢ cross-entropyᵢ + penalty × ‖kernel‖² / 2, with each class counting equally.

    Attributes:
        length: what each encoder's features are scaled to.
        penalty: scikit-learn's 1 / C.
    """

    length: float = 20.0
    penalty: float = 1.0
    independent = True

    @full_precision
    def adapt(self, weights: Weights, support: Support, key: Array) -> Linear:
        x, targets = self.length * self.unit_finals(support.embedding), support.targets
        shots = targets.sum(axis=0)
        ways = jnp.count_nonzero(shots)
        shares = targets @ (1 / jnp.maximum(shots, 1)) / ways
        # Of two classes scikit-learn fits the difference, whose penalty is twice as large.
        penalty = self.penalty * jnp.where(ways == 2, 2, 1) / shots.sum()
        mean = shares @ x  # Centring changes only the bias, and speeds the descent.
        centred = lax.stop_gradient(x - mean)

        def loss(params: tuple[Array, Array]) -> Array:
            kernel, bias = params
            logits = hide_absent_classes(centred @ kernel + self.length * bias, targets)
            errors = optax.softmax_cross_entropy(logits, targets)
            return shares @ errors + penalty * jnp.square(kernel).sum() / 2

        start = jnp.zeros((x.shape[1], len(shots)), x.dtype), jnp.zeros(len(shots), x.dtype)
        kernel, bias = _minimize(loss, start)
        bias = self.length * bias - mean @ kernel
        return Linear(kernel, bias, x @ kernel + bias)

    @full_precision
    def score(self, state: Linear, queries: Embedding, query_mask: Array) -> Scores:
        logits = self.length * self.unit_finals(queries) @ state.kernel + state.bias
        return Scores(state.scores, logits)

    def restore(self, stored: dict) -> Linear:
        return Linear(**stored)


def _minimize(loss: Callable[[Any], Array], start: Any) -> Any:
    solver, value_and_gradient = optax.lbfgs(), optax.value_and_grad_from_state(loss)

    def step(carry: tuple) -> tuple:
        params, state = carry
        value, gradient = value_and_gradient(params, state=state)
        updates, state = solver.update(
            gradient, state, params, value=value, grad=gradient, value_fn=loss
        )
        return optax.apply_updates(params, updates), state

    def unfinished(carry: tuple) -> Array:
        count, gradient = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < _MOST_STEPS) & (optax.tree.norm(gradient) > _TOLERANCE))

    return lax.while_loop(unfinished, step, (start, solver.init(start)))[0]


def arrange(pipeline: Pipeline) -> Pipeline:
    return on_final_features(pipeline, Logistic, "logistic")
