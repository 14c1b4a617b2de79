"""Decoding many images at once, on threads."""

import collections
import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from PIL import Image

from sbmtl_jax.data import depth
from sbmtl_jax.data.images import UnreadableImage, read_image
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.errors import InputError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Enough to feed an accelerator, and few enough that large photos in flight fit in memory.
DECODERS = min(CORES, 16)
THUMBNAIL_SIDE = 32


def map_ahead(
    function: Callable[[_Item], _Result], items: Iterable[_Item], workers: int
) -> Iterator[_Result]:
    """`map` on threads. It keeps the order, and runs only a few items ahead of its reader."""
    pending: collections.deque[Future] = collections.deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            while pending and (len(pending) > 2 * workers or pending[0].done()):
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
    """A set's images at one size. It keeps their digests and thumbnails, and not their pixels."""

    def __init__(self, data: ImageSet, size: int) -> None:
        self.data, self.size = data, size
        self.digests: dict[int, bytes] = {}
        self.thumbnails: dict[int, np.ndarray] = {}
        self.has_deep_images = False

    def load(self, indices: Iterable[int]) -> np.ndarray:
        """Returns uint8 [N, size, size, 3]: the very pixels that were checked."""
        frames = []
        for index in indices:
            frames.append(self._read(index)[0])
            if index in self.digests and digest(frames[-1]) != self.digests[index]:
                raise changed(self.data.names[index])
        return np.stack(frames)

    def check(self, indices: Iterable[int], advance: Callable[[int], None]) -> None:
        """Decodes each image, so that a bad one stops a run before it starts.

        If the set has deep images and no window, it chooses one from these.
        """
        summaries = self._note(indices, advance)
        self.has_deep_images |= bool(summaries)
        if summaries and self.data.levels.window is None:
            beside_8_bits = len(summaries) < len(self.digests)
            window = depth.shared_window(list(summaries.values()), beside_8_bits)
            levels = dataclasses.replace(self.data.levels, window=window)
            self.data = dataclasses.replace(self.data, levels=levels)
            self._note(summaries, lambda _: None)

    def keep(self, rows: Sequence[int]) -> None:
        """Leaves only these checked images in the set, numbered anew."""
        self.data = self.data.subset(rows)
        self.digests = dict(enumerate(self.digests[row] for row in rows))
        self.thumbnails = dict(enumerate(self.thumbnails[row] for row in rows))

    def _note(
        self, indices: Iterable[int], advance: Callable[[int], None]
    ) -> dict[int, depth.Summary]:
        """Records each image's digest and thumbnail, and returns a summary of each deep one."""

        def describe(index: int) -> tuple:
            frame, deep = self._read(index)
            summary = None if deep is None else depth.summarize(deep)
            return index, digest(frame), thumbnail(frame), summary

        summaries = {}
        chunks = chunked(map(int, indices), 16)
        for chunk in map_ahead(lambda chunk: list(map(describe, chunk)), chunks, DECODERS):
            for index, key, small, summary in chunk:
                self.digests[index], self.thumbnails[index] = key, small
                if summary:
                    summaries[index] = summary
            advance(len(chunk))
        return summaries

    def _read(self, index: int) -> tuple[np.ndarray, np.ndarray | None]:
        try:
            return read_image(self.data.images[index], self.size, self.data.levels)
        except UnreadableImage as error:
            raise error.named(self.data.names[index]) from error.__cause__


def thumbnail(frame: np.ndarray) -> np.ndarray:
    grey = Image.fromarray(frame).convert("L")
    return np.asarray(grey.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX))


def changed(name: str) -> InputError:
    return InputError(f"{name} changed during the run; run again when nothing is writing to it.")


def refuse_idle_window(data: ImageSet, frames: Frames) -> None:
    if data.levels.window and not frames.has_deep_images:
        raise InputError("--window is for images of more than 8 bits, and there are none; drop it.")
