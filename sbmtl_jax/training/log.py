"""What a stage reports: metrics.jsonl, TensorBoard's events, and a callback."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tensorboardX import SummaryWriter

from sbmtl_jax import files
from sbmtl_jax.training.trainer import VALIDATION


class Log:
    """One stage's lines, from the step `start` on. Those past it are dropped.

    Attributes:
        best: the highest validation accuracy so far.
    """

    def __init__(
        self, out: Path, stage: str, start: int, callback: Callable[[dict], object] | None
    ) -> None:
        self._path, self._stage, self._callback = out / "metrics.jsonl", stage, callback
        self._recent: list[np.ndarray] = []
        lines = [
            x for x in files.read_lines(self._path) if x["stage"] != stage or x["step"] <= start
        ]
        files.write_lines(self._path, lines)
        self.best = max((x.get(VALIDATION, -1) for x in lines if x["stage"] == stage), default=-1)
        self._events = SummaryWriter(
            str(out.absolute() / "tensorboard" / stage), purge_step=start + 1
        )

    def add(self, metrics: np.ndarray) -> None:
        """Some steps' losses and accuracies, [steps, 2]."""
        self._recent += list(metrics)

    def write(self, step: int, validation: dict[str, float]) -> None:
        loss, accuracy = np.mean(self._recent, axis=0)
        values = {"loss": loss, "accuracy": accuracy, **validation}
        values, self._recent = {name: round(float(x), 4) for name, x in values.items()}, []
        self.best = max(self.best, values.get(VALIDATION, -1))
        line = {"stage": self._stage, "step": step, **values}
        files.append_lines(self._path, [line])
        for name, value in values.items():
            self._events.add_scalar(name, value, step)
        self._events.flush()
        if validation:
            logging.getLogger(__name__).info("%s step %d: %s", self._stage, step, values)
        if self._callback:
            self._callback(line)

    def close(self) -> None:
        self._events.close()
