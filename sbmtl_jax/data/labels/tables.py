"""Read a table as a spreadsheet or a person saved it."""

import csv
import dataclasses
import io
import itertools
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from sbmtl_jax.data.images.formats import format_by_name
from sbmtl_jax.data.labels import exports
from sbmtl_jax.errors import InputError

_DELIMITERS = "\t;,|"  # In a tie the earlier wins: labels hold commas more often than tabs.
_TOP_ROWS = 50  # How far down the header may be.


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclasses.dataclass(frozen=True)
class Table:
    """At least one row, each as wide as the header, all text. Unnamed columns have the name ""."""

    path: Path
    header: list[str]
    rows: list[Row]
    header_line: int = 1

    def place(self, row: Row) -> str:
        suffix = self.path.suffix.lower()
        unit = "row" if suffix in exports.WORKBOOKS else "entry" if suffix == ".json" else "line"
        return f"{unit} {row.line}"

    def error(self, row: Row, problem: str) -> InputError:
        return InputError(f"{self.path}, {self.place(row)}: {problem}.")


def column_key(name: str) -> str:
    """Makes `Image ID`, `image_id` and `imageId` the same column."""
    return re.sub(r"[\s_-]", "", clean(name).casefold())


def read_table(path: Path, header_keys: Collection[str]) -> Table:
    """Reads a table of images. A cell whose `column_key` is in `header_keys` marks the header."""
    rows = _read_rows(path)
    wide = [i for i, row in enumerate(rows[:_TOP_ROWS]) if _filled(row.cells) > 1]
    if not wide:
        raise InputError(
            f"{path} has no table; give a column of images and a column of labels, "
            "separated by commas, semicolons or tabs."
        )
    above = list(itertools.takewhile(lambda i: not _names_image(rows[i]), wide))
    known = {i: sum(column_key(cell) in header_keys for cell in rows[i].cells) for i in above}
    if above:
        if any(known.values()):
            start = max(above, key=lambda i: known[i])
        else:  # A title may spread over several cells, but seldom over as many as the header.
            start = max(above, key=lambda i: _filled(rows[i].cells))
        (line, header), rows = rows[start], rows[start + 1 :]
    else:
        # A row with a lone image name is data that lacks its label, not a title.
        start = next(i for i, row in enumerate(rows) if _names_image(row))
        line, header, rows = 0, [""] * len(rows[wide[0]].cells), rows[start:]
    # Files that were joined repeat their header.
    rows = [row for row in rows if row.cells != header]
    if not rows:
        raise InputError(f"{path} has no rows under its header; add a row for each image.")
    table = Table(path, header, rows, line)
    for row in rows:
        if len(row.cells) > len(header):
            raise table.error(
                row,
                f"{row.cells[-1]!r} is beyond the last column; name its column, "
                "or put quotes around a value that holds the separator",
            )
        row.cells.extend([""] * (len(header) - len(row.cells)))
    return table


def _read_rows(path: Path) -> list[Row]:
    """The rows that are not blank, without their trailing blank cells."""
    suffix = path.suffix.lower()
    try:
        if suffix in exports.WORKBOOKS:
            records = exports.workbook_records(path)
        else:
            read = (
                exports.json_records if suffix in (".json", *exports.JSON_LINES) else _csv_records
            )
            records = read(path, path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text; save it as "CSV UTF-8".') from error
    except OSError as error:
        raise InputError(f"Cannot open {path} ({error.strerror}); check the path.") from error
    rows = [Row(line, [clean(cell) for cell in cells]) for line, cells in records]
    for row in rows:
        while row.cells and not row.cells[-1]:
            row.cells.pop()
    return [row for row in rows if row.cells]


def _csv_records(path: Path, text: str) -> exports.Records:
    delimiter = _delimiter(text)
    # Strict parsing stops an unclosed quote from swallowing rows, but allows no space after one.
    text = re.sub(rf'" +(?=[{delimiter}\n]|\Z)', '"', text)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    records, line = [], 1
    try:
        for cells in reader:
            records.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: this is not valid CSV ({error}); check its quotation marks."
        ) from error
    return records


def _delimiter(text: str) -> str:
    """The separator that splits most lines. `csv.Sniffer` is misled by titles and blank rows."""
    lines = list(itertools.islice(filter(str.strip, io.StringIO(text)), 4 * _TOP_ROWS))
    unquoted = [re.sub(r'"[^"]*"', "x", line) for line in lines]
    return max(
        _DELIMITERS,
        key=lambda mark: sum(_filled([c.strip() for c in u.split(mark)]) > 1 for u in unquoted),
    )


def clean(cell: str) -> str:
    # Pasted text brings invisible characters, and joined files a byte-order mark.
    return unicodedata.normalize("NFC", re.sub("[\u200b\ufeff]", "", cell)).strip()


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _names_image(row: Row) -> bool:
    return any(map(format_by_name, row.cells))
