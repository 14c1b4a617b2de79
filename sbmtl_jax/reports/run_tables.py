"""The tables that quote nothing: the grouping study, paired differences, and every run."""

import itertools
from collections.abc import Sequence

import numpy as np

from sbmtl_jax.evaluation.metrics import interval
from sbmtl_jax.reports import markdown
from sbmtl_jax.reports.markdown import PROTOCOL_COLUMNS, escaped, marked, measured, protocol
from sbmtl_jax.reports.rows import Series, arrange, by_setting, full_name, in_order
from sbmtl_jax.reports.runs import Estimate, Run

_GRAPHS = {
    None: "no GNN",
    "single": "one query a graph",
    "by_label": "one query of each true class",
    "random": "as many queries at random",
}
# Every pair of a dozen runs would be unreadable, so each run is set against a few baselines.
_BASELINE_METHODS, _BASELINES = ("linear_mtl", "transft", "sbmtl"), 5


def grouping_study(runs: Sequence[Run]) -> str:
    def graphs(run: Run) -> str | None:
        return None if run.method == "linear_mtl" else run.grouping

    runs = [r for r in runs if r.method in ("linear_mtl", "sbmtl") or r.grouping != "single"]
    if {graphs(run) for run in runs} <= {None}:
        return ""
    columns = sorted({run.setting for run in runs})
    order = list(_GRAPHS)
    lines = [
        [
            _GRAPHS[graphs(row.first)],
            marked(row.name, row.first),
            *(measured(row.runs.get(column)) for column in columns),
            *protocol([row.runs[column] for column in sorted(row.runs)]),
        ]
        for row in sorted(arrange(runs), key=lambda row: order.index(graphs(row.first)))
    ]
    return markdown.paragraphs(
        "## The grouping study",
        "Accuracy in percent, by the queries that share a graph. Random groups are the control "
        "for groups by label.",
        markdown.table(["Graphs", "Method", *map(escaped, columns), *PROTOCOL_COLUMNS], lines),
        markdown.notes(runs),
    )


def paired_difference(run: Run, baseline: Run) -> Estimate | None:
    """The mean gain over `baseline` in points, or None unless both ran the same episodes."""
    if not run.episodes_fingerprint or _episodes(run) != _episodes(baseline):
        return None
    differences = np.subtract(run.episode_accuracies, baseline.episode_accuracies)
    return float(differences.mean()), interval(differences)


def _episodes(run: Run) -> tuple[str, int]:
    return run.episodes_fingerprint, run.episodes


def paired_differences(runs: Sequence[Run]) -> str:
    tables = [
        markdown.paragraphs(f"### {escaped(setting)}", _pairs(arrange(same)), markdown.notes(same))
        for setting, same in by_setting(runs)
        if len(same) > 1
    ]
    if not tables:
        return ""
    return markdown.paragraphs(
        "## Paired differences",
        "The row's accuracy minus the column's, in points, with the 95% interval of the "
        "difference over episodes. Runs whose episode fingerprints differ are not paired.",
        *tables,
    )


def _baselines(rows: Sequence[Series]) -> list[Series]:
    def preference(row: Series) -> tuple:
        run, methods = row.first, _BASELINE_METHODS
        rank = methods.index(run.method) if run.method in methods else len(methods)
        return run.reads_query_labels, run.renamed, rank

    preferred = sorted(rows, key=preference)
    chosen = preferred[: min(_BASELINES, len(rows) - 1)]
    for row in preferred:  # Runs on other episodes get a baseline of their own.
        partners = [other for other in rows if paired_difference(row.first, other.first)]
        if len(partners) > 1 and not set(partners) & set(chosen):
            chosen.append(row)
    return chosen


def _pairs(rows: Sequence[Series]) -> str:
    def cell(run: Run, baseline: Run) -> str:
        if run is baseline:
            return ""
        difference = paired_difference(run, baseline)
        return markdown.estimate(difference, run.episodes, "+") or "not paired: other episodes"

    baselines = _baselines(rows)
    lines = [
        [
            marked(row.name, row.first),
            measured(row.first),
            *(cell(row.first, baseline.first) for baseline in baselines),
            *protocol([row.first]),
        ]
        for row in rows
    ]
    against = [f"− {marked(full_name(row, rows), row.first)}" for row in baselines]
    return markdown.table(["Method", "Accuracy", *against, *PROTOCOL_COLUMNS], lines)


def every_run(runs: Sequence[Run]) -> str:
    # Paths start where they begin to differ, so the table is the same on any machine.
    paths = {run: run.source.resolve().parts for run in runs}
    levels = zip(*(parts[:-1] for parts in paths.values()), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    lines = [
        [
            escaped(run.setting.data),
            marked(run.name, run),
            *map(escaped, run.setting[1:]),
            measured(run),
            *protocol([run]),
            "" if run.seconds_per_episode is None else f"{run.seconds_per_episode:.3g}",
            escaped(run.device),
            escaped("/".join(paths[run][shared:])),
        ]
        for run in sorted(in_order(runs), key=lambda run: run.setting)
    ]
    header = [
        *("Data", "Method", "Ways", "Shots", "Query mix", "Accuracy", *PROTOCOL_COLUMNS),
        *("Seconds an episode", "Device", "File"),
    ]
    return markdown.paragraphs("## Every run", markdown.table(header, lines), markdown.notes(runs))
