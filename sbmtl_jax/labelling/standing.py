"""How the work stands at one moment: what is labelled, what is left, and how well guessed."""

import collections
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from sbmtl_jax.classifier.audit import Audit
from sbmtl_jax.labelling.choosing import NO_LABEL, choose
from sbmtl_jax.labelling.folder_map import FolderMap
from sbmtl_jax.labelling.guesses import Guesses
from sbmtl_jax.labelling.ledger import Mark

# An audit's label says little once this share of what is left has been labelled after it.
_STALE = 0.25


@dataclasses.dataclass(frozen=True)
class Standing:
    """Rows are the map's.

    Attributes:
        present: [N], whether some file still shows the image.
        marks: of rows that are present, the oldest first.
        guesses: they may be from before the latest marks, and of fewer rows.
    """

    folder: FolderMap
    present: np.ndarray
    marks: dict[int, Mark]
    guesses: Guesses | None = None

    @functools.cached_property
    def left(self) -> np.ndarray:
        """The rows that are neither labelled nor skipped."""
        unmarked = self.present.copy()
        unmarked[list(self.marks)] = False
        return np.flatnonzero(unmarked)

    @functools.cached_property
    def guessed(self) -> np.ndarray:
        """Those of `left` that have a guess."""
        return self.left[self.left < (len(self.guesses.best) if self.guesses else 0)]

    @functools.cached_property
    def held_out(self) -> dict[int, int]:
        """The rows of the audit, each with the number of chosen ones that were marked after it."""
        found, later = {}, 0
        for row, mark in reversed(self.marks.items()):
            if later > _STALE * len(self.left):
                break
            if mark.audit:
                found[row] = later
            else:
                later += 1
        return found

    @property
    def labels(self) -> dict[int, str]:
        """What the model may learn from."""
        marks = self.marks.items()
        return {row: mark.label for row, mark in marks if mark.label and row not in self.held_out}

    def suggestions(self, count: int, shown: list[int]) -> list[int]:
        """To follow those that are `shown` already."""
        numbers, labels = np.full(len(self.folder), NO_LABEL), self.labels
        numbers[list(labels)] = np.unique(list(labels.values()), return_inverse=True)[1]
        wanted = np.isin(np.arange(len(self.folder)), self.left)
        seen = [*(row for row in self.marks if row not in self.held_out), *shown]

        def is_copy(row: int, of: Sequence[int]) -> bool:
            return self.folder.is_copy(row, [*of, *self.held_out])

        return choose(self.folder.points, numbers, seen, wanted, count, is_copy)

    def to_audit(self) -> np.ndarray:
        return self.left[np.argsort(self.folder.lots[self.left])]

    def audit(self) -> Audit | None:
        """Only the marks before the first gap in the random order, which a new file may open."""
        if not self.guesses or len(self.guesses.best) < len(self.folder):
            return None
        gap = self.folder.lots[self.left].min(initial=len(self.folder))
        if not (rows := [row for row in self.held_out if self.folder.lots[row] < gap]):
            return None
        right = np.array([self.marks[row].label == self.guesses.label(row) for row in rows])
        confidence, since = self.guesses.confidence, max(self.held_out[row] for row in rows)
        return Audit(confidence[rows], right, confidence[self.left], since)

    def expected_errors(self) -> float | None:
        """Among the images that are left, by the guesses' own confidence."""
        if not self.guesses:
            return None
        doubts = 1 - self.guesses.confidence[self.guessed]
        return float(doubts.mean() * len(self.left)) if len(doubts) else 0.0

    def counts(self) -> tuple[collections.Counter, collections.Counter]:
        """By class, the labels and the guesses."""
        labelled = collections.Counter(mark.label for mark in self.marks.values() if mark.label)
        if not self.guesses:
            return labelled, collections.Counter()
        counts = np.bincount(self.guesses.best[self.guessed]).tolist()
        return labelled, collections.Counter(dict(zip(self.guesses.classes, counts, strict=False)))

    def guessed_as(self, label: str) -> np.ndarray:
        """The least sure first."""
        if not self.guesses or label not in self.guesses.classes:
            return self.guessed[:0]
        rows = self.guessed[self.guesses.best[self.guessed] == self.guesses.classes.index(label)]
        return rows[np.argsort(self.guesses.confidence[rows], kind="stable")]

    def labelled_as(self, label: str) -> list[int]:
        """The newest first."""
        return [row for row, mark in reversed(self.marks.items()) if mark.label == label]

    def nearest_labelled(self, row: int) -> np.ndarray:
        return self.folder.nearest(
            row, [x for x, mark in self.marks.items() if mark.label and x != row]
        )

    def more_like(self, row: int) -> np.ndarray:
        return self.folder.nearest(row, self.left)

    def odd_ones(self) -> list[int]:
        """Labels that look wrong, and then the images that are least like anything labelled."""
        if not self.guesses:
            return []
        doubted = self.guesses.doubted.items()
        wrong = [row for row, label in doubted if self.marks.get(row, Mark(label)).label != label]
        order = np.argsort(-self.guesses.unfamiliarity[self.guessed], kind="stable")
        return [*wrong, *self.guessed[order].tolist()]
