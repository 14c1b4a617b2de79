"""The outer loop that every stage shares: Adam, checkpoints, validation and the log."""

import contextlib
import itertools
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sbmtl_jax import files
from sbmtl_jax.config import TrainConfig
from sbmtl_jax.errors import Diverged, Stopped
from sbmtl_jax.progress import progress
from sbmtl_jax.runtime import devices
from sbmtl_jax.runtime.checkpoints import Checkpoints
from sbmtl_jax.threads import map_ahead
from sbmtl_jax.training.trainer import Stage, Trainer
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


def _blocks(start: int, most: int, validations: set[int]) -> Iterator[range]:
    """The steps left, cut wherever the host has something to do. The last step validates."""
    for end in sorted(validations):
        while start < end:
            next_line = start - start % _STEPS_PER_LINE + _STEPS_PER_LINE
            block = range(start, min(start + most, next_line, end))
            yield block
            start = block.stop


def run_stage(stage: Stage, config: TrainConfig, out: Path) -> Weights:
    """Trains a stage from its last checkpoint to its end, and returns the weights."""
    trainer = Trainer(stage, config)
    with Checkpoints(out / "checkpoints" / stage.name) as checkpoints, _catch_sigterm() as sigterm:
        start, trainer.state = checkpoints.restore(trainer.state)
        log = _Log(out / "metrics.jsonl", stage.name, start)
        count = config.validations if stage.validate else 1
        validations = {math.ceil(stage.steps * (i + 1) / count) for i in range(count)}
        if start == stage.steps:
            return trainer.weights
        # Two copies, because the blocks are loaded ahead.
        ranges, ahead = itertools.tee(_blocks(start, trainer.steps_at_once, validations))
        blocks = map_ahead(trainer.load, ahead, 1 if devices.on_cpu() else _LOADERS)
        saved_at = time.monotonic()
        with progress(f"{stage.name} training", stage.steps, start) as advance:
            for steps, block in zip(ranges, blocks, strict=True):
                for step, (loss, accuracy) in enumerate(
                    trainer.run(block)[: len(steps)], steps.start + 1
                ):
                    log.recent.append({"loss": loss, "accuracy": accuracy})
                    if not math.isfinite(loss):
                        raise Diverged(
                            f"The {stage.name} loss became NaN at step {step}, and no checkpoint "
                            "was replaced; lower --learning_rate or --inner_learning_rate, in a "
                            "new --out."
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
                advance(len(steps))
    return trainer.weights
