"""Find images that show one picture: saved again, resized, mirrored, or frames of a video.

Features alone take a tight class for copies, and pixels alone take simple shapes for them. So an
image's nearest neighbours by features are laid over it, and the evidence for a pair is

    w₁ z(cosine of their features) + √n (w₂ z(match of their details) − w₃ z(usual match)) − b

where z is Fisher's transform, and the usual match is that of neighbours from different classes.
n counts the frequencies that hold their details: the fewer, the better two images match by chance.
`experiments/near_copies.py` fits the weights.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy import fft, ndimage, sparse, special
from scipy.cluster.hierarchy import DisjointSet

from sbmtl_jax.data.frames import THUMBNAIL_SIDE as _SIDE
from sbmtl_jax.data.frames import Frames
from sbmtl_jax.types import Embedding

WEIGHTS, BIAS = (4.043, 0.696, 0.866), 8.43
# Past these, a closer pair is no more evidence.
_MOST_COSINE, _MOST_MATCH = 0.9, 0.999
_SHIFT, _BLUR = 5, 2.0
_ZOOMS, _TILTS = (0.88, 0.94, 1.0, 1.06, 1.13), (-0.06, 0.0, 0.06)
_FEATURES, _NEIGHBOURS, _TRIES, _USUAL_PAIRS = 1024, 64, 3, 32


class Likeness:
    """Compares images by their `features` [N, F] and their thumbnails."""

    def __init__(
        self, features: np.ndarray, thumbnails: Sequence | np.ndarray, labels: np.ndarray
    ) -> None:
        x = _some(features)
        x -= x.mean(axis=0)
        variances = np.square(x).mean(axis=0)
        self._features = _unit(x / np.sqrt(variances + 0.3 * np.median(variances) + 1e-12))
        self._thumbnails = thumbnails
        self._posed = functools.lru_cache(1)(lambda i: _details(_poses(thumbnails[i])).conj())
        matches = []
        for i in _evenly(len(labels), _USUAL_PAIRS):
            cosines = np.where(labels == labels[i], -2, self._features @ self._features[i])
            matches.append(self._match(i, int(cosines.argmax())))
        self._usual_match = float(np.median(matches))

    @classmethod
    def of(cls, frames: Frames, rows: Sequence[int], chunks: Iterable[Embedding]) -> "Likeness":
        thumbnails = [frames.thumbnails[row] for row in rows]
        return cls(features_of(chunks, thumbnails), thumbnails, frames.data.labels[list(rows)])

    def sets(self) -> list[int]:
        """Returns a number for each image, equal for those that a chain of near copies links."""
        rows = np.arange(len(self._features))
        sets = DisjointSet(rows.tolist())
        for i, neighbours in self.neighbours(rows):
            misses = 0
            for j in neighbours:
                if sets.connected(i, j):
                    continue
                if self.are_copies(i, j):
                    sets.merge(i, j)
                elif (misses := misses + 1) == _TRIES:
                    break
        return [sets[i] for i in sets]

    def sample(self, most: int) -> dict[int, int | None]:
        """For up to `most` images, evenly spread, a near copy among all the others, or None."""
        return {
            i: next((j for j in neighbours[:_TRIES] if self.are_copies(i, j)), None)
            for i, neighbours in self.neighbours(_evenly(len(self._features), most))
        }

    def among_the_first(self, count: int) -> dict[int, int | None]:
        """For each later image, a near copy among the first `count`, or None."""
        found = {}
        for i, neighbours in self.neighbours(np.arange(count, len(self._features))):
            candidates = [j for j in neighbours if j < count][:_TRIES]
            found[i] = next((j for j in candidates if self.are_copies(i, j)), None)
        return found

    def neighbours(self, rows: np.ndarray) -> Iterator[tuple[int, list[int]]]:
        """Yields each of `rows` with its nearest other images, the nearest first."""
        count = min(_NEIGHBOURS, len(self._features) - 1)
        for block in np.array_split(rows, math.ceil(len(rows) / 256)):
            distances = -self._features[block] @ self._features.T
            distances[np.arange(len(block)), block] = np.inf
            for row, found in zip(block.tolist(), distances, strict=True):
                nearest = np.argpartition(found, count)[:count]
                yield row, nearest[found[nearest].argsort()].tolist()

    def terms(self, i: int, j: int) -> np.ndarray:
        cosine = self._features[i] @ self._features[j]
        measures = np.array([cosine, self._match(i, j), self._usual_match])
        z = np.arctanh(measures.clip(0, [_MOST_COSINE, _MOST_MATCH, _MOST_MATCH]))
        root = math.sqrt(_frequencies(np.stack([self._thumbnails[i], self._thumbnails[j]])))
        return z * [1, root, -root]

    def are_copies(self, i: int, j: int) -> bool:
        return bool(self.terms(i, j) @ WEIGHTS > BIAS)

    def _match(self, i: int, j: int) -> float:
        """The correlation of their details, at the best pose and shift."""
        correlations = fft.irfft2(self._posed(i) * _details(self._thumbnails[j][None]))
        shifts = np.arange(-_SHIFT, _SHIFT + 1)
        return float(correlations[:, shifts[:, None], shifts].max())


def features_of(chunks: Iterable[Embedding], thumbnails: Sequence | np.ndarray) -> np.ndarray:
    """Some of the views in an embedding or, if it has none, the thumbnails."""
    views = ([x["views"] for _, x in sorted(chunk.items()) if "views" in x] for chunk in chunks)
    found = [_some(np.hstack(parts)) for parts in views if parts]
    return np.concatenate(found) if found else np.reshape(thumbnails, (len(thumbnails), -1))


def linked(*kinds: Sequence | np.ndarray) -> np.ndarray:
    """Numbers the rows by first use, alike where a chain of equal values of any kind joins them."""
    sets = DisjointSet(range(len(kinds[0])))
    for values in kinds:
        firsts: dict = {}
        for row, value in enumerate(values):
            sets.merge(firsts.setdefault(value, row), row)
    numbers: dict[int, int] = {}
    return np.array([numbers.setdefault(sets[row], len(numbers)) for row in sets])


def _some(features: np.ndarray) -> np.ndarray:
    """Enough of [N, F] to find neighbours by, evenly spread."""
    return features[:, :: math.ceil(features.shape[1] / _FEATURES)].astype(np.float32)


def _evenly(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _unit(x: np.ndarray) -> np.ndarray:
    flat = x.reshape(len(x), -1)
    return (flat / (np.linalg.norm(flat, axis=1, keepdims=True) + 1e-6)).reshape(x.shape)


def _details(images: np.ndarray) -> np.ndarray:
    """The spectra of images [N, side, side] less their blur, faded at the edges."""
    images = images.astype(np.float32)
    blur, fade = _blur_and_fade()
    return fft.rfft2(_unit((images - blur @ images @ blur.T).round(2) * fade))


def _frequencies(images: np.ndarray) -> float:
    """The perplexity of the details' power spectra, in the geometric mean over the images."""
    power = np.abs(_details(images)).reshape(len(images), -1) ** 2
    return math.exp(special.entr(power / (power.sum(axis=1, keepdims=True) + 1e-9)).sum(1).mean())


