"""Arranges runs in rows, so that no cell ever holds two and none is left out."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from sbmtl_jax.reports.runs import METHOD_NAMES, Run, Setting

_Key = TypeVar("_Key", bound=Hashable)


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    """Runs of one method, encoder and image size, at most one in each setting."""

    name: str
    runs: dict[Setting, Run]

    @property
    def first(self) -> Run:
        return next(iter(self.runs.values()))


def _group_by(runs: Iterable[Run], key: Callable[[Run], _Key]) -> dict[_Key, list[Run]]:
    groups = collections.defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return dict(groups)


def by_setting(runs: Iterable[Run]) -> list[tuple[Setting, list[Run]]]:
    return sorted(_group_by(runs, lambda run: run.setting).items())


def in_order(runs: Iterable[Run]) -> list[Run]:
    """The paper's methods in the paper's order, then other models."""
    methods = {method: i for i, method in enumerate(METHOD_NAMES)}
    return sorted(
        runs,
        key=lambda run: (
            methods.get(run.method or "", len(methods)),
            (run.augment, run.renamed, run.grouping != "single", run.name, run.image_size),
        ),
    )


def arrange(runs: Iterable[Run]) -> list[Series]:
    kinds = _group_by(
        in_order(runs),
        lambda run: (run.name, run.reads_query_labels, run.image_size, run.encoder, run.pretrained),
    )
    return [row for kind in kinds.values() for row in _separate(kind[0].name, kind)]


def _separate(name: str, runs: list[Run]) -> list[Series]:
    """Splits runs that share a cell by the first detail in which they differ, and names it."""
    cells = [cell for _, cell in by_setting(runs)]
    for i in range(len(runs[0].details)):
        if any(run.details[i] != cell[0].details[i] for cell in cells for run in cell):
            return _split(name, runs, i)
    repeats = max(map(len, cells))
    return [
        Series(
            name if repeats == 1 else f"{name}, repeat {i + 1}",
            {cell[i].setting: cell[i] for cell in cells if i < len(cell)},
        )
        for i in range(repeats)
    ]


def _split(name: str, runs: list[Run], detail: int) -> list[Series]:
    parts = _group_by(runs, lambda run: run.details[detail])
    return [row for text, part in parts.items() for row in _separate(f"{name}, {text}", part)]


def full_name(row: Series, rows: Iterable[Series]) -> str:
    """The row's name, with its size and encoder if another row has the same name."""
    if all(other is row or other.name != row.name for other in rows):
        return row.name
    return f"{row.name}, {row.first.image_size} px, {row.first.encoder}"
