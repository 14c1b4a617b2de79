"""Read a table that gives each image its label."""

import collections
import dataclasses
import logging
import os
import re
from pathlib import Path

from sbmtl_jax.data.labels import corrections
from sbmtl_jax.data.labels.columns import (
    IMAGE_KEYS,
    LABEL_KEYS,
    VAGUE_IMAGE_KEYS,
    chosen_columns,
    find_image_column,
    matching,
    read_labels,
)
from sbmtl_jax.data.labels.exports import listed_labels
from sbmtl_jax.data.labels.folders import relative_name
from sbmtl_jax.data.labels.image_index import ImageIndex, Match
from sbmtl_jax.data.labels.tables import Row, Table, column_key, read_table
from sbmtl_jax.data.sets import ImageSet, LabelColumns, number_values, spelt_twice
from sbmtl_jax.errors import InputError

# With this share of the rows in one folder, a file found in another is likely a namesake.
_NEARLY_ALL = 0.75

log = logging.getLogger(__name__)


def read_label_file(path: str | os.PathLike, columns: LabelColumns, whole: bool = True) -> ImageSet:
    """Reads a label file and finds its images. The order of its rows does not matter.

    Unless it is the `whole` of the labels, it may have one class, or a class with no image.
    """
    path = Path(path)
    header_keys = IMAGE_KEYS | VAGUE_IMAGE_KEYS | LABEL_KEYS
    flags = (columns.image_column, columns.label_column, columns.group_column)
    table = read_table(path, header_keys | {column_key(name) for name in flags if name})
    image_column, label_column, group_column = chosen_columns(table, columns)
    predictions = corrections.holds_guesses(table, label_column)
    if image_column is None:
        image_column = find_image_column(table, taken={label_column, group_column})
    labels, guessed = read_labels(table, label_column, {image_column, group_column}), set[str]()
    labels = [one_label(table, row, label) for row, label in zip(table.rows, labels, strict=True)]
    if predictions:
        labels, guessed = corrections.without_guesses(table, labels)
    table, labels = _labelled_rows(table, labels, predictions)
    cells = column_values(table, image_column, "image name")
    check_labels(table, labels)
    groups = None if group_column is None else column_values(table, group_column, "group")

    # `sbmtl predict` writes paths from the folder that it was run in.
    elsewhere = "path" in table.header and not os.path.isfile(path.parent / cells[0])  # noqa: PTH113
    from_here = elsewhere and "unfamiliar" in table.header and os.path.isfile(cells[0])  # noqa: PTH113
    root = image_root(columns, Path() if from_here else path.parent)
    index = ImageIndex(root)
    _check_header(table, image_column, labels, index)
    images = _locate(table, cells, labels, index)
    names = [relative_name(image, root) for image in images]
    kept = first_mentions(table, names, labels, "label")
    if groups:
        first_mentions(table, names, groups, "group")
    # The order of class folders, so that both layouts of a set give the same episodes.
    kept.sort(key=lambda i: (labels[i], names[i].split("/")))
    indices, classes = number_values([*(labels[i] for i in kept), *guessed])
    data = ImageSet(
        images=[images[i] for i in kept],
        labels=indices[: len(kept)],
        classes=classes,
        names=[names[i] for i in kept],
    )
    if groups:
        numbers, group_names = number_values([groups[i] for i in kept])
        data = dataclasses.replace(data, groups=numbers, group_names=group_names)
    if whole:
        check_classes(data, str(path))
    return data


def check_classes(data: ImageSet, source: str) -> None:
    if missing := sorted(set(range(len(data.classes))) - set(data.labels.tolist())):
        raise InputError(
            f"In {source} the class {data.classes[missing[0]]!r} has only guesses, which are no "
            "labels; give your labelled images as a second --support, or clear the confidence of "
            "each row that you have checked."
        )
    if len(data.classes) == 1:
        raise InputError(f"{source} has only one class, {data.classes[0]!r}; add rows for another.")


def has_label_column(path: Path) -> bool:
    return bool(matching(read_table(path, IMAGE_KEYS | LABEL_KEYS), LABEL_KEYS, set()))


def one_label(table: Table, row: Row, cell: str) -> str:
    label, *others = listed_labels(cell) or [""]
    if others:
        raise table.error(row, f"{cell!r} is several labels; keep one, or remove the row")
    if "\n" in label:
        raise table.error(row, "the label runs over several lines; put it on one")
    # The apostrophe that keeps a spreadsheet from running a cell is no part of the label.
    return re.sub("^'(?= *[-=+@])", "", label)


