"""A small network, meta-learned across domains, that sets the probe for each support set.

It reads no feature, only `signs` and where each view comes from, so it serves any encoders. With
hᵥ an embedding of view v among the others, the weights are softmax(z), where

    z = MLP(h)        and then, in each step,        z ← z + (1 + a) × evidence + b

The evidence is the log of `view_weights.evidence`, and (a, b) = MLP(h, z, evidence).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sbmtl_jax.data.turns import HALF, MIRROR, QUARTER
from sbmtl_jax.method.anyway import signs, view_weights
from sbmtl_jax.method.anyway.signs import Problem
from sbmtl_jax.method.parts import POOLINGS, Encoder

# Where learning starts.
_RIDGE, _LEAD = 0.2, 2.0
# So that a weight, and the trust in a turn, can be all but shut off.
_RANGE = 3
# Deviations, chosen by leaving out each of 13 domains in turn.
_DOMAIN_SHIFT, _VIEW_SHIFT = 0.9, 0.3


class Tuning(NamedTuple):
    """The probe's settings.

    Attributes:
        view_weights: [V], which sum to 1.
        ridge: the noise of an image when the shots are equal.
        trust: [K, S], how much each turned copy counts, as a share of an image.
        push, power: of the offset and the gain that even out unequal shots.
    """

    view_weights: Array
    ridge: Array | float
    trust: Array
    push: Array | float = 1.0
    power: Array | float = 1.0


class _Perceptron(nn.Module):
    """From a tree of inputs, [N, F] or what broadcasts to [N], to [N, outputs]."""

    width: int
    outputs: int
    starts_at_zero: bool = True

    @nn.compact
    def __call__(self, hidden: Any, *signs: Any) -> Array:
        columns = (jnp.broadcast_to(x, len(hidden)) for x in jax.tree.leaves(signs))
        x = nn.gelu(nn.Dense(self.width)(jnp.column_stack([hidden, *columns])))
        start = nn.initializers.zeros if self.starts_at_zero else nn.initializers.lecun_normal()
        return nn.Dense(self.outputs, kernel_init=start)(x)


class LearnedPrior(nn.Module):
    """Its weights are the probe branch's.

    Attributes:
        turns: the copies of each labelled image that the probe may learn from.
    """

    turns: tuple[int, ...] = (QUARTER, HALF, 3 * QUARTER, MIRROR)
    width: int = 32
    steps: int = 3

    @nn.compact
    def __call__(
        self, problem: Problem, encoders: Sequence[Encoder], key: Array | None = None
    ) -> Tuning:
        """With a `key`, as in training, the views' signs are those of a made-up nearby domain."""
        size, leads = signs.size(problem), view_weights.leading(encoders)
        has_turns = problem.grams.shape[1] > 1
        embed = _Perceptron(self.width, self.width, starts_at_zero=False, name="view")
        found = jnp.stack(signs.view_signs(problem))
        found = found if key is None else _shifted(found, key)
        own = embed(_origins(encoders), leads, list(found), size)
        context = jnp.concatenate([own.mean(axis=0), own[leads].mean(axis=0)])
        hidden = jnp.hstack([own, jnp.tile(context, (len(own), 1))])
        ridge, push, power = jnp.exp(
            _Perceptron(self.width, 3, name="task")(context[None], size)[0]
        )
        ridge *= _RIDGE

        def step(update: _Perceptron, logits: Array, _: None) -> tuple[Array, None]:
            weights = nn.softmax(logits)
            ratios = view_weights.evidence(
                weights, problem.upright, problem.rest(ridge), problem.labels
            )
            evidence = jnp.log(ratios / (weights @ ratios))
            gain, shift = update(hidden, jnp.log(weights + 1e-3) / _RANGE + 1, _RANGE * evidence).T
            return logits + problem.tested.any() * ((1 + gain) * evidence + shift), None

        first = _LEAD * leads + _RANGE * _Perceptron(self.width, 1, name="first")(hidden)[:, 0]
        # Some encoders' final features have little spread on any images, as SigLIP's have. Alone
        # that reads as a domain whose objects are all alike, so each gets the best one's weight.
        first = jnp.where(leads, first[leads].max(), first)
        steps = nn.scan(
            step, variable_broadcast="params", split_rngs={"params": False}, length=self.steps
        )
        logits, _ = steps(_Perceptron(self.width, 2, name="update"), first, None)
        weights = nn.softmax(logits)
        trust = self._trust(problem, weights, ridge) if has_turns else jnp.zeros(0)
        return Tuning(weights, ridge, trust, push, power)

    def _trust(self, problem: Problem, weights: Array, ridge: Array) -> Array:
        kernel = jnp.tensordot(weights, problem.grams, 1)
        found = jnp.stack(signs.turn_signs(problem, kernel, ridge), axis=-1)
        own = jax.lax.stop_gradient(jnp.where(problem.mask[:, None], found, 0))
        peers = problem.targets @ problem.targets.T
        of_class = peers @ own / jnp.maximum(peers.sum(axis=1, keepdims=True), 1)
        of_turn = own.sum(axis=1) / problem.mask.sum()
        overall = jnp.hstack([of_turn, jnp.broadcast_to(of_turn.mean(axis=0), of_turn.shape)])
        kinds, size = [np.equal(self.turns, k) for k in (HALF, MIRROR)], signs.size(problem)
        logits = _Perceptron(self.width, 1, name="trust")(_RANGE * overall, kinds, size)
        each = jnp.concatenate([own, of_class], axis=-1).reshape(-1, 2 * own.shape[-1])
        shifts = _Perceptron(self.width // 2, 1, name="copy")(each, size).reshape(len(logits), -1)
        return nn.sigmoid(_RANGE * logits + shifts) + 1e-4


def _shifted(found: Array, key: Array) -> Array:
    """Exact signs [N, V] give away the domain, whose best views would be learned by heart."""
    noise = jax.random.normal(key, (len(found), 1 + found.shape[1]), found.dtype)
    return found + _DOMAIN_SHIFT * noise[:, :1] + _VIEW_SHIFT * noise[:, 1:]


def _origins(encoders: Sequence[Encoder]) -> np.ndarray:
    """[V, 6]: each view's depth, and its pooling."""
    views = [view for encoder in encoders for view in encoder.view_kinds]
    rows = [[3 * view.depth - 2, *(view.pooling == kind for kind in POOLINGS)] for view in views]
    return np.array(rows, np.float32)
