"""Scores a fitted classifier on a labelled test set."""

import collections
import dataclasses

import numpy as np

from sbmtl_jax.classifier.answer import Answer
from sbmtl_jax.classifier.estimator import FewShotClassifier
from sbmtl_jax.classifier.examples import keys
from sbmtl_jax.classifier.inputs import refuse_respelt
from sbmtl_jax.config import RESULTS_FORMAT
from sbmtl_jax.data.frames import Frames, changed
from sbmtl_jax.data.near_copies import Likeness, features_of
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.errors import InputError
from sbmtl_jax.evaluation import metrics
from sbmtl_jax.evaluation.copies import drop_exact_copies
from sbmtl_jax.evaluation.results import describe_setup
from sbmtl_jax.files import shareable
from sbmtl_jax.progress import progress

_MISTAKES, _CHECKED_FOR_COPIES = 24, 1000


def evaluate_classifier(classifier: FewShotClassifier, data: ImageSet, name: str = "data") -> dict:
    """Returns `results.json`. Images that it was fitted on are left out, and copies count once.

    An image of a class that the classifier lacks counts as a mistake.
    """
    known, labeller = [str(label) for label in classifier.classes_], classifier.labeller_
    refuse_respelt(known, data.classes)
    if not set(known) & set(data.classes):
        raise InputError(
            f"{name} has none of the classifier's classes, such as {known[0]!r}; check --data."
        )
    # With no window of its own, a classifier scales each deep image alone.
    levels = classifier.query_levels
    levels = dataclasses.replace(levels, window=levels.window or "each")
    frames = Frames(dataclasses.replace(data, levels=levels), labeller.model.pipeline.frame_size)
    places, fitted_on = drop_exact_copies(frames).places, set(keys(labeller.digests))
    fresh = [row for row in range(len(places)) if frames.digests[row] not in fitted_on]
    if not fresh:
        raise InputError(f"The classifier was fitted on every image of {name}; give other images.")
    frames.keep(fresh)

    classes = known + [label for label in data.classes if label not in known]
    truths = np.array([classes.index(label) for label in data.classes])[frames.data.labels]
    probabilities = _probabilities(classifier, frames)
    guesses, confidences = probabilities.argmax(axis=1), probabilities.max(axis=1)
    wrong = np.flatnonzero(guesses != truths)
    setup = describe_setup(labeller.model, data, name)
    return {
        "format": RESULTS_FORMAT,
        "kind": "classifier",
        "images": len(truths),
        "accuracy": 100 * float(np.mean(guesses == truths)),
        "interval": metrics.wilson_interval(len(truths) - len(wrong), len(truths)),
        **metrics.by_class(truths, guesses, classes),
        "unknown_classes": classes[len(known) :],
        "calibration_error": metrics.calibration_error(confidences, guesses == truths),
        "fitted_on": len(places) - len(fresh) if fitted_on else None,
        "copies": {"exact": len(data) - len(places), **_near_the_labelled(classifier, frames)},
        "confusion": _confusion(truths, guesses),
        "mistakes": [
            {
                "image": int(places[fresh[i]]),
                "name": shareable(frames.data.names[i], parts=2),
                "label": classes[truths[i]],
                "predicted": classes[guesses[i]],
                "confidence": float(confidences[i]),
            }
            for i in wrong[np.argsort(-confidences[wrong], kind="stable")][:_MISTAKES]
        ],
        "config": {
            "model": classifier.model_name_,
            "transductive": classifier.transductive,
            **dataclasses.asdict(levels),
        },
        **setup,
        "data": {**setup["data"], "classes": classes},
    }


def _probabilities(classifier: FewShotClassifier, frames: Frames) -> np.ndarray:
    rows = np.zeros((len(frames.data), len(classifier.classes_)), np.float32)
    with progress("labelling", len(rows)) as advance:
        for position, outcome in classifier.stream(iter(frames.data.images)):
            if not isinstance(outcome, Answer):
                raise changed(frames.data.names[position])
            rows[position] = outcome.probabilities
            advance(1)
    return rows


def _confusion(truths: np.ndarray, guesses: np.ndarray) -> list[list[int]]:
    counts = collections.Counter(zip(truths.tolist(), guesses.tolist(), strict=True))
    return [[*pair, count] for pair, count in sorted(counts.items())]


def _near_the_labelled(classifier: FewShotClassifier, frames: Frames) -> dict:
    """How many of a sample of the test images seem to be near copies of labelled ones."""
    if (examples := classifier.examples_) is None:
        return {"near": 0, "checked": 0}
    rows = np.unique(np.linspace(0, len(frames.data) - 1, _CHECKED_FOR_COPIES).astype(int)).tolist()
    thumbnails = [*examples.thumbnails, *(frames.thumbnails[row] for row in rows)]
    chunks = [examples.embedding, *classifier.labeller_.embedder.embed_many(frames, rows)]
    known = np.array([str(label) for label in classifier.classes_])[examples.labels]
    labels = np.concatenate([known, np.array(frames.data.classes)[frames.data.labels[rows]]])
    likeness = Likeness(features_of(chunks, thumbnails), thumbnails, labels)
    found = likeness.among_the_first(len(known))
    return {"near": sum(j is not None for j in found.values()), "checked": len(found)}
