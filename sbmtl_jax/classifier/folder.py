"""Labelling files, resumably."""

import os
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sbmtl_jax.classifier.answer import Answer
from sbmtl_jax.classifier.audit import Audit
from sbmtl_jax.classifier.journal import Journal
from sbmtl_jax.data.images.loading import UnreadableImage
from sbmtl_jax.files import fingerprint, stamp
from sbmtl_jax.progress import progress

if TYPE_CHECKING:  # A wrong flag is refused before JAX is imported.
    from sbmtl_jax.classifier.estimator import FewShotClassifier

_SECONDS_BETWEEN_COMMITS = 2


class Prediction(NamedTuple):
    """What is written of one file. An image that a person labelled keeps that label."""

    path: str
    label: str
    confidence: float
    probabilities: np.ndarray
    unfamiliarity: float
    unfamiliar: bool | None
    labelled: bool
    accepted: bool = True

    @classmethod
    def of(
        cls,
        path: str,
        answer: Answer,
        classes: Sequence[str],
        threshold: float | None,
        given: str | None = None,
    ) -> "Prediction":
        chances, unfamiliarity, known = answer
        given = given if known is None else classes[known]
        unfamiliar = None if threshold is None else given is None and unfamiliarity > threshold
        if given is None:
            label, confidence = classes[int(chances.argmax())], float(chances.max())
        else:
            label, confidence, chances = given, 1.0, np.array([x == given for x in classes], float)
        return cls(path, label, confidence, chances, unfamiliarity, unfamiliar, given is not None)


class LabelledFiles:
    """Making one labels the files that the journal lacks. It then reads the answers from there.

    Args:
        audited: by real path, a person's labels of a random sample, which the fit did not see.
    """

    def __init__(
        self,
        classifier: "FewShotClassifier",
        paths: Sequence[str],
        journal: Journal,
        audited: dict[str, str],
    ) -> None:
        self.classes, self._threshold = list(map(str, classifier.classes_)), classifier.threshold_
        self._paths, self._journal, self._audited = paths, journal, audited
        stamps = list(map(stamp, paths))
        # An answer is kept only for the same classifier, file and, if they matter, neighbours.
        run = fingerprint(classifier.fingerprint(), classifier.transductive and stamps)
        self._keys, self._unreadable = [run + x for x in stamps], dict[int, UnreadableImage]()
        done = {position for position, key in enumerate(self._keys) if key in journal}
        committed = time.monotonic()
        with progress("labelling", len(paths), len(done)) as advance:
            for position, outcome in classifier.stream(paths, done):
                if isinstance(outcome, UnreadableImage):
                    self._unreadable[position] = outcome
                else:
                    if stamp(paths[position]) != stamps[position]:  # No later run may take it up.
                        self._keys[position] = uuid.uuid4().hex
                    journal.put(self._keys[position], outcome)
                if time.monotonic() - committed > _SECONDS_BETWEEN_COMMITS:
                    journal.commit()
                    committed = time.monotonic()
                advance(position not in done)

    def predictions(self, least: float = 0.0) -> Iterator[Prediction | UnreadableImage]:
        """In order. A guess is accepted from the confidence `least`."""
        for path, outcome, given in self._outcomes():
            if isinstance(outcome, UnreadableImage):
                yield UnreadableImage(path, outcome.reason)
            else:
                found = Prediction.of(path, outcome, self.classes, self._threshold, given)
                yield found._replace(accepted=found.labelled or found.confidence >= least)

    def audit(self) -> Audit:
        checked, right, others = list[float](), list[bool](), list[float]()
        for _, outcome, given in self._outcomes():
            if isinstance(outcome, UnreadableImage) or outcome.label is not None:
                continue
            (others if given is None else checked).append(outcome.probabilities.max())
            if given is not None:
                right.append(self.classes[outcome.probabilities.argmax()] == given)
        return Audit(np.array(checked), np.array(right, bool), np.array(others))

    def _outcomes(self) -> Iterator[tuple[str, Answer | UnreadableImage, str | None]]:
        for position, path in enumerate(self._paths):
            given = self._audited.get(os.path.realpath(path)) if self._audited else None
            yield path, self._journal.get(self._keys[position]) or self._unreadable[position], given
