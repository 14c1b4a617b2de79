"""A set's images at one size, each checked once and known by a digest of its pixels."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from sbmtl_jax.data.images import depth
from sbmtl_jax.data.images.loading import UnreadableImage, read_image
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.data.turns import then, turn
from sbmtl_jax.errors import InputError
from sbmtl_jax.progress import progress
from sbmtl_jax.threads import DECODERS, chunked, map_ahead

THUMBNAIL_SIDE = 32
_KEPT_BYTES = 2**28
_FEW = 16  # Images that are not worth starting threads for.


def digest(frame: np.ndarray) -> bytes:
    """Names an image by the pixels that the model sees, whatever file they came from."""
    return hashlib.sha256(np.ascontiguousarray(frame).data).digest()[:16]


class Frames:
    """Decodes every image once, so that a bad one stops a run before it starts.

    It keeps their digests and thumbnails, and up to `keep_bytes` of their pixels. If the set has
    deep images and no window, `data` gains one. Of N images, index k × N + i is image i in turn k.
    """

    def __init__(self, data: ImageSet, size: int, keep_bytes: int = _KEPT_BYTES) -> None:
        self.data, self.size = data, size
        self._most_kept, self._kept = keep_bytes // (3 * size**2), dict[int, np.ndarray]()
        self.digests: dict[int, bytes] = {}
        self.thumbnails: dict[int, np.ndarray] = {}
        with progress("checking images", len(data)) as advance:
            summaries = self._note(range(len(data)), advance)
        self.has_deep_images = bool(summaries)
        if summaries and data.levels.window is None:
            window = depth.shared_window(list(summaries.values()), len(summaries) < len(data))
            levels = dataclasses.replace(data.levels, window=window)
            self.data = dataclasses.replace(data, levels=levels)
            self._note(summaries, lambda _: None)

    def load(self, indices: Iterable[int]) -> np.ndarray:
        """Returns uint8 [N, size, size, 3]: the very pixels that were checked."""
        turns, wanted = (x.tolist() for x in np.divmod(list(indices), len(self.data)))
        missing = [i for i in wanted if i not in self._kept]
        many = len(missing) > _FEW
        decoded = map_ahead(self._again, missing, DECODERS) if many else map(self._again, missing)
        upright = (self._kept[i] if i in self._kept else next(decoded) for i in wanted)
        return np.stack(list(map(turn, upright, turns)))

    def digest(self, index: int) -> bytes:
        k, image = divmod(int(index), len(self.data))
        return self.digests[image] + (bytes([k]) if k else b"")

    def turned(self, indices: Sequence[int] | np.ndarray, turns: Sequence[int]) -> np.ndarray:
        """The indices of each image's turned copies, along a new last axis."""
        own, images = np.divmod(np.asarray(indices)[..., None], len(self.data))
        return then(own, np.array(turns, int)) * len(self.data) + images

    def _again(self, index: int) -> np.ndarray:
        frame, _ = self._read(index)
        if digest(frame) != self.digests[index]:
            raise changed(self.data.names[index])
        return frame

    def keep(self, rows: Sequence[int]) -> None:
        """Leaves only these checked images in the set, numbered anew."""
        self.data = self.data.subset(rows)
        self.digests = dict(enumerate(self.digests[row] for row in rows))
        self._kept = {i: self._kept[row] for i, row in enumerate(rows) if row in self._kept}
        self.thumbnails = dict(enumerate(self.thumbnails[row] for row in rows))

    def _note(
        self, indices: Iterable[int], advance: Callable[[int], None]
    ) -> dict[int, depth.Summary]:
        """Records each image's digest and thumbnail, and returns a summary of each deep one."""

        def describe(index: int) -> tuple:
            frame, deep = self._read(index)
            if index < self._most_kept:
                self._kept[index] = frame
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


def spare_memory() -> int:
    """A quarter of the machine's memory, or of its container's, for a set that is read often."""
    limit = Path("/sys/fs/cgroup/memory.max")
    allowed = limit.read_text().strip() if limit.exists() else ""
    total = psutil.virtual_memory().total
    return min(int(allowed) if allowed.isdigit() else total, total) // 4


def thumbnail(frame: np.ndarray) -> np.ndarray:
    grey = Image.fromarray(frame).convert("L")
    return np.asarray(grey.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX))


def changed(name: str) -> InputError:
    return InputError(f"{name} changed during the run; run again when nothing is writing to it.")


def refuse_idle_window(data: ImageSet, frames: Frames) -> None:
    if data.levels.window and not frames.has_deep_images:
        raise InputError("--window is for images of more than 8 bits, and there are none; drop it.")