def _poses(image: np.ndarray) -> np.ndarray:
    """The image at each zoom and tilt, then mirrored and turned."""
    moved = (_moves() @ image.ravel().astype(np.float32)).reshape(-1, _SIDE, _SIDE)
    turned = [np.rot90(side, turns) for side in (image, image[::-1]) for turns in range(4)]
    return np.concatenate([moved, turned[1:]])


@functools.cache
def _blur_and_fade() -> tuple[np.ndarray, np.ndarray]:
    blur = ndimage.gaussian_filter1d(np.eye(_SIDE, dtype=np.float32), _BLUR, axis=0)
    edge = np.sqrt(np.hanning(_SIDE + 2)[1:-1], dtype=np.float32)
    return blur, np.outer(edge, edge)


@functools.cache
def _moves() -> sparse.csr_array:
    """Bilinear interpolation for every zoom and tilt, as one matrix on a thumbnail's pixels."""
    centre, axis = (_SIDE - 1) / 2, np.arange(_SIDE, dtype=np.float32)
    points = ((axis[:, None] - centre) + 1j * (axis - centre)).ravel()
    matrices = []
    for zoom in _ZOOMS:
        for tilt in _TILTS:
            moved = points * zoom * np.exp(1j * tilt)
            down, across = (
                np.maximum(1 - np.abs((x + centre).clip(0, _SIDE - 1)[:, None] - axis), 0)
                for x in (moved.real, moved.imag)
            )
            weights = (down[:, :, None] * across[:, None]).reshape(len(points), -1)
            matrices.append(sparse.csr_array(weights, dtype=np.float32))
    return sparse.vstack(matrices, format="csr")
