"""Takes a stage's steps of Adam, many in one dispatch."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from jax import Array, lax

from sbmtl_jax.config import TrainConfig
from sbmtl_jax.runtime import devices
from sbmtl_jax.runtime.feed import Feed, receive
from sbmtl_jax.types import Weights

VALIDATION = "validation_accuracy"
_STATISTICS_MOMENTUM = 0.9
MOST_STEPS_AT_ONCE = 50
# A dispatch's work, in the bytes that its episodes need: a few seconds' worth.
_CPU_DISPATCH, _ACCELERATOR_DISPATCH = 2**31, 2**36
_MOST_SENT_BYTES = 2**28
Flat = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Stage:
    """What differs between the stages.

    Attributes:
        weights: where the stage starts.
        trained: the paths that it trains, such as "head" or "encoders/episodic/params".
        draw: from an index to the images of one episode or supervised batch, and its other arrays.
        loss: from weights, what `feed` gives and those arrays to the loss, the accuracy, and the
            statistics that were measured, by encoder.
        validate: from weights to accuracy on held-out classes, in percent, by name.
        feed: makes the source of the images' frames or features, if it reads any.
    """

    name: str
    steps: int
    weights: Weights
    trained: tuple[str, ...]
    draw: Callable[[int], Any]
    loss: Callable[[Weights, Any, Any], tuple[Array, Array, dict]]
    validate: Callable[[Weights], dict[str, float]] | None
    episode_bytes: int
    feed: Callable[[], Feed] = lambda: Feed(lambda _: None)


def _flatten(tree: dict) -> Flat:
    return traverse_util.flatten_dict(tree, sep="/")


def _unflatten(*parts: Flat) -> Weights:
    return traverse_util.unflatten_dict({k: x for part in parts for k, x in part.items()}, sep="/")


class Block(NamedTuple):
    """A dispatch's steps. Arrays are [episodes at once on all devices, steps, rounds, ...].

    Attributes:
        shares: each episode's share of its step; 0 for one that only fills a round.
        count: how many of the steps are real, [episodes at once].
    """

    images: Any
    arrays: Any
    shares: Any
    count: Any


class Trainer:
    """Its state is the trained parameters, their statistics and Adam's."""

    def __init__(self, stage: Stage, config: TrainConfig) -> None:
        self.stage, self.per_step = stage, config.episodes_per_step
        rate = config.learning_rate
        self._optimizer = optax.adam(
            optax.cosine_decay_schedule(rate, stage.steps) if config.cosine_decay else rate
        )
        flat = _flatten(stage.weights)
        trained = tuple(f"{path}/" for path in stage.trained)
        measured = tuple(p.replace("/params/", "/statistics/") for p in trained if "/params/" in p)
        params = {k: x for k, x in flat.items() if f"{k}/".startswith(trained)}
        statistics = {k: x for k, x in flat.items() if k.startswith(measured)}
        self._fixed = {k: x for k, x in flat.items() if k not in params and k not in statistics}
        state = {"params": params, "statistics": statistics, "adam": self._optimizer.init(params)}
        self.state = devices.replicate(state, local=False)

        most = config.episodes_at_once or devices.episodes_at_once(stage.episode_bytes)
        self._at_once = min(most, math.ceil(self.per_step / jax.device_count()))
        self._rounds = math.ceil(self.per_step / (self._at_once * jax.device_count()))
        self.dispatch = devices.over_all_devices(
            self._steps, devices.resolve_precision(config.precision)
        )
        self._each_step_saved = not config.checkpoint_seconds

    @property
    def weights(self) -> Weights:
        trained = jax.tree.map(np.array, (self.state["params"], self.state["statistics"]))
        return _unflatten(self._fixed, *trained)

    @functools.cached_property
    def steps_at_once(self) -> int:
        """The same on every process, and it changes no result."""
        episodes = self._at_once * self._rounds
        work = _CPU_DISPATCH if devices.on_cpu() else _ACCELERATOR_DISPATCH
        images, arrays = self.stage.draw(0)
        sent = sum(np.asarray(x).nbytes for x in jax.tree.leaves((self._feed.send(images), arrays)))
        most = min(work // self.stage.episode_bytes, _MOST_SENT_BYTES // sent) // episodes
        return 1 if self._each_step_saved else min(max(most, 1), MOST_STEPS_AT_ONCE)

    def load(self, steps: range) -> Block:
        """This process's part of some steps, on its devices."""
        slots = np.arange(self._rounds * self._at_once * jax.device_count())
        mine = slots.reshape(self._rounds, jax.process_count(), -1)[:, jax.process_index()].T
        shape = (len(mine), len(steps), self._rounds)
        indices = (
            np.array(steps)[:, None] * self.per_step + mine.clip(0, self.per_step - 1)[:, None]
        )
        images, arrays = devices.stack([self.stage.draw(int(index)) for index in indices.ravel()])
        shares = np.broadcast_to(
            (mine < self.per_step).astype(np.float32)[:, None] / self.per_step, shape
        )

        def arranged(x: np.ndarray) -> np.ndarray:
            # Every block has one shape, so that one program serves.
            full = np.zeros((len(mine), self.steps_at_once, self._rounds, *x.shape[1:]), x.dtype)
            full[:, : len(steps)] = x.reshape(*shape, *x.shape[1:])
            return full

        parts = jax.tree.map(arranged, (self._feed.send(images), arrays, shares.ravel()))
        block = Block._make((*parts, np.full(len(mine), len(steps), np.int32)))
        return devices.shard(block, local=False)

    def run(self, block: Block) -> np.ndarray:
        """Returns each step's loss and accuracy, [steps at once, 2]."""
        self.state, metrics = self.dispatch(self.state, self.shared, block)
        return np.asarray(metrics)

    @functools.cached_property
    def shared(self) -> tuple:
        return devices.replicate(self._fixed, local=False), self._feed.table

    @functools.cached_property
    def _feed(self) -> Feed:
        """Made on first use, which a finished stage never comes to."""
        return self.stage.feed()

    def _steps(self, state: dict, shared: tuple, block: Block) -> tuple[dict, Array]:
        def step(index: Any, carry: tuple) -> tuple:
            state, metrics = carry
            rounds = jax.tree.map(lambda x: x[:, index].swapaxes(0, 1), block[:3])
            gradient = functools.partial(self._gradient, state, shared)
            total = devices.sum_over_devices(_sum_over_first_axis(gradient, rounds))
            state, measured = self._update(state, *total)
            return state, metrics.at[index].set(measured.astype(metrics.dtype))

        start = (state, jnp.zeros((self.steps_at_once, 2)))
        return (
            step(0, start)
            if self.steps_at_once == 1
            else lax.fori_loop(0, block.count[0], step, start)
        )

    def _gradient(self, state: dict, shared: tuple, round_: tuple) -> tuple:
        (fixed, table), (images, arrays, shares) = shared, round_

        def total(params: Flat) -> tuple[Array, Any]:
            weights = _unflatten(params, fixed, state["statistics"])
            outcomes = devices.for_each(
                lambda x: self.stage.loss(weights, receive(table, x[0]), x[1]),
                (images, arrays),
            )
            sums = jax.tree.map(
                lambda x: jnp.tensordot(shares, x, 1, precision="highest"), outcomes
            )
            return sums[0], sums

        return jax.grad(total, has_aux=True)(state["params"])

    def _update(self, state: dict, gradient: Flat, outcome: tuple) -> tuple[dict, Array]:
        loss, accuracy, by_encoder = outcome
        measured = _flatten({"encoders": {n: {"statistics": s} for n, s in by_encoder.items()}})
        updates, adam = self._optimizer.update(gradient, state["adam"])
        statistics = {
            path: old + (1 - _STATISTICS_MOMENTUM) * (measured.get(path, old) - old)
            for path, old in state["statistics"].items()
        }
        params = optax.apply_updates(state["params"], updates)
        # A gradient that overflows spoils the state, even where the loss is finite.
        sound = jnp.isfinite(optax.tree.sum((params, statistics, adam[0].nu)))
        metrics = jnp.stack([jnp.where(sound, loss, jnp.nan), 100 * accuracy])
        return {"params": params, "statistics": statistics, "adam": adam}, metrics


def _sum_over_first_axis(function: Callable, inputs: Any) -> Any:
    first = jax.tree.map(lambda x: x[0], inputs)
    if len(jax.tree.leaves(inputs)[0]) == 1:
        return function(first)
    function = jax.jit(function)  # So that it is traced once.
    zeros = optax.tree.zeros_like(jax.eval_shape(function, first))
    return lax.scan(lambda total, x: (optax.tree.add(total, function(x)), None), zeros, inputs)[0]
