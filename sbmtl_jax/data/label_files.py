"""Read a CSV that gives each image its label."""

import os
import re
from pathlib import Path

from sbmtl_jax.data.folders import relative_name
from sbmtl_jax.data.formats import format_by_name
from sbmtl_jax.data.image_index import ImageIndex
from sbmtl_jax.data.sets import ImageSet, LabelColumns, number_values
from sbmtl_jax.data.tables import Row, Table, column_key, read_table
from sbmtl_jax.errors import InputError

_IMAGE_KEYS = {"file", "filename", "filepath", "path", "photo", "picture"} | {
    image + kind
    for image in ("image", "img")
    for kind in ("", "s", "file", "filename", "id", "index", "name", "path")
}
_VAGUE_IMAGE_KEYS = {"id", "name"}
_LABEL_KEYS = {"category", "class", "classname", "diagnosis", "dx", "findinglabels"}
_LABEL_KEYS |= {"label", "labels", "labelname", "species", "target"}


def read_label_file(path: str | os.PathLike, columns: LabelColumns) -> ImageSet:
    """Reads a label CSV and finds its images. The order of its rows does not matter."""
    path = Path(path)
    header_keys = _IMAGE_KEYS | _VAGUE_IMAGE_KEYS | _LABEL_KEYS
    flags = (columns.image_column, columns.label_column, columns.group_column)
    table = read_table(path, header_keys | {column_key(name) for name in flags if name})
    image_column, label_column, group_column = _chosen_columns(table, columns)
    if image_column is None:
        image_column = _image_column(table, taken={label_column, group_column})
    cells = column_values(table, image_column, "image name")
    labels = _labels(table, label_column, taken={image_column, group_column})
    _check_labels(table, labels)
    groups = None if group_column is None else column_values(table, group_column, "group")

    root = image_root(columns, path.parent)
    index = ImageIndex(root)
    _check_header(table, table.header[image_column], index)
    images = _locate(table, cells, index)
    names = [relative_name(image, root) for image in images]
    kept = first_mentions(table, names, labels, "label")
    if groups:
        first_mentions(table, names, groups, "group")
    # The order of class folders, so that both layouts of a set give the same episodes.
    kept.sort(key=lambda i: (labels[i], names[i].split("/")))
    indices, classes = number_values([labels[i] for i in kept])
    return ImageSet(
        images=[images[i] for i in kept],
        labels=indices,
        classes=classes,
        names=[names[i] for i in kept],
        groups=number_values([groups[i] for i in kept])[0] if groups else None,
    )


def image_root(columns: LabelColumns, default: Path) -> Path:
    root = Path(columns.image_folder or default).expanduser().resolve()
    if not root.is_dir():
        raise InputError(f"--image_folder={columns.image_folder} is not a folder; check the path.")
    return root


def _chosen_columns(table: Table, columns: LabelColumns) -> list[int | None]:
    """The image, label and group columns, where a flag names them."""
    chosen: dict[str, int | None] = {}
    for flag in ("image_column", "label_column", "group_column"):
        name = getattr(columns, flag)
        column = named_column(table, flag, name) if name else None
        for other, taken in chosen.items():
            if column is not None and column == taken:
                raise InputError(f"--{other} and --{flag} name the same column; change one.")
        chosen[flag] = column
    return list(chosen.values())


def named_column(table: Table, flag: str, name: str) -> int:
    found = _matching(table, {column_key(name)}, taken=set())
    if len(found) > 1:
        raise InputError(f"{table.path} has {len(found)} columns named {name!r}; rename one.")
    if found:
        return found[0]
    if name.isdecimal() and 1 <= int(name) <= len(table.header):
        return int(name) - 1
    raise InputError(f"{table.path} has no column {name!r}; set --{flag} to {_choices(table)}.")


def _image_column(table: Table, taken: set[int | None]) -> int:
    first = table.rows[0].cells
    files = [i for i, cell in enumerate(first) if i not in taken and format_by_name(cell)]
    named = _matching(table, _IMAGE_KEYS, taken)
    found = [i for i in named if i in files] or named or files
    found = found or _matching(table, _VAGUE_IMAGE_KEYS, taken)
    if len(found) != 1:
        raise InputError(
            f"Cannot tell which column of {table.path} names the images; "
            f"set --image_column to {_choices(table, found)}."
        )
    return found[0]


