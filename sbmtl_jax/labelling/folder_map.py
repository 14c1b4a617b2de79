"""Where each image lies among the folder's others, before any has a label.

The views are standardised and joined as the probe's are, but over the folder, and with half the
weight on the final ones. An image's point is its projection on the leading principal axes.
"""

import heapq
import threading
from collections.abc import Sequence

import numpy as np

from sbmtl_jax.data.near_copies import Likeness, features_of
from sbmtl_jax.labelling.catalogue import Catalogue
from sbmtl_jax.method.algebra import TINY
from sbmtl_jax.method.anyway.probe import Probe
from sbmtl_jax.method.anyway.view_weights import leading
from sbmtl_jax.threads import chunked

_SAMPLE, _AXES, _AT_ONCE, _COPIES_TRIED = 1024, 256, 256, 3


class FolderMap:
    """Of the rows that the catalogue has when it is made.

    Attributes:
        points: [N, D], of length at most 1.
        lots: [N], each row's place in an order that is random, and that only its pixels decide.
    """

    def __init__(self, catalogue: Catalogue) -> None:
        rows, encoders = range(len(catalogue)), catalogue.model.pipeline.encoders
        self.lots = np.argsort(sorted(rows, key=catalogue.digests.__getitem__))
        sizes, leads = [size for e in encoders for size in e.view_sizes], leading(encoders)
        starts, weights = np.cumsum([0, *sizes[:-1]]), 1 / np.bincount(leads)[leads.astype(int)]
        lengths = np.sqrt(weights / weights.sum(), dtype=np.float32)

        # An audit takes the lowest lots, and must be like the other images.
        sample = catalogue.views(heapq.nlargest(_SAMPLE, rows, key=self.lots.__getitem__))
        mean, variance = sample.mean(axis=0), sample.var(axis=0)
        usual = np.repeat(np.add.reduceat(variance, starts) / np.array(sizes, np.float32), sizes)
        scale = 1 / np.sqrt(variance + Probe.shrinkage * usual + TINY)

        def joined(views: np.ndarray) -> np.ndarray:
            x = (views - mean) * scale
            norms = np.sqrt(np.add.reduceat(x * x, starts, axis=1) + TINY)
            return x * np.repeat(lengths / norms, sizes, axis=1)

        sample = joined(sample)
        values, vectors = np.linalg.eigh(sample @ sample.T)
        axes = sample.T @ (vectors[:, -_AXES:] / np.sqrt(values[-_AXES:].clip(1e-3)))
        chunks, thumbnails = list(chunked(rows, _AT_ONCE)), catalogue.thumbnails[: len(rows)]
        self.points = np.concatenate([joined(catalogue.views(chunk)) @ axes for chunk in chunks])
        # Near copies are judged against neighbours of other classes, for which regions stand in.
        regions = np.packbits(self.points[:, -3:] > 0, axis=1)[:, 0]
        features = features_of(map(catalogue.embedding, chunks), thumbnails)
        self._likeness, self._lock = Likeness(features, thumbnails, regions), threading.Lock()

    def __len__(self) -> int:
        return len(self.points)

    def nearest(self, row: int, among: Sequence[int] | np.ndarray) -> np.ndarray:
        """The rows `among`, by their cosines to this one."""
        points = self.points[among := np.asarray(among, int)]
        cosines = points @ self.points[row] / (np.linalg.norm(points, axis=1) + TINY)
        return among[np.argsort(-cosines, kind="stable")]

    def is_copy(self, row: int, of: Sequence[int]) -> bool:
        with self._lock:
            nearest = self.nearest(row, of)[:_COPIES_TRIED]
            return any(self._likeness.are_copies(row, int(other)) for other in nearest)
