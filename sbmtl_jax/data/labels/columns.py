"""Which columns of a table hold the images, the labels and the groups."""

from sbmtl_jax.data.images.formats import format_by_name
from sbmtl_jax.data.labels.tables import Row, Table, column_key
from sbmtl_jax.data.sets import LabelColumns
from sbmtl_jax.errors import InputError

IMAGE_KEYS = {"file", "filename", "filepath", "path", "photo", "picture"} | {
    image + kind
    for image in ("image", "img")
    for kind in ("", "s", "file", "filename", "id", "index", "name", "path")
}
VAGUE_IMAGE_KEYS = {"id", "name"}
LABEL_KEYS = {"category", "choice", "class", "classname", "diagnosis", "dx", "findinglabels"}
LABEL_KEYS |= {"label", "labels", "labelname", "species", "target"}
_LABEL_STUDIO_KEYS = {"annotationid", "annotator", "createdat", "id", "leadtime", "updatedat"}


def chosen_columns(table: Table, columns: LabelColumns) -> list[int | None]:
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
    found = matching(table, {column_key(name)}, taken=set())
    if len(found) > 1:
        raise InputError(f"{table.path} has {len(found)} columns named {name!r}; rename one.")
    if found:
        return found[0]
    if name.isdecimal() and 1 <= int(name) <= len(table.header):
        return int(name) - 1
    raise InputError(f"{table.path} has no column {name!r}; set --{flag} to {_choices(table)}.")


def find_image_column(table: Table, taken: set[int | None]) -> int:
    first = table.rows[0].cells
    files = [i for i, cell in enumerate(first) if i not in taken and format_by_name(cell)]
    named = matching(table, IMAGE_KEYS, taken)
    found = [i for i in named if i in files] or named or files
    found = found or matching(table, VAGUE_IMAGE_KEYS, taken)
    if len(found) != 1:
        raise InputError(
            f"Cannot tell which column of {table.path} names the images; "
            f"set --image_column to {_choices(table, found)}."
        )
    return found[0]


def read_labels(table: Table, column: int | None, taken: set[int | None]) -> list[str]:
    if column is not None:
        return [row.cells[column] for row in table.rows]
    if matching(table, {"annotationid"}, set()):
        taken = taken | set(matching(table, _LABEL_STUDIO_KEYS, set()))
    # Under a header, a column with no name is a spreadsheet's or a data frame's row numbers.
    named = any(table.header)
    others = [i for i, name in enumerate(table.header) if i not in taken and (name or not named)]
    others = [i for i in others if named or any(row.cells[i] for row in table.rows)]
    known = matching(table, LABEL_KEYS, taken)
    found = known or others
    if len(found) == 1:
        return [row.cells[found[0]] for row in table.rows]
    marks = [_mark(row.cells[i]) for row in table.rows for i in others]
    if named and not known and marks.count(None) < len(marks) / 2:
        filled = [any(row.cells[i] for i in others) for row in table.rows]
        pairs = zip(table.rows, filled, strict=True)
        return [one_hot_label(table, row, others) if marked else "" for row, marked in pairs]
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


def matching(table: Table, keys: set[str], taken: set[int | None]) -> list[int]:
    return [i for i, name in enumerate(table.header) if i not in taken and column_key(name) in keys]


def _choices(table: Table, among: list[int] | None = None) -> str:
    columns = among or range(len(table.header))
    names = [repr(table.header[i]) if table.header[i] else str(i + 1) for i in columns]
    return "one of " + ", ".join(names[:20]) + (" and so on" if len(names) > 20 else "")
