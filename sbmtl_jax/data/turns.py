"""The eight turns of a square frame. Turn k is k quarter turns, mirrored first from k = 4."""

from typing import Any

import numpy as np

TURNS = 8
QUARTER, HALF, MIRROR, UPSIDE_DOWN = 1, 2, 4, 6


def turn(frames: Any, k: int) -> Any:
    """Of frames [..., F, F, 3], from NumPy or JAX."""
    frames = frames[..., ::-1, :] if k >= MIRROR else frames
    for _ in range(k % 4):
        frames = frames.swapaxes(-2, -3)[..., ::-1, :, :]
    return frames


def then(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The one turn that does both. A mirror reverses the turns before it."""
    quarters = np.where(second >= MIRROR, second - first, second + first) % 4
    return quarters + ((first ^ second) & MIRROR)
