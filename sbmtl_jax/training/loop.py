"""The outer loop that every stage shares: Adam, checkpoints, validation and the log."""

import contextlib
import dataclasses
import functools
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util

from sbmtl_jax import files
from sbmtl_jax.config import TrainConfig
from sbmtl_jax.errors import Diverged, Stopped
from sbmtl_jax.progress import progress
from sbmtl_jax.runtime import devices
from sbmtl_jax.runtime.checkpoints import Checkpoints
from sbmtl_jax.threads import DECODERS, map_ahead
from sbmtl_jax.types import Weights

_STATISTICS_MOMENTUM = 0.9
_STEPS_PER_LINE = 50
Flat = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Stage:
    """What differs between the stages.

    Attributes:
        weights: where the stage starts.
        trained: the paths that it trains, such as "head" or "encoders/episodic/params".
        draw: from an index to the arrays of one episode, or of one supervised batch.
        loss: from weights and those arrays to the loss, the accuracy, and the statistics that
            were measured, by encoder.
        validate: from weights to accuracy on held-out classes, in percent.
    """

    name: str
    steps: int
    weights: Weights
    trained: tuple[str, ...]
    draw: Callable[[int], Any]
    loss: Callable[[Weights, Any], tuple[jax.Array, jax.Array, dict]]
    validate: Callable[[Weights], float] | None
    episode_bytes: int


def _flatten(tree: dict) -> Flat:
    return traverse_util.flatten_dict(tree, sep="/")


def _unflatten(*parts: Flat) -> Weights:
    return traverse_util.unflatten_dict({k: x for part in parts for k, x in part.items()}, sep="/")


class Trainer:
    """Takes one stage's steps. Its state is the trained parameters, their statistics and Adam's."""

    def __init__(self, stage: Stage, config: TrainConfig) -> None:
        self.stage, self.per_step = stage, config.episodes_per_step
        rate = config.learning_rate
        self._optimizer = optax.adam(
            optax.cosine_decay_schedule(rate, stage.steps) if config.cosine_decay else rate
        )
        flat = _flatten(stage.weights)
        trained = tuple(f"{path}/" for path in stage.trained)
        measured = tuple(p.replace("/params/", "/statistics/") for p in trained if "/params/" in p)
        params = {k: x for k, x in flat.items() if k.startswith(trained)}
        statistics = {k: x for k, x in flat.items() if k.startswith(measured)}
        self._fixed = {k: x for k, x in flat.items() if k not in params and k not in statistics}
        state = {"params": params, "statistics": statistics, "adam": self._optimizer.init(params)}
        self.state = devices.replicate(state, local=False)

        most = config.episodes_at_once or devices.episodes_at_once(stage.episode_bytes)
        self._at_once = min(most, math.ceil(self.per_step / jax.device_count()))
        # Threads would start the devices' collective sums in different orders.
        self._streams = devices.streams(stage.episode_bytes) if jax.device_count() == 1 else 1
        self._gradient = devices.weighted_gradient(
            self._loss, devices.resolve_precision(config.precision)
        )
        self._update = devices.Compiled(self._apply, donate_argnums=0)

    @property
    def weights(self) -> Weights:
        trained = jax.tree.map(np.array, (self.state["params"], self.state["statistics"]))
        return _unflatten(self._fixed, *trained)

    def load(self, step: int) -> list:
        """This process's part of a step's episodes, in as many rounds as the hardware needs."""
        slots = self._at_once * jax.device_count()
        rounds = []
        for start in range(0, self.per_step, slots):
            mine = np.arange(start, start + slots).reshape(jax.process_count(), -1)
            mine = mine[jax.process_index()]
            indices = step * self.per_step + np.minimum(mine, self.per_step - 1)
            episodes = devices.stack([self.stage.draw(int(index)) for index in indices])
            rounds.append((episodes, np.float32(mine < self.per_step) / self.per_step))
        return rounds

    def gradients(self, rounds: list) -> list:
        shared = (self.state["params"], {**self._fixed_on_devices, **self.state["statistics"]})

        def run(batch: tuple) -> Any:
            return jax.block_until_ready(self._gradient(shared, devices.shard(batch, local=False)))

        return list(map_ahead(run, rounds, self._streams))

    def step(self, rounds: list) -> dict[str, float]:
        self.state, metrics = self._update(self.state, self.gradients(rounds))
        return {name: float(value) for name, value in metrics.items()}

    @functools.cached_property
    def _fixed_on_devices(self) -> Flat:
        return devices.replicate(self._fixed, local=False)

    def _loss(self, params: Flat, rest: Flat, episode: Any) -> tuple[jax.Array, Any]:
        loss, accuracy, measured = self.stage.loss(_unflatten(params, rest), episode)
        statistics = _flatten({"encoders": {n: {"statistics": s} for n, s in measured.items()}})
        return loss, (accuracy, statistics)

    def _apply(self, state: dict, parts: list) -> tuple[dict, dict]:
        gradient, (loss, (accuracy, measured)) = functools.reduce(optax.tree.add, parts)
        updates, adam = self._optimizer.update(gradient, state["adam"])
        statistics = {
            path: old + (1 - _STATISTICS_MOMENTUM) * (measured.get(path, old) - old)
            for path, old in state["statistics"].items()
        }
        params = optax.apply_updates(state["params"], updates)
        # A gradient that overflows spoils the state, even where the loss is finite.
        sound = jnp.isfinite(optax.tree.sum((params, statistics, adam[0].nu)))
        metrics = {"loss": jnp.where(sound, loss, jnp.nan), "accuracy": 100 * accuracy}
        return {"params": params, "statistics": statistics, "adam": adam}, metrics


