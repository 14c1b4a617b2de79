"""Read the benchmark's own label files, by the benchmark's rules."""

import logging
from pathlib import Path

from sbmtl_jax.data.benchmarks import classes as known
from sbmtl_jax.data.benchmarks.downloads import LAYOUTS, Layout, top_folder
from sbmtl_jax.data.benchmarks.rules import identify
from sbmtl_jax.data.labels.columns import named_column, one_hot_label
from sbmtl_jax.data.labels.folders import find_images, relative_name
from sbmtl_jax.data.labels.label_files import column_values, first_mentions, image_root
from sbmtl_jax.data.labels.tables import Table, column_key, read_table
from sbmtl_jax.data.sets import ImageSet, LabelColumns, number_values
from sbmtl_jax.errors import InputError

log = logging.getLogger(__name__)

# ISIC's ground truth has no lesion_id, and each of these has.
_LESION_FILES = ("*LesionGroupings.csv", "*GroundTruth/*LesionGroupings.csv", "HAM10000_metadata*")


def read_benchmark_labels(path: Path, columns: LabelColumns) -> ImageSet | None:
    """Returns None unless the file has a benchmark's name, columns and labels.

    A partial download is read as far as it goes, with a warning.
    """
    layout = next((layout for layout in LAYOUTS if layout.owns(path)), None)
    if layout is None or columns.image_column or columns.label_column:
        return None
    table = read_table(path, {layout.image_key})
    cells, labels = _column(table, layout.image_key, "image name"), _labels(table, layout)
    if not cells or not labels or any("/" in cell or "\\" in cell for cell in cells):
        return None
    stems = [Path(cell).stem for cell in cells]
    rows = first_mentions(table, stems, labels, "label")
    if layout.benchmark == "chestx":
        rows = _single_findings(path, rows, labels)

    root = image_root(columns, top_folder(path))
    files = _find_files(layout.image_folders(root) or [root], {stems[i] for i in rows})
    missing = [cells[i] for i in rows if stems[i] not in files]
    # By file name, so that every layout of a set gives the same episodes.
    kept = sorted((i for i in rows if stems[i] in files), key=lambda i: (labels[i], stems[i]))
    indices, classes = number_values([labels[i] for i in kept])
    if missing:
        lack = (
            f"{len(missing):,} of the {len(rows):,} images that {path.name} calls for are not "
            f"under {root} ({', '.join(missing[:3])}{' and so on' if missing[3:] else ''})"
        )
        if len(classes) < 2:
            raise InputError(f"{lack}; unpack the images there, or set --image_folder.")
        log.warning("%s; going on without them.", lack)
    if len(classes) < 2:
        raise InputError(
            f"{path} has under two of the benchmark's classes; download it again, or set "
            "--label_column to read it as an ordinary label file."
        )
    images = [files[stems[i]] for i in kept]
    groups = None
    if columns.group_column:
        group_of = _groups(table, layout, stems, columns.group_column, {stems[i] for i in kept})
        groups = number_values([group_of[stems[i]] for i in kept])[0]
    names = [relative_name(image, root) for image in images]
    return identify(ImageSet(images, indices, classes, names, groups), layout.benchmark)


def _column(table: Table, key: str, what: str) -> list[str] | None:
    keys = list(map(column_key, table.header))
    return column_values(table, keys.index(key), what) if key in keys else None


def _labels(table: Table, layout: Layout) -> list[str] | None:
    if layout.label_key is None:
        marks = [i for i, name in enumerate(table.header) if name in known.ISIC]
        if len(marks) != len(known.ISIC):
            return None
        return [one_hot_label(table, row, marks) for row in table.rows]
    labels = _column(table, layout.label_key, "label") or []
    if layout.benchmark == "isic":
        labels = [label.upper() for label in labels]
        return labels if set(labels) <= set(known.ISIC) else None
    if layout.benchmark == "miniimagenet":
        fits = any(set(labels) <= set(split) for split in known.MINIIMAGENET.values())
        return labels if fits else None
    return labels


def _single_findings(path: Path, rows: list[int], labels: list[str]) -> list[int]:
    kept = [i for i in rows if labels[i] in known.CHESTX]
    if len(kept) < len(rows):
        log.warning(
            f"Keeping the {len(kept):,} of {len(rows):,} rows of {path.name} whose only finding "
            "is one of the seven, as the benchmark does."
        )
    return kept


def _find_files(folders: list[Path], stems: set[str]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for folder in folders:
        for file in find_images(folder):
            if file.stem not in stems:
                continue
            # One common copy of HAM10000 holds every image twice.
            first = files.setdefault(file.stem, file)
            if first != file and first.stat().st_size != file.stat().st_size:
                raise InputError(
                    f"{first} and {file} differ but have one name; remove one, or set "
                    "--image_folder."
                )
    return files


def _groups(
    table: Table, layout: Layout, stems: list[str], name: str, wanted: set[str]
) -> dict[str, str]:
    """Each image's group, by the stem of its name."""
    key = column_key(name)
    if layout.label_key is None and key == "lesionid" and key not in map(column_key, table.header):
        return _lesions(table.path, wanted)
    values = column_values(table, named_column(table, "group_column", name), "group")
    return {stems[i]: values[i] for i in first_mentions(table, stems, values, "group")}


def _lesions(ground_truth: Path, wanted: set[str]) -> dict[str, str]:
    top = top_folder(ground_truth)
    for path in (path for pattern in _LESION_FILES for path in sorted(top.glob(pattern))):
        table = read_table(path, {"lesionid"})
        images = _column(table, "image", "image name") or _column(table, "imageid", "image name")
        lesions = _column(table, "lesionid", "group")
        if images and lesions and wanted <= set(images):
            return dict(zip(images, lesions, strict=True))
    raise InputError(
        f"{ground_truth} has no lesion_id for --group_column; put "
        f"ISIC2018_Task3_Training_LesionGroupings.csv or HAM10000_metadata.csv in {top}."
    )
