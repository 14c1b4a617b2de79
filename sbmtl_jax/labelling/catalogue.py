"""The distinct images of a folder, with their features in memory."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from sbmtl_jax.classifier.estimator import FewShotClassifier
from sbmtl_jax.classifier.support import for_folders
from sbmtl_jax.data.frames import digest, thumbnail
from sbmtl_jax.data.images import depth
from sbmtl_jax.data.images.levels import Levels
from sbmtl_jax.data.images.loading import ImageSource, UnreadableImage, read_image
from sbmtl_jax.errors import InputError
from sbmtl_jax.method import edits
from sbmtl_jax.method.pipeline import Model
from sbmtl_jax.runtime.cache import Embedder
from sbmtl_jax.threads import DECODERS, chunked, map_ahead

MOST_IMAGES = 300_000
_IMAGES_FOR_THE_WINDOW = 64


def check_count(count: int, where: str) -> None:
    if not count:
        raise InputError(f"There are no images in {where}; check it.")
    if count > MOST_IMAGES:
        raise InputError(f"{where} has over {MOST_IMAGES:,} images, the limit; give a part of it.")


class Catalogue:
    """One thread adds rows, while others may read those that are there.

    Attributes:
        model: the given one, less the branches that fine-tune.
        digests, thumbnails: of each row.
    """

    def __init__(self, model: Model, levels: Levels) -> None:
        if not model.pipeline.head.fits_any_encoders:
            raise InputError(
                "This --model takes a fixed task; use a shipped one, or give it as --encoders."
            )
        quick = (branch.name for branch in model.pipeline.branches if not branch.fine_tunes)
        self.model = for_folders(
            model._replace(pipeline=edits.with_branches(model.pipeline, *quick))
        )
        self.embedder, self.levels = Embedder(self.model), levels
        self.digests: list[bytes] = []
        self.thumbnails: list[np.ndarray] = []
        self._views: list[np.ndarray] = []
        self._rows: dict[bytes, int] = {}

    @classmethod
    def for_images(cls, settings: FewShotClassifier, images: Sequence[ImageSource]) -> "Catalogue":
        """An empty one, with the window that these images need."""
        catalogue = cls(settings.chosen_model(), Levels.parse(settings.window, settings.bands))
        catalogue._choose_window(images)
        return catalogue

    def __len__(self) -> int:
        return len(self._rows)

    def _choose_window(self, images: Sequence[ImageSource]) -> None:
        """One scale for the deep images, from a sample, so that reading can start at once."""
        if self.levels.window:
            return
        sample = images[:: max(1, len(images) // _IMAGES_FOR_THE_WINDOW)]
        found = (x for x in map_ahead(self._decode, sample, DECODERS) if isinstance(x, tuple))
        summaries = [None if deep is None else depth.summarize(deep) for _, deep in found]
        if of_deep := [summary for summary in summaries if summary]:
            window = depth.shared_window(of_deep, len(of_deep) < len(summaries))
            self.levels = dataclasses.replace(self.levels, window=window)

    def read(self, images: Iterable[ImageSource]) -> Iterator[int | UnreadableImage]:
        """Yields each image's row. Exact copies share one."""

        def frame_of(image: ImageSource) -> np.ndarray | UnreadableImage:
            return found[0] if isinstance(found := self._decode(image), tuple) else found

        chunks = chunked(map_ahead(frame_of, images, DECODERS), self.embedder.task)
        for chunk in map_ahead(self._describe, chunks, self.embedder.workers):
            yield from (self._add(*x) if isinstance(x, tuple) else x for x in chunk)

    def views(self, rows: Iterable[int]) -> np.ndarray:
        """Every encoder's, side by side."""
        return np.array([self._views[row] for row in rows], np.float32)

    def embedding(self, rows: Iterable[int]) -> dict:
        encoders = self.model.pipeline.encoders
        ends = np.cumsum([sum(encoder.view_sizes) for encoder in encoders])
        parts = np.split(self.views(rows), ends[:-1], axis=1)
        return {e.name: {"views": part} for e, part in zip(encoders, parts, strict=True)}

    def _decode(self, image: ImageSource) -> tuple | UnreadableImage:
        try:
            return read_image(image, self.model.pipeline.frame_size, self.levels)
        except UnreadableImage as error:
            return UnreadableImage(error.name, error.reason)  # Without its traceback's frames.

    def _describe(self, chunk: list[np.ndarray | UnreadableImage]) -> list:
        if not (frames := [x for x in chunk if isinstance(x, np.ndarray)]):
            return chunk
        digests = list(map(digest, frames))
        embedding = self.embedder(digests, np.stack(frames).__getitem__)
        views = np.hstack([embedding[e.name]["views"] for e in self.model.pipeline.encoders])
        rows = zip(digests, map(thumbnail, frames), views.astype(np.float16), strict=True)
        return [next(rows) if isinstance(x, np.ndarray) else x for x in chunk]

    def _add(self, key: bytes, small: np.ndarray, views: np.ndarray) -> int:
        if key not in self._rows:
            self.digests.append(key)
            self.thumbnails.append(small)
            self._views.append(views)
        return self._rows.setdefault(key, len(self._rows))
