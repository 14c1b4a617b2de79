"""A table from `sbmtl predict`, read as labels: only a person's rows count, not its guesses."""

import contextlib

from sbmtl_jax.data.labels.tables import Row, Table
from sbmtl_jax.data.sets import spelling
from sbmtl_jax.errors import InputError


def holds_guesses(table: Table, label_column: int | None) -> bool:
    """Whether that column of labels is the one that `sbmtl predict` filled."""
    names = set(table.header)
    ours = "unfamiliar" in names or any(name.startswith("p_") for name in names)
    chosen = "label" if label_column is None else table.header[label_column]
    return chosen == "label" and {"path", "label", "confidence"} <= names and ours


def without_guesses(table: Table, labels: list[str]) -> tuple[list[str], set[str]]:
    """Returns the labels with every untouched guess blank, and the classes of those guesses.

    A row is a person's if its label is not the likeliest class, its confidence is blank, or it
    was labelled already.
    """
    columns = {name[2:]: i for i, name in enumerate(table.header) if name.startswith("p_")}
    confidence = table.header.index("confidence")
    if not columns and any(row.cells[confidence] for row in table.rows):
        raise InputError(
            f"{table.path} holds predictions, and without its p_ columns your corrections cannot "
            "be told from its guesses; if you have checked every row, delete the confidence column."
        )
    respelt = {_as_a_spreadsheet_would(name): name for name in columns}
    kept, guessed = [], set()
    for row, label in zip(table.rows, labels, strict=True):
        if label not in columns:
            label = respelt.get(_as_a_spreadsheet_would(label), label)
        untouched = label in columns and _number(table, row, confidence) is not None
        if "labelled" in table.header and _number(table, row, table.header.index("labelled")):
            untouched = False
        if untouched:
            chances = {name: _number(table, row, i) or 0 for name, i in columns.items()}
            untouched = chances[label] == max(chances.values())
        if untouched:
            guessed.add(label)
        kept.append("" if untouched else label)
    return kept, guessed


def _as_a_spreadsheet_would(label: str) -> str:
    """A spreadsheet saves `007` as `7` and `true` as `TRUE`, and that is no correction."""
    with contextlib.suppress(ValueError):
        return repr(float(label.replace(",", ".")))
    return spelling(label)


def _number(table: Table, row: Row, column: int) -> float | None:
    cell = row.cells[column]
    try:
        return float(cell.replace(",", ".").rstrip("% ")) if cell else None
    except ValueError:
        raise table.error(row, f"{cell!r} under {table.header[column]!r} is no number") from None
