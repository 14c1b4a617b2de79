"""The labelled images, as far as a fit needs them. With these it can be done again without them."""

import hashlib
from typing import NamedTuple

import jax
import numpy as np

from sbmtl_jax.data.frames import Frames
from sbmtl_jax.method.anyway.adapters import MOST_IMAGES
from sbmtl_jax.method.embeddings import with_frames, with_turned, without
from sbmtl_jax.runtime.cache import Embedder
from sbmtl_jax.types import FRAMES, TURNED, Embedding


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
    def of(cls, frames: Frames, embedder: Embedder, earlier: int = 0) -> "Examples":
        """With the turned copies and frames that the model reads, beside `earlier` examples."""
        data, rows = frames.data, range(len(frames.data))
        digests = groups = [frames.digests[i] for i in rows]
        if data.groups is not None:
            names = data.group_names or range(data.groups.max() + 1)
            groups = [hashlib.sha256(ascii(names[i]).encode()).digest()[:16] for i in data.groups]

        def embed(indices: np.ndarray) -> Embedding:
            chunks = embedder.embed_many(frames, indices.ravel().tolist())
            return jax.tree.map(
                lambda *x: np.concatenate(x).reshape(*indices.shape, *x[0].shape[1:]), *chunks
            )

        embedding = embed(np.array(rows))
        if turns := embedder.pipeline.turns(earlier + len(data)):
            embedding = with_turned(embedding, embed(frames.turned(rows, turns)))
        if embedder.pipeline.reads_frames() and earlier + len(data) <= MOST_IMAGES:
            embedding = with_frames(embedding, frames.load(rows))
        return cls(
            np.array(data.names, object),
            data.labels,
            as_rows(digests),
            as_rows(groups),
            np.stack([frames.thumbnails[i] for i in rows]),
            embedding,
        )

    def take(self, rows: np.ndarray) -> "Examples":
        return jax.tree.map(lambda x: x[rows], self)

    def followed_by(self, later: "Examples") -> "Examples":
        """What either lacks is dropped from both."""
        lacking = {TURNED, FRAMES} - (self._extras & later._extras)
        both = [x._replace(embedding=without(x.embedding, *lacking)) for x in (self, later)]
        return jax.tree.map(lambda *x: np.concatenate(x), *both)

    @property
    def _extras(self) -> set[str]:
        return {*self.embedding, *(kind for x in self.embedding.values() for kind in x)}


def as_rows(digests: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digests), np.uint8).reshape(len(digests), -1)


def keys(digests: np.ndarray) -> list[bytes]:
    return [row.tobytes() for row in digests]