@contextlib.contextmanager
def _catch_sigterm() -> Iterator[threading.Event]:
    received = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


class _Log:
    """One stage's lines in metrics.jsonl. Lines past the checkpoint are dropped on resuming."""

    def __init__(self, path: Path, stage: str, start: int) -> None:
        self.path, self.stage = path, stage
        self.recent: list[dict[str, float]] = []
        if devices.is_first_process():
            lines = files.read_lines(path)
            files.write_lines(path, [x for x in lines if x["stage"] != stage or x["step"] <= start])

    def write(self, step: int, **extra: float) -> None:
        means = {name: float(np.mean([m[name] for m in self.recent])) for name in self.recent[0]}
        values = {name: round(float(value), 4) for name, value in {**means, **extra}.items()}
        self.recent = []
        if devices.is_first_process():
            files.append_lines(self.path, [{"stage": self.stage, "step": step, **values}])
            if extra:
                logging.getLogger(__name__).info("%s step %d: %s", self.stage, step, values)


def run_stage(stage: Stage, config: TrainConfig, out: Path) -> Weights:
    """Trains a stage from its last checkpoint to its end, and returns the weights."""
    trainer = Trainer(stage, config)
    with Checkpoints(out / "checkpoints" / stage.name) as checkpoints, _catch_sigterm() as sigterm:
        start, trainer.state = checkpoints.restore(trainer.state)
        log = _Log(out / "metrics.jsonl", stage.name, start)
        validations = {
            math.ceil(stage.steps * (i + 1) / config.validations) for i in range(config.validations)
        }
        batches = map_ahead(
            trainer.load, range(start, stage.steps), 1 if devices.on_cpu() else DECODERS
        )
        saved_at = time.monotonic()
        with progress(f"{stage.name} training", stage.steps, start) as advance:
            for step, rounds in enumerate(batches, start + 1):
                log.recent.append(trainer.step(rounds))
                if not math.isfinite(log.recent[-1]["loss"]):
                    raise Diverged(
                        f"The {stage.name} loss became NaN at step {step}, and no checkpoint was "
                        "replaced; lower --learning_rate or --inner_learning_rate, in a new --out."
                    )
                if step in validations and stage.validate:
                    log.write(step, validation_accuracy=stage.validate(trainer.weights))
                elif step % _STEPS_PER_LINE == 0 or step == stage.steps:
                    log.write(step)

                due = time.monotonic() - saved_at >= config.checkpoint_seconds
                due, stop = devices.gather(np.array([due, sigterm.is_set()])).any(axis=0)
                if due or stop or step == stage.steps:
                    checkpoints.save(step, trainer.state)
                    saved_at = time.monotonic()
                if stop:
                    raise Stopped(f"Saved {stage.name} step {step}; the same command resumes.")
                advance(1)
    return trainer.weights
