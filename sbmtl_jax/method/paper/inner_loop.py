"""The inner loop of Algorithm 1: one `lax.scan` of optimiser steps."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from sbmtl_jax.errors import check_choice
from sbmtl_jax.fields import advisory, later
from sbmtl_jax.method.parts import hide_absent_classes

# A class smaller than the rest is repeated to fill its share, but at most this many times over.
_MOST_OVERSAMPLING = 4


@dataclasses.dataclass(frozen=True)
class InnerLoop:
    """The settings of fine-tuning. The defaults are the paper's.

    Attributes:
        optimizer: "adam", "sgd", or "benchmark": SGD with momentum 0.9, dampening 0.9 and weight
            decay 0.001 on the classifier alone.
        augmented_epochs: in place of `epochs` when there are augmented copies.
        clean_copies: how often an epoch holds each unaugmented image.
        max_steps: a cap, so that a large support set stays affordable.
        block_share: the encoder's learning rate, as a share of the classifier's.
        second_order: whether a gradient passes through the steps.
    """

    optimizer: str = "adam"
    learning_rate: float = 0.01
    batch_size: int = 8
    epochs: int = 15
    augmented_epochs: int = 5
    clean_copies: int = 1
    max_steps: int | None = None
    block_share: float = later(1.0)
    second_order: bool = advisory(False)

    def __post_init__(self) -> None:
        check_choice("optimizer", self.optimizer, ("adam", "sgd", "benchmark"))

    def steps(self, examples: Any) -> Any:
        """For a number of examples, which may be traced."""
        steps = (self.epochs * examples + self.batch_size - 1) // self.batch_size
        if self.max_steps is None:
            return steps
        return (min if isinstance(steps, int) else jnp.minimum)(steps, self.max_steps)


BENCHMARK_LOOP = InnerLoop("benchmark", 0.01, batch_size=4, epochs=100, augmented_epochs=100)


def make_optimizer(loop: InnerLoop) -> optax.GradientTransformation:
    """For parameters {"blocks": ..., "classifier": ...}."""
    slower = optax.masked(optax.scale(loop.block_share), {"blocks": True, "classifier": False})
    return optax.chain(_optimizer(loop), slower)


def _optimizer(loop: InnerLoop) -> optax.GradientTransformation:
    if loop.optimizer == "adam":  # A square root has no derivative at zero.
        return optax.adam(loop.learning_rate, eps_root=1e-16 if loop.second_order else 0)
    if loop.optimizer == "sgd":
        return optax.sgd(loop.learning_rate)
    # Dampened momentum is a moving average that starts at the first gradient.
    first_counts_whole = optax.scale_by_schedule(lambda step: jnp.where(step == 0, 1.0, 0.1))
    momentum = optax.chain(optax.add_decayed_weights(0.001), first_counts_whole, optax.trace(0.9))
    return optax.chain(
        optax.masked(momentum, {"blocks": False, "classifier": True}),
        optax.sgd(loop.learning_rate),
    )


def draw_batches(loop: InnerLoop, targets: Array, key: Array) -> Array:
    """Returns [steps, batch_size] indices of the rows of targets [N, W].

    With equal shots the batches are cut from consecutive shuffles. With unequal shots an image
    comes round at a rate inverse to its class's size, so classes count equally. Padding is never
    drawn and changes no draw.
    """
    steps = loop.steps(len(targets))
    passes = jnp.arange(_MOST_OVERSAMPLING * loop.epochs + loop.batch_size)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(targets)))
    offsets = jax.vmap(lambda key: jax.random.uniform(key, passes.shape, jnp.float32))(keys)
    class_size = (targets * targets.sum(axis=0)).sum(axis=1, keepdims=True)
    times = jnp.where(class_size > 0, (passes + offsets) * class_size, jnp.inf)
    _, earliest = lax.top_k(-times.ravel(), steps * loop.batch_size)
    return (earliest // len(passes)).reshape(steps, loop.batch_size)


def zero_classifier(features: int, targets: Array) -> dict:
    """It favours no class."""
    shape, dtype = (features, targets.shape[1]), targets.dtype
    return {"kernel": jnp.zeros(shape, dtype), "bias": jnp.zeros(shape[1], dtype)}


def linear(classifier: dict, features: Array) -> Array:
    return features @ classifier["kernel"] + classifier["bias"]


def batch_loss(logits: Array, targets: Array, batch: Array) -> Array:
    """Of the logits of the rows `batch` of targets [N, W]."""
    return optax.softmax_cross_entropy(hide_absent_classes(logits, targets), targets[batch]).mean()


def descend(
    optimizer: optax.GradientTransformation,
    loss: Callable[[Any, Any], Array],
    carry: tuple,
    batches: Any,
    lengths: Array,
    recompute: bool = False,
) -> tuple:
    """Takes parameters and the optimiser's state through a step a batch, each of its own length.

    With `recompute`, a gradient keeps only each step's weights and moments.
    """

    def step(carry: Any, inputs: tuple) -> tuple[Any, None]:
        (params, state), (batch, length) = carry, inputs
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state, params)
        return (optax.tree.add_scale(params, length, updates), state), None

    body = jax.checkpoint(step, prevent_cse=False) if recompute else step
    return lax.scan(body, carry, (batches, lengths))[0]


def fine_tune(
    loop: InnerLoop, loss: Callable[[Any, Array], Array], params: Any, targets: Array, key: Array
) -> Any:
    """Minimises `loss(params, batch indices)`, and returns the adapted parameters.

    Unless the loop is of second order, the result is to `jax.grad` the identity in `params`, which
    is first-order MAML.
    """
    optimizer = make_optimizer(loop)
    batches = draw_batches(loop, targets, key)
    # Padding lengthens the scan, so the steps that it added are made to change nothing.
    counts = jnp.arange(len(batches)) < loop.steps(targets.any(axis=1).sum())
    start = params if loop.second_order else lax.stop_gradient(params)
    carry = (start, optimizer.init(start))
    adapted, _ = descend(optimizer, loss, carry, batches, counts, loop.second_order)
    if loop.second_order:
        return adapted
    return jax.tree.map(lambda p, adapted: p + lax.stop_gradient(adapted - p), params, adapted)
