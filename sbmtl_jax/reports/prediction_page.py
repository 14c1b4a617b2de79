"""The page of a prediction run: what was found, and which images to label next."""

import collections
import hashlib
import heapq
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sbmtl_jax.data.images.levels import Levels
from sbmtl_jax.reports.pages import THUMBNAIL_SIZE, thumbnails, write_page
from sbmtl_jax.reports.predictions import weakest_first

_TO_LABEL, _UNREADABLE = 24, 100
# The classes share the gallery. Past one large thumbnail each, they get one small one each.
_GALLERY, _MOST_A_CLASS, _SMALL_SIZE = 240, 8, 48


class _Prediction(NamedTuple):
    name: str
    path: Path
    label: str
    confidence: float
    unfamiliar: bool


class _Top:
    """Keeps the predictions of highest rank. Ties go by name, so their order does not matter."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._heap: list[tuple[float, _Prediction]] = []

    def offer(self, rank: float, prediction: _Prediction) -> None:
        push = heapq.heappush if len(self._heap) < self._size else heapq.heappushpop
        push(self._heap, (rank, prediction))

    def best(self) -> list[_Prediction]:
        return [prediction for _, prediction in sorted(self._heap, reverse=True)]


class PredictionPage:
    """Collects predictions as they stream past, in memory that does not grow with their number."""

    def __init__(
        self, classes: Sequence[str], model: str, transductive: bool, levels: Levels = Levels()
    ) -> None:
        self._model, self._transductive, self._levels = model, transductive, levels
        self._counts = collections.Counter(dict.fromkeys(classes, 0))
        self._samples: dict[str, _Top] = collections.defaultdict(lambda: _Top(_MOST_A_CLASS))
        self._least_sure, self._most_unfamiliar = _Top(_TO_LABEL), _Top(_TO_LABEL)
        self.unreadable: list[tuple[str, str]] = []
        self._unfamiliar_count = self.unreadable_count = 0
        self.unlabelled_count, self._total_confidence = 0, 0.0

    def add(
        self,
        path: Path,
        name: str,
        label: str,
        confidence: float,
        unfamiliarity: float,
        unfamiliar: bool,
        labelled: bool = False,
    ) -> None:
        """Counts one image.

        Args:
            path: read by `write`, and only if the image is shown.
            name: what the page calls it.
            label: its predicted class.
            confidence: from 0 to 1.
            unfamiliarity: higher is less like anything labelled.
            unfamiliar: whether that is past the classifier's threshold.
            labelled: whether a person has labelled it already.
        """
        prediction = _Prediction(name, path, label, float(confidence), bool(unfamiliar))
        self._counts[label] += 1
        self._unfamiliar_count += prediction.unfamiliar
        if not labelled:
            self.unlabelled_count += 1
            self._total_confidence += prediction.confidence
            self._least_sure.offer(-prediction.confidence, prediction)
            self._most_unfamiliar.offer(float(unfamiliarity), prediction)
        # A fair sample: a class's surest images would flatter it.
        lot = hashlib.sha256(name.encode(errors="backslashreplace")).digest()[:6]
        self._samples[label].offer(int.from_bytes(lot), prediction)

    def add_unreadable(self, name: str, reason: str) -> None:
        self.unreadable_count += 1
        if len(self.unreadable) < _UNREADABLE:
            self.unreadable.append((name, reason))

    @property
    def readable_count(self) -> int:
        return self._counts.total()

    @property
    def mean_confidence(self) -> float | None:
        """On the images that nobody has labelled, in percent."""
        return (
            100 * self._total_confidence / self.unlabelled_count if self.unlabelled_count else None
        )

    def write(self, path: Path, quality: dict | None, expected: float | None = None) -> None:
        """Writes the page.

        Args:
            quality: cross-validation on the labelled images, if any.
            expected: the accuracy to expect on the others, in percent, if it can be told.
        """
        each = _GALLERY // max(len(self._samples), 1)
        samples = {
            label: sorted(top.best()[: max(each, 1)], key=lambda item: -item.confidence)
            for label, top in self._samples.items()
        }
        sampled = [item for sample in samples.values() for item in sample]
        least_sure, most_unfamiliar = self._least_sure.best(), self._most_unfamiliar.best()
        large = self._pictures(
            least_sure + most_unfamiliar + (sampled if each else []), THUMBNAIL_SIZE
        )
        write_page(
            path,
            "prediction.html",
            model=self._model,
            expected=expected,
            unlabelled_count=self.unlabelled_count,
            transductive=self._transductive,
            total=self.readable_count,
            counts=self._counts.most_common(),
            unfamiliar_count=self._unfamiliar_count,
            least_sure=least_sure,
            most_unfamiliar=most_unfamiliar,
            samples=samples,
            pictures=large,
            small_pictures=None if each else self._pictures(sampled, _SMALL_SIZE),
            unreadable=self.unreadable,
            unreadable_count=self.unreadable_count,
            quality=quality and quality | {"classes": weakest_first(quality["classes"])},
        )

    def _pictures(self, predictions: Sequence[_Prediction], size: int) -> dict[Path, str | None]:
        paths = list(dict.fromkeys(prediction.path for prediction in predictions))
        return dict(zip(paths, thumbnails(paths, self._levels, size), strict=True))
