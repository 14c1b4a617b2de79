"""Decoding many images at once, on threads."""

import collections
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from sbmtl_jax.data.images import UnreadableImage, load_image
from sbmtl_jax.data.sets import ImageSet

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Enough to feed an accelerator, and few enough that large photos in flight fit in memory.
DECODERS = min(CORES, 16)


def map_ahead(
    function: Callable[[_Item], _Result], items: Iterable[_Item], workers: int
) -> Iterator[_Result]:
    """`map` on threads. It keeps the order, and runs only a few items ahead of its reader."""
    pending: collections.deque[Future] = collections.deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def chunked(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    chunk: list[_Item] = []
    for item in items:
        chunk.append(item)
        if len(chunk) == size:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def digest(frame: np.ndarray) -> bytes:
    """Names an image by the pixels that the model sees, whatever file they came from."""
    return hashlib.sha256(np.ascontiguousarray(frame).data).digest()[:16]


class Frames:
    """A set's images at one size. It keeps their digests and none of their pixels."""

    def __init__(self, data: ImageSet, size: int) -> None:
        self.data, self.size = data, size
        self.digests: dict[int, bytes] = {}

    def load(self, indices: Iterable[int]) -> np.ndarray:
        """Returns uint8 [N, size, size, 3]."""
        return np.stack([self._load(i) for i in indices])

    def _load(self, index: int) -> np.ndarray:
        try:
            return load_image(self.data.images[index], self.size)
        except UnreadableImage as error:
            raise error.named(self.data.names[index]) from error.__cause__

    def check(self, indices: Iterable[int], advance: Callable[[int], None]) -> None:
        """Decodes each image once, so that a bad one stops a run before it starts."""

        def read(chunk: list[int]) -> dict[int, bytes]:
            return {i: digest(frame) for i, frame in zip(chunk, self.load(chunk), strict=True)}

        for digests in map_ahead(read, chunked(map(int, indices), 16), DECODERS):
            self.digests.update(digests)
            advance(len(digests))
