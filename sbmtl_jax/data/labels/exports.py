"""Workbooks, JSON Lines and Label Studio's exports, as numbered rows of text."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from sbmtl_jax.data.images.formats import format_by_name
from sbmtl_jax.errors import InputError

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
JSON_LINES = (".jsonl", ".ndjson")
Records = list[tuple[int, list[str]]]


def workbook_records(path: Path) -> Records:
    """Of the one sheet that is filled or, among several, of the one that names images."""
    import python_calamine as calamine

    try:
        with calamine.CalamineWorkbook.from_path(path) as book:
            merged = path.suffix.lower() != ".ods"  # Calamine cannot tell them there.
            sheets = {
                sheet.name: _sheet_rows(
                    book.get_sheet_by_name(sheet.name, load_merged_cells=merged)
                )
                for sheet in book.sheets_metadata
                if sheet.typ == calamine.SheetTypeEnum.WorkSheet
                and sheet.visible == calamine.SheetVisibleEnum.Visible
            }
    except calamine.CalamineError as error:
        raise InputError(f"{path} is damaged or locked ({error}); save it again.") from error
    filled = [name for name, rows in sheets.items() if rows]
    found = [
        n for n in filled if any(format_by_name(x) for row in sheets[n] for x in row)
    ] or filled
    if len(found) > 1:
        raise InputError(
            f"{path} has several sheets that may hold the labels ({', '.join(found)}); keep one."
        )
    return list(enumerate(sheets[found[0]], 1)) if found else []


def _sheet_rows(sheet: Any) -> list[list[str]]:
    rows = sheet.to_python(skip_empty_area=False)
    # A label that is merged down a column belongs to each of its rows.
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[column : column + 1] = rows[top][column : column + 1]
    # A sheet keeps every number as a float.
    return [
        [str(int(x) if isinstance(x, float) and x.is_integer() else x) for x in r] for r in rows
    ]


def json_records(path: Path, text: str) -> Records:
    """A header of the objects' keys, then their values: by line, or by place in a list."""
    number = 0
    try:
        if path.suffix.lower() in JSON_LINES:
            entries = {}
            for number, line in enumerate(text.split("\n"), 1):
                if line.strip():
                    entries[number] = json.loads(line)
        else:
            whole = json.loads(text)
            entries = dict(enumerate(whole if isinstance(whole, list) else [None], 1))
        objects = [(n, flat) for n, entry in entries.items() for flat in _flattened(entry)]
    except (RecursionError, ValueError) as error:
        line_number = number or getattr(error, "lineno", 1)
        raise InputError(f"{path}, line {line_number}: this is not valid JSON; mend it.") from error
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is neither a list of objects nor a Label Studio export; give one object an "
            'image, such as {"file_name": "a.png", "label": "cat"}.'
        ) from error
    header = list(dict.fromkeys(key for _, flat in objects for key in flat))
    return [(0, header), *((n, [_text(flat.get(key)) for key in header]) for n, flat in objects)]


def _flattened(entry: dict) -> Iterator[dict]:
    """A Label Studio task gives a row for each annotation. Its predictions are no labels."""
    if not (isinstance(entry.get("data"), dict) and "annotations" in entry):
        yield entry
        return
    for annotation in [a for a in entry["annotations"] if not a.get("was_cancelled")] or [{}]:
        choices = {
            result["from_name"]: result["value"]["choices"]
            for result in annotation.get("result", ())
            if result["type"] == "choices"
        }
        yield {**entry["data"], "annotation_id": annotation.get("id"), **choices}


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def listed_labels(cell: str) -> list[str]:
    """The labels in a cell, which an export may write as `["a"]` or `{"choices": ["a", "b"]}`."""
    try:
        if found := re.fullmatch(r'(?:\{"choices": ?)?(\[.*\])\}?', cell):
            return [_text(label).strip() for label in json.loads(found[1])]
    except (RecursionError, ValueError):
        pass  # Only a name in brackets.
    return [cell]


def names_behind(cell: str) -> list[str]:
    """The file names that an address may stand for, the likeliest first."""
    if found := re.fullmatch(r"(?:\w+://[^/]+)?/data/local-files/\?d=(.+)", cell):
        return [unquote(found[1])]
    # Label Studio puts eight random digits before the name of an upload.
    if found := re.fullmatch(r".*\bupload/\d+/([0-9a-f]{8}-([^/]+))", cell):
        return [unquote(found[1]), unquote(found[2])]
    if found := re.fullmatch(r"\w\w+://[^/]*(/[^?]+)(\?.*)?", cell):
        return [unquote(found[1])]
    return [cell]
