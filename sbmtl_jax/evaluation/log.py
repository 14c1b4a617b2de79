"""episodes.jsonl: a line of predictions for each episode, from which a run resumes."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from sbmtl_jax import files
from sbmtl_jax.errors import Diverged
from sbmtl_jax.progress import progress
from sbmtl_jax.runtime import devices

Predict = Callable[[range], Iterator[tuple[int, list[np.ndarray]]]]


def fill_logs(logs: Sequence[Path], episodes: int, predict: Predict, save_logits: bool) -> None:
    """Appends a line to each variant's log for each episode that any of them lacks."""
    owner = devices.is_first_process()
    kept = [files.read_lines(log) if owner else [] for log in logs]
    if save_logits:  # Episodes that ran without them run again.
        kept = [list(itertools.takewhile(lambda x: "logits" in x, lines)) for lines in kept]
    start = int(devices.gather(np.array(min(map(len, kept))))[0])
    if start == episodes:
        return
    if owner:
        for log, lines in zip(logs, kept, strict=True):
            files.write_lines(log, lines)

    last = _clock()
    with progress("episodes", episodes, start) as advance:
        for index, logits in predict(range(start, episodes)):
            before, last = last, _clock()
            # Variants that share their work have no time of their own.
            seconds = round(last - before, 6) if len(logs) == 1 else None
            for log, lines, x in zip(logs, kept, logits, strict=True):
                line = _line(index, x) | {"seconds": seconds}
                if save_logits:
                    line["logits"] = x.astype(float).round(5).tolist()
                if owner and index >= len(lines):
                    files.append_lines(log, [line])
            advance(1)


def _clock() -> float:
    return time.perf_counter() - devices.Compiled.seconds


def _line(index: int, logits: np.ndarray) -> dict:
    if not np.isfinite(logits).all():
        raise Diverged(f"The scores of episode {index} are NaN; check the model.")
    confidence = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1, dtype=float)
    return {
        "episode": index,
        "predicted": logits.argmax(axis=1).tolist(),
        "confidence": confidence.round(4).tolist(),
    }