def _labels(table: Table, column: int | None, taken: set[int | None]) -> list[str]:
    if column is not None:
        return column_values(table, column, "label")
    # Under a header, a column with no name is a spreadsheet's or a data frame's row numbers.
    named = any(table.header)
    others = [i for i, name in enumerate(table.header) if i not in taken and (name or not named)]
    others = [i for i in others if named or any(row.cells[i] for row in table.rows)]
    known = _matching(table, _LABEL_KEYS, taken)
    found = known or others
    if len(found) == 1:
        return column_values(table, found[0], "label")
    marks = [_mark(row.cells[i]) for row in table.rows for i in others]
    if named and not known and marks.count(None) < len(marks) / 2:
        return [one_hot_label(table, row, others) for row in table.rows]
    raise InputError(
        f"Cannot tell which column of {table.path} holds the labels; "
        f"set --label_column to {_choices(table, found)}."
    )


def _mark(cell: str) -> bool | None:
    """Reads a cell of a table with one column a class. None if it is neither 0 nor 1."""
    try:
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    except ValueError:
        return {"": False, "false": False, "true": True}.get(cell.lower())


def one_hot_label(table: Table, row: Row, columns: list[int]) -> str:
    marked = []
    for i in columns:
        if (mark := _mark(row.cells[i])) is None:
            raise table.error(
                row,
                f"{row.cells[i]!r} under {table.header[i]!r} is neither 0 nor 1; "
                "keep only one 0-or-1 column a class, or set --label_column",
            )
        if mark:
            marked.append(table.header[i])
    if len(marked) != 1:
        raise table.error(
            row,
            f"the row marks {' and '.join(map(repr, marked)) or 'no class'}; "
            "mark exactly one class, or set --label_column",
        )
    return marked[0]


def _check_labels(table: Table, labels: list[str]) -> None:
    """Refuses labels that would silently make a class which the user did not mean."""
    classes = set(labels)
    if len(classes) == 1:
        raise InputError(f"{table.path} has only one class, {labels[0]!r}; add rows for another.")
    spellings: dict[str, tuple[str, int]] = {}
    for row, label in zip(table.rows, labels, strict=True):
        parts = [part.strip() for part in re.split("[|;]", label)]
        if len(parts) > 1 and classes.intersection(parts):
            raise table.error(row, f"{label!r} is several labels; keep one, or remove the row")
        first, line = spellings.setdefault(" ".join(label.casefold().split()), (label, row.line))
        if first != label:
            raise table.error(
                row,
                f"the label {label!r} differs from {first!r} on line {line} only in case or "
                "spacing; spell them alike, or rename one if they are two classes",
            )


def _check_header(table: Table, name: str, index: ImageIndex) -> None:
    """Without extensions, a first row of data looks like a header, and would be lost."""
    if name and column_key(name) not in _IMAGE_KEYS | _VAGUE_IMAGE_KEYS and index.find(name):
        raise InputError(
            f"{table.path} has the image {name!r} in place of a header; "
            "add a first row that names the columns."
        )


def _locate(table: Table, cells: list[str], index: ImageIndex) -> list[Path]:
    root = index.root
    matches = [index.find(cell) for cell in cells]
    for row, cell, found in zip(table.rows, cells, matches, strict=True):
        if not found:
            raise table.error(
                row,
                f"there is no image {cell!r} under {root} ({matches.count([])} of {len(cells)} "
                "are missing); set --image_folder, or correct or remove those rows",
            )
        if len(found) > 1:
            first, second = (relative_name(path, root) for path in found[:2])
            raise table.error(
                row,
                f"{cell!r} could be {first} or {second}; "
                "write its whole path, or set --image_folder",
            )
    return [found[0] for found in matches]


def first_mentions(table: Table, names: list[str], values: list[str], what: str) -> list[int]:
    """The first row of each image. Its other rows must agree with that one."""
    firsts: dict[str, int] = {}
    for i, name in enumerate(names):
        first = firsts.setdefault(name, i)
        if values[i] != values[first]:
            raise table.error(
                table.rows[i],
                f"{name} has the {what} {values[i]!r} here and {values[first]!r} on line "
                f"{table.rows[first].line}; keep one of them",
            )
    return list(firsts.values())


def column_values(table: Table, column: int, what: str) -> list[str]:
    for row in table.rows:
        if not row.cells[column]:
            raise table.error(row, f"the {what} is blank; fill it in or remove the row")
        if "\n" in row.cells[column]:
            raise table.error(row, f"the {what} runs over several lines; put it on one")
    return [row.cells[column] for row in table.rows]


def _matching(table: Table, keys: set[str], taken: set[int | None]) -> list[int]:
    return [i for i, name in enumerate(table.header) if i not in taken and column_key(name) in keys]


def _choices(table: Table, among: list[int] | None = None) -> str:
    columns = among or range(len(table.header))
    names = [repr(table.header[i]) if table.header[i] else str(i + 1) for i in columns]
    return "one of " + ", ".join(names[:20]) + (" and so on" if len(names) > 20 else "")