def _labelled_rows(table: Table, labels: list[str], predictions: bool) -> tuple[Table, list[str]]:
    rows = [row for row, label in zip(table.rows, labels, strict=True) if label]
    if not rows:
        remedy = (
            "correct a label, or clear the confidence of a right one"
            if predictions
            else "fill some in"
        )
        what = "only guesses" if predictions else "no labels"
        raise InputError(f"{table.path} has {what}; {remedy}, or set --label_column.")
    if len(rows) < len(table.rows):
        what = "untouched guesses" if predictions else "unlabelled"
        log.info(f"{table.path}: {len(rows):,} of {len(labels):,} rows count; the rest are {what}.")
    return dataclasses.replace(table, rows=rows), list(filter(None, labels))


def image_root(columns: LabelColumns, default: Path) -> Path:
    root = Path(columns.image_folder or default).expanduser().resolve()
    if not root.is_dir():
        raise InputError(f"--image_folder={columns.image_folder} is not a folder; check the path.")
    return root


def check_labels(table: Table, labels: list[str]) -> None:
    """Refuses labels that would silently make a class which the user did not mean."""
    classes = set(labels)
    for row, label in zip(table.rows, labels, strict=True):
        parts = [part.strip() for part in re.split("[|;]", label)]
        if len(parts) > 1 and classes.intersection(parts):
            raise table.error(row, f"{label!r} is several labels; keep one, or remove the row")
    if pair := spelt_twice(labels):
        first, second = (table.rows[labels.index(label)] for label in pair)
        raise table.error(
            second,
            f"the label {pair[1]!r} differs from {pair[0]!r} on {table.place(first)} only in case, "
            "spacing or notation; spell them alike, or rename one if they are two classes",
        )


def _check_header(table: Table, column: int, labels: list[str], index: ImageIndex) -> None:
    """A first row of data whose image has no known extension looks like a header."""
    name, header = table.header[column], Row(table.header_line, table.header)
    if not name or column_key(name) in IMAGE_KEYS | VAGUE_IMAGE_KEYS or not header.line:
        return
    if index.find(name):
        raise InputError(
            f"{table.path} has the image {name!r} in place of a header; "
            "add a first row that names the columns."
        )
    # One column a class puts every label in the header, and a row of data only its own.
    has_a_label = len(set(labels) & set(table.header)) == 1
    like_a_path = re.search(r"\w[/\\]\w|\w\.\w{2,4}$", name)
    if (has_a_label or like_a_path) and not matching(table, LABEL_KEYS, set()):
        raise table.error(
            header,
            f"there is no image {name!r} under {index.root}; correct that row or, if it is the "
            "header, name its columns image and label",
        )


def _locate(table: Table, cells: list[str], labels: list[str], index: ImageIndex) -> list[Path]:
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
            first, second = (relative_name(match.path, root) for match in found[:2])
            raise table.error(
                row,
                f"{cell!r} could be {first} or {second}; "
                "write its whole path, or set --image_folder",
            )
    chosen = [found[0] for found in matches]
    if (stray := _namesake(chosen, labels)) is not None:
        raise table.error(
            table.rows[stray],
            f"there is no image {cells[stray]!r} where the other rows' are, and "
            f"{relative_name(chosen[stray].path, root)} may be another of that name; write its "
            "whole path, or correct or remove the row",
        )
    return [match.path for match in chosen]


def _namesake(matches: list[Match], labels: list[str]) -> int | None:
    """A row whose file was found only by another way than those of the rows like it."""
    by_form: dict[str, dict] = collections.defaultdict(lambda: collections.defaultdict(list))
    for i, match in enumerate(matches):
        by_form[match.form][match.detour].append(i)
    for ways in by_form.values():
        usual = ways.get(((), ()))
        if usual is None:
            # Images may be spread over folders, by class or in parts.
            usual = max(ways.values(), key=len)
            mixed = len({labels[i] for i in usual}) > 1
            if not mixed or len(usual) < _NEARLY_ALL * sum(map(len, ways.values())):
                continue
        if strays := [rows[0] for rows in ways.values() if rows is not usual]:
            return min(strays)
    return None


def first_mentions(table: Table, names: list[str], values: list[str], what: str) -> list[int]:
    """The first row of each image. Its other rows must agree with that one."""
    firsts: dict[str, int] = {}
    for i, name in enumerate(names):
        first = firsts.setdefault(name, i)
        if values[i] != values[first]:
            raise table.error(
                table.rows[i],
                f"{name} has the {what} {values[i]!r} here and {values[first]!r} on "
                f"{table.place(table.rows[first])}; keep one of them",
            )
    return list(firsts.values())


def column_values(table: Table, column: int, what: str) -> list[str]:
    for row in table.rows:
        if not row.cells[column]:
            raise table.error(row, f"the {what} is blank; fill it in or remove the row")
        if "\n" in row.cells[column]:
            raise table.error(row, f"the {what} runs over several lines; put it on one")
    return [row.cells[column] for row in table.rows]
