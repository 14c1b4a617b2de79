"""The outer loop that every stage shares: Adam, checkpoints, validation and the log."""

import contextlib
import itertools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from sbmtl_jax.config import TrainConfig
from sbmtl_jax.errors import Diverged, Stopped
from sbmtl_jax.progress import progress
from sbmtl_jax.runtime import devices
from sbmtl_jax.runtime.checkpoints import Checkpoints
from sbmtl_jax.threads import map_ahead
from sbmtl_jax.training.log import Log
from sbmtl_jax.training.trainer import VALIDATION, Stage, Trainer
from sbmtl_jax.types import Weights

_STEPS_PER_LINE, _LOADERS = 50, 4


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


def _blocks(start: int, most: int, validations: set[int]) -> Iterator[range]:
    """The steps left, cut wherever the host has something to do. The last step validates."""
    for end in sorted(validations):
        while start < end:
            next_line = start - start % _STEPS_PER_LINE + _STEPS_PER_LINE
            block = range(start, min(start + most, next_line, end))
            yield block
            start = block.stop


def run_stage(
    stage: Stage,
    config: TrainConfig,
    out: Path,
    save_best: Callable[..., None],
    callback: Callable[[dict], object] | None = None,
) -> Weights:
    """Trains a stage from its last checkpoint to its end, and returns the weights.

    `save_best` gets weights that validate better than any before, with their step and accuracy.
    """
    trainer = Trainer(stage, config)
    with contextlib.ExitStack() as held:
        checkpoints = held.enter_context(Checkpoints(out / "checkpoints" / stage.name))
        start, trainer.state = checkpoints.restore(trainer.state)
        if start == stage.steps:
            return trainer.weights
        sigterm, log = held.enter_context(_catch_sigterm()), None
        if devices.is_first_process():
            log = held.enter_context(contextlib.closing(Log(out, stage.name, start, callback)))
        count = config.validations if stage.validate else 1
        validations = {math.ceil(stage.steps * (i + 1) / count) for i in range(count)}
        # Two copies, because the blocks are loaded ahead.
        ranges, ahead = itertools.tee(_blocks(start, trainer.steps_at_once, validations))
        blocks = map_ahead(trainer.load, ahead, 1 if devices.on_cpu() else _LOADERS)
        advance = held.enter_context(progress(f"{stage.name} training", stage.steps, start))
        saved_at = time.monotonic()
        for steps, block in zip(ranges, blocks, strict=True):
            metrics, step = trainer.run(block)[: len(steps)], steps.stop
            if not (finite := np.isfinite(metrics[:, 0])).all():
                raise Diverged(
                    f"The {stage.name} loss became NaN at step {steps[finite.argmin()] + 1}, and "
                    "no checkpoint was replaced; lower --learning_rate or --inner_learning_rate, "
                    "in a new --out."
                )
            validated = (
                stage.validate(trainer.weights) if stage.validate and step in validations else {}
            )
            if log:
                log.add(metrics)
                if validated and (accuracy := round(validated[VALIDATION], 4)) > log.best:
                    save_best(trainer.weights, step=step, validation_accuracy=accuracy)
                if step % _STEPS_PER_LINE == 0 or step in validations:
                    log.write(step, validated)
            due = time.monotonic() - saved_at >= config.checkpoint_seconds
            due, stop = devices.gather(np.array([due, sigterm.is_set()])).any(axis=0)
            if due or stop or step == stage.steps:
                checkpoints.save(step, trainer.state)
                saved_at = time.monotonic()
            if stop:
                raise Stopped(f"Saved {stage.name} step {step}; the same command resumes.")
            advance(len(steps))
    return trainer.weights
