"""Keeps a catalogue in step with a folder whose files may come, change and go."""

import itertools
import random
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

from sbmtl_jax import files
from sbmtl_jax.data.images.loading import UnreadableImage
from sbmtl_jax.data.labels.folders import find_images, portable
from sbmtl_jax.labelling.catalogue import MOST_IMAGES, Catalogue, check_count
from sbmtl_jax.labelling.ledger import can_be_named, cell_for

_BAD_NAME = "a label file cannot hold its name; rename it"


class File(NamedTuple):
    """Once it is read, it has a row or a problem."""

    path: Path
    stamp: str
    row: int | None = None
    problem: str | None = None


def list_images(folder: Path, table: Path) -> dict[str, File]:
    """By the names that `table` would give them."""
    paths = list(itertools.islice(find_images(folder), MOST_IMAGES + 1))
    check_count(len(paths), str(folder))
    start, depth, found = Path(cell_for(folder, table)), len(folder.parts), dict[str, File]()
    for path in paths:
        name = portable(start.joinpath(*path.parts[depth:]).as_posix())
        # Two names may differ only in how an accent is stored.
        problem = None if can_be_named(name) and name not in found else _BAD_NAME
        found[ascii(str(path)) if problem else name] = File(path, files.stamp(path), None, problem)
    return found


def unread(listed: dict[str, File], first: Container[str]) -> list[str]:
    """After the `first`, at random, so that the earliest are a fair sample of the folder."""
    names = [name for name, file in listed.items() if file.row is None and not file.problem]
    random.Random(0).shuffle(names)
    return sorted(names, key=lambda name: name not in first)


def read_files(catalogue: Catalogue, waiting: list[File]) -> Iterator[File]:
    for file, row in zip(waiting, catalogue.read(x.path for x in waiting), strict=True):
        if isinstance(row, UnreadableImage):
            yield file._replace(problem=row.reason)
        else:
            yield file._replace(row=row)
