"""The predictions as a CSV, and the quality of a classifier as text."""

import contextlib
import csv
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from sbmtl_jax.runtime.files import replacing

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_SHOWN = 20


def _as_text(cell: str, prefix: str = "'") -> str:
    """Keeps a spreadsheet from running a cell. A plain number such as -1 is no formula."""
    formula = cell.lstrip(" ").startswith(_FORMULA_STARTS) and not re.fullmatch(r"-[\d.]+", cell)
    return prefix + cell if formula else cell


def holds_predictions(path: Path) -> bool:
    """Whether it is a table as we write it, and so holds none of the user's own work.

    A spreadsheet saves the header without quotes, and a corrected label is not the likeliest.
    """
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        if not file.readline(2**24).startswith('"path","label","confidence","p_'):
            return False
        file.seek(0)
        rows = csv.reader(file)
        header = next(rows)
        columns = {_as_text(name.removeprefix("p_")): i for i, name in enumerate(header[3:-2], 3)}
        # The confidence is the label's probability. An unreadable image has neither.
        return header[-1] == "error" and all(
            len(row) == len(header) and row[2] == row[columns.get(row[1], 1)] for row in rows
        )


class PredictionTable:
    def __init__(self, write: Callable[[list], object], classes: Sequence[str]) -> None:
        self._write, self._classes = write, classes
        write(["path", "label", "confidence", *(f"p_{c}" for c in classes), "unfamiliar", "error"])

    def add(self, path: str, probabilities: np.ndarray, unfamiliar: bool | None) -> None:
        numbers = probabilities.astype(float).round(6).tolist()
        label = _as_text(self._classes[int(probabilities.argmax())])
        flag = "" if unfamiliar is None else int(unfamiliar)
        self._write([_as_text(path, "./"), label, max(numbers), *numbers, flag, ""])

    def add_unreadable(self, path: str, reason: str) -> None:
        self._write([_as_text(path, "./"), *[""] * (len(self._classes) + 3), _as_text(reason)])


@contextlib.contextmanager
def prediction_table(path: Path, classes: Sequence[str]) -> Iterator[PredictionTable]:
    """The file appears only once it is whole."""
    with (
        replacing(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield PredictionTable(csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerow, classes)


def quality_text(quality: dict) -> str:
    if quality["balanced_accuracy"] is None:
        lines = [
            "Accuracy cannot be estimated where a class has one image or group, and with one in "
            "every class no image is flagged as unfamiliar; label a second of each."
        ]
    else:
        lines = [
            f"Balanced accuracy: {quality['balanced_accuracy']:.1f}% "
            f"({quality['folds']}-fold cross-validation on the labelled images)"
        ]
        if left_out := sum(row["recall"] is None for row in quality["classes"]):
            lines.append(
                f"That leaves out {left_out} of {len(quality['classes'])} classes, which have one "
                "image or group and may do much worse; label a second of each."
            )
        lines.append("recall  precision  images  class")
        weakest_first = sorted(quality["classes"], key=lambda row: row["recall"] or 0)
        lines += [
            f"{_percent(row['recall']):>6}  {_percent(row['precision']):>9}  {row['images']:6}  "
            f"{_printable(row['name'])}"
            for row in weakest_first
        ]
    doubts = [
        f"Likely mislabelled: {image['name']} is labelled {image['label']!r} and looks like "
        f"{image['suggested']!r} ({image['confidence']:.0%})"
        for image in quality["mislabelled"]
    ]
    conflicts = [
        f"One image in several classes: {', '.join(conflict['names'])}"
        for conflict in quality["conflicts"]
    ]
    for notes in (conflicts, doubts):
        lines += map(_printable, notes[:_SHOWN])
        lines += [f"... and {len(notes) - _SHOWN} more"] * (len(notes) > _SHOWN)
    return "\n".join(lines)


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}%"


def _printable(text: str) -> str:
    """A name must not send commands to a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
