"""The predictions as a CSV, and the quality of a classifier as text."""

import csv
from collections.abc import Sequence
from typing import TextIO

import numpy as np

from sbmtl_jax.classifier.audit import Audit
from sbmtl_jax.classifier.folder import Prediction
from sbmtl_jax.outputs import as_text

_SHOWN = 20


class PredictionTable:
    """If it `accepts`, a last column says which rows may be trusted."""

    def __init__(self, file: TextIO, classes: Sequence[str], accepts: bool = False) -> None:
        self._write = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerow
        self._header = ["path", "label", "confidence", *(f"p_{name}" for name in classes)]
        self._header += ["unfamiliar", "error", "unfamiliarity", "labelled"]
        self._header += ["accepted"] if accepts else []
        self._write(self._header)

    def add(self, x: Prediction) -> None:
        numbers = np.r_[x.confidence, x.probabilities.astype(float)].round(6).tolist()
        flag = "" if x.unfamiliar is None else int(x.unfamiliar)
        cells = [as_text(x.path, "./"), as_text(x.label), *numbers, flag, ""]
        cells += [round(x.unfamiliarity, 4), int(x.labelled), int(x.accepted)]
        self._write(cells[: len(self._header)])

    def add_unreadable(self, path: str, reason: str) -> None:
        cells = {"path": as_text(path, "./"), "error": as_text(reason)}
        self._write([cells.get(column, "") for column in self._header])


def audit_text(audit: Audit, precision: float | None, least: float) -> str:
    (low, high), count = audit.errors(), len(audit.others)
    text = (
        f"Audit: {(~audit.right).sum():,} of {len(audit.right):,} random guesses are wrong, so "
        f"{low:,} to {high:,} of the other {count:,} are ({low / max(count, 1):.1%} to "
        f"{high / max(count, 1):.1%}, 95% interval)"
    )
    if precision is None:
        return text
    if not np.isfinite(least):
        return (
            f"{text}\nNo guess is accepted: the audit cannot show that any are "
            f"{100 * precision:g}% right; audit or label more images."
        )
    return (
        f"{text}\nAccepted: the {(audit.others >= least).sum():,} guesses with a confidence of "
        f"{least:.6f} or more, which are at least {100 * precision:g}% right"
    )


def expectation_text(expected: float, images: int) -> str:
    return (
        f"Expected accuracy on this folder: {expected:.0f}% (the mean confidence on its {images:,} "
        "unlabelled images, if each is of one of your classes)"
    )


def quality_text(quality: dict) -> str:
    if quality["balanced_accuracy"] is None:
        lines = [
            "Accuracy cannot be estimated where a class has one image, group or set of near "
            "copies, and with one in every class no image is flagged as unfamiliar; label a second "
            "of each."
        ]
    else:
        lines = [
            f"Balanced accuracy: {quality['balanced_accuracy']:.1f}% "
            f"({quality['folds']}-fold cross-validation on the labelled images; it reads low if "
            "you chose hard ones)"
        ]
        if left_out := sum(row["recall"] is None for row in quality["classes"]):
            lines.append(
                f"That leaves out {left_out} of {len(quality['classes'])} classes, which have one "
                "image, group or set of near copies and may do much worse; label a second of each."
            )
        lines += _class_lines(quality["classes"])
    doubts = [
        f"Likely mislabelled: {image['name']} is labelled {image['label']!r} and looks like "
        f"{image['suggested']!r} ({image['confidence']:.0%})"
        for image in quality["mislabelled"]
    ]
    conflicts = [
        f"One image in several classes: {', '.join(conflict['names'])}"
        for conflict in quality["conflicts"]
    ]
    copies = [
        f"Near copies, kept in one fold: {', '.join(names[:4])}"
        + (f" and {len(names) - 4} more" if names[4:] else "")
        for names in quality["near_copies"]
    ]
    for notes in (conflicts, doubts, copies):
        lines += map(_printable, notes[:_SHOWN])
        if notes[_SHOWN:]:
            lines.append(f"... and {len(notes) - _SHOWN} more")
    return "\n".join(lines)


def score_text(results: dict) -> str:
    """Of a saved classifier on a test set."""
    low, high = results["interval"]
    headline = (
        f"{results['accuracy']:.2f}% (95% interval {low:.2f} to {high:.2f}) on "
        f"{results['images']:,} images of {results['data']['name']}; "
        + " and ".join(results["model"]["encoders"])
    )
    lines = [headline, *score_notes(results)]
    return "\n".join([*map(_printable, lines), *_class_lines(results["classes"])])


def score_notes(results: dict) -> list[str]:
    fitted_on, copies = results["fitted_on"], results["copies"]
    notes = [
        "This classifier does not record its images, so any of them here flatter it; fit it again."
        if fitted_on is None
        else f"Left out: {fitted_on:,} images that the classifier was fitted on."
    ]
    if copies["exact"]:
        notes.append(f"Left out: {copies['exact']:,} exact copies of other images here.")
    if copies["near"]:
        notes.append(
            f"{copies['near']:,} of the {copies['checked']:,} images checked seem to be near "
            "copies of labelled ones, and flatter the accuracy."
        )
    if unknown := results["unknown_classes"]:
        more = f" and {len(unknown) - _SHOWN} more" if unknown[_SHOWN:] else ""
        notes.append(
            f"Counted as mistakes, since it lacks their class: {', '.join(unknown[:_SHOWN])}{more}."
        )
    return notes


def weakest_first(classes: list[dict]) -> list[dict]:
    return sorted(classes, key=lambda row: (row["recall"] is None, row["recall"]))


def _class_lines(classes: list[dict]) -> list[str]:
    return ["recall  precision  images  class"] + [
        f"{_percent(row['recall']):>6}  {_percent(row['precision']):>9}  {row['images']:6}  "
        f"{_printable(row['name'])}"
        for row in weakest_first(classes)
    ]


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}%"


def _printable(text: str) -> str:
    """A name must not send commands to a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
