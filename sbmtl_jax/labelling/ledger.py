"""A person's labels, in a plain CSV that is whole on disk after every change."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sbmtl_jax import files
from sbmtl_jax.data.labels.folders import portable
from sbmtl_jax.data.labels.label_files import check_labels, first_mentions, one_label
from sbmtl_jax.data.labels.tables import clean, read_table
from sbmtl_jax.data.sets import spelling
from sbmtl_jax.errors import InputError
from sbmtl_jax.outputs import as_text

COLUMNS = ("path", "label", "how", "waiting_label")
_CHOSEN, _AUDIT = "chosen", "audit"
_LONGEST_CLASS = 100


class Mark(NamedTuple):
    """What a person said of an image. With no label, they skipped it."""

    label: str
    audit: bool = False


Changes = dict[str, Mark | None]


def cell_for(image: Path, table: Path) -> str:
    """What a table at that place calls an image: the way from its own folder."""
    return portable(Path(os.path.relpath(image, table.resolve().parent)).as_posix())


def can_be_named(cell: str) -> bool:
    """Whether a label file that holds this name finds the file again."""
    return cell == clean(cell) and not re.search(r"[\\\r\n]", cell)


def class_name(typed: str, classes: Iterable[str]) -> str:
    """One that a label file gives back as it is. Another spelling of a class is that class."""
    name = clean(typed)
    controls = any(unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") for c in name)
    if controls or not 0 < len(name) <= _LONGEST_CLASS or re.search(r"[|;]|^['\[{]", name):
        raise InputError(
            f"A class's name is one line of up to {_LONGEST_CLASS} characters, with no | or ; in "
            "it and no ', [ or { at its start."
        )
    return next((known for known in classes if spelling(known) == spelling(name)), name)


class Ledger:
    """It follows edits that are made to the file by hand.

    Attributes:
        marks: by `cell_for` each image, the oldest first.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.marks = path.resolve(), dict[str, Mark]()
        self._absent: set[str] = set()
        self._stamp: str | None = None
        self.refresh()

    def refresh(self) -> None:
        """If the file is gone, the next change writes it again."""
        if self.path.exists() and (stamp := files.stamp(self.path)) != self._stamp:
            self._read()
            self._stamp = stamp

    def change(self, changes: Changes) -> Changes:
        """Returns what would undo it. None takes a mark away."""
        before = {name: self.marks.get(name) for name in changes}
        self._write({name: x for name, x in (self.marks | changes).items() if x}, self._absent)
        return before

    def set_absent(self, names: set[str]) -> None:
        """The labels of these images wait in another column, so that --support takes the rest."""
        if names != self._absent:
            self._write(self.marks, names)

    def _read(self) -> None:
        marks, absent = {}, set()
        if self.path.read_bytes().split() not in ([], [",".join(COLUMNS).encode()]):
            table = read_table(self.path, COLUMNS)
            header = tuple(name.casefold() for name in table.header)
            if table.header_line != 1 or header not in (COLUMNS[:2], COLUMNS):
                raise InputError(
                    f"{self.path} is not a table from sbmtl label or suggest, and writing it would "
                    f"lose what else it holds; give it the columns {','.join(COLUMNS)}, or choose "
                    "another --out."
                )
            cells = [(*row.cells, "", "")[:4] for row in table.rows]
            names = [name.removeprefix("./") for name, *_ in cells]
            rows = zip(table.rows, cells, strict=True)
            labels = [one_label(table, row, x[1] or x[3]) for row, x in rows]
            check_labels(table, labels)
            for i in first_mentions(table, names, labels, "label"):
                if labels[i] or cells[i][2]:
                    marks[names[i]] = Mark(labels[i], cells[i][2] == _AUDIT)
                if cells[i][3] and not cells[i][1]:
                    absent.add(names[i])
        self.marks, self._absent = marks, absent

    def _write(self, marks: dict[str, Mark], absent: set[str]) -> None:
        rows = [COLUMNS]
        for name, (label, audit) in marks.items():
            now, later = ("", as_text(label)) if name in absent else (as_text(label), "")
            rows.append((as_text(name, "./"), now, _AUDIT if audit else _CHOSEN, later))
        with (
            files.replacing(self.path) as temporary,
            temporary.open("w", encoding="utf-8", newline="") as file,
        ):
            csv.writer(file).writerows(rows)
        self.marks, self._absent, self._stamp = marks, absent, files.stamp(self.path)
