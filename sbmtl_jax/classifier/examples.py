"""The labelled images, as far as a fit needs them. With these it can be done again without them."""

import hashlib
from typing import NamedTuple

import jax
import numpy as np

from sbmtl_jax.data.frames import Frames
from sbmtl_jax.runtime.cache import Embedder
from sbmtl_jax.types import Embedding


class Examples(NamedTuple):
    """One row an image.

    Attributes:
        names: strings [N], for reports.
        labels: [N], indices into the classes.
        digests: uint8 [N, 16], of the pixels.
        groups: uint8 [N, 16], a digest of the image's group or, if it has none, its own.
        thumbnails: uint8 [N, 32, 32], to find near copies by.
    """

    names: np.ndarray
    labels: np.ndarray
    digests: np.ndarray
    groups: np.ndarray
    thumbnails: np.ndarray
    embedding: Embedding

    @classmethod
    def of(cls, frames: Frames, embedder: Embedder) -> "Examples":
        data, rows = frames.data, range(len(frames.data))
        digests = groups = [frames.digests[i] for i in rows]
        if data.groups is not None:
            names = data.group_names or range(data.groups.max() + 1)
            groups = [hashlib.sha256(ascii(names[i]).encode()).digest()[:16] for i in data.groups]
        return cls(
            np.array(data.names, object),
            data.labels,
            as_rows(digests),
            as_rows(groups),
            np.stack([frames.thumbnails[i] for i in rows]),
            jax.tree.map(lambda *x: np.concatenate(x), *embedder.embed_many(frames, rows)),
        )

    def take(self, rows: np.ndarray) -> "Examples":
        return jax.tree.map(lambda x: x[rows], self)

    def followed_by(self, later: "Examples") -> "Examples":
        return jax.tree.map(lambda *x: np.concatenate(x), self, later)


def as_rows(digests: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digests), np.uint8).reshape(len(digests), -1)


def keys(digests: np.ndarray) -> list[bytes]:
    return [row.tobytes() for row in digests]
