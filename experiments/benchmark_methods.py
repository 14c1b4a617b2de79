"""Times each frozen-feature method beside another implementation, on the same features.

python experiments/benchmark_methods.py

It needs the `torch` extra and easyfsl.
"""

import time
from collections.abc import Callable

import jax
import numpy as np
import torch
from absl import app, flags
from performance.peer_methods import PAIRS, Pair, episode

from sbmtl_jax.reports.markdown import table
from sbmtl_jax.runtime import devices
from sbmtl_jax.runtime.runner import head_bytes

SHOTS = flags.DEFINE_integer("shots", 5, "Of 5 ways, with 15 queries a class.")
WIDTH = flags.DEFINE_integer("width", 384, "Features an image.")
_EPISODES, _SECONDS = 64, 2


def rate(run: Callable[[int], int]) -> float:
    """`run` takes a turn's number, and returns how many episodes it ran."""
    run(0)
    start, done, turn = time.perf_counter(), 0, 0
    while time.perf_counter() - start < _SECONDS:
        done, turn = done + run(turn), turn + 1
    return done / (time.perf_counter() - start)


def our_rate(pair: Pair, episodes: list[tuple]) -> float:
    size = head_bytes(5 * SHOTS.value)
    function = devices.over_episodes(Pair.ours, (pair,), "float32")
    arrays = [(x, np.eye(5, dtype=np.float32)[y], q, np.ones(75, bool)) for x, y, q in episodes]

    def some(indices: list[int]) -> np.ndarray:
        return np.asarray(function(None, *devices.stack([arrays[i] for i in indices])))

    def everything(_: int) -> int:
        shape = devices.episodes_at_once(size), devices.streams(size)
        return sum(len(done) for done, _ in devices.in_rounds(some, range(len(arrays)), *shape))

    return rate(everything)


def their_rate(pair: Pair, episodes: list[tuple]) -> float:
    """With the number of threads that suits it best."""

    def one(turn: int) -> int:
        pair.theirs(*episodes[turn % len(episodes)])
        return 1

    most, rates = torch.get_num_threads(), []
    for threads in (1, most):
        torch.set_num_threads(threads)
        rates.append(rate(one))
    return max(rates)


def main(_: list[str]) -> None:
    episodes, rows = [episode(seed, SHOTS.value, WIDTH.value) for seed in range(_EPISODES)], []
    for name, pair in PAIRS.items():
        ours, theirs = our_rate(pair, episodes), their_rate(pair, episodes)
        rows.append([name, f"{ours:,.0f}", f"{theirs:,.1f}", f"**{ours / theirs:.1f}**"])
    print(jax.devices()[0].device_kind)
    print(table(["method", "sbmtl, episodes a second", "theirs", "ratio"], rows))


if __name__ == "__main__":
    app.run(main)
