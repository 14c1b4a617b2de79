"""The paper's Figure 3: mean accuracy by method and shots, measured beside quoted."""

import collections
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from sbmtl_jax.outputs import output
from sbmtl_jax.reports import markdown, published
from sbmtl_jax.reports.pages import shortened
from sbmtl_jax.reports.paper_tables import (
    RELEASED_CODE_NOTE,
    interleaved,
    on_the_benchmark,
    paper_setting,
    quoted_name,
)
from sbmtl_jax.reports.rows import Series, arrange, by_setting
from sbmtl_jax.reports.runs import Run

OURS, READS_LABELS, QUOTED = "ours", "ours, reads query labels", "quoted from the paper"
_STYLES: dict[str, dict] = {
    OURS: {"facecolor": "#2a63d4"},
    READS_LABELS: {"facecolor": "#c8421a", "hatch": "////", "edgecolor": "white"},
    QUOTED: {"facecolor": "#b9bfca"},
}
_WIDTH, _ROW_HEIGHT, _DPI = 13, 0.25, 120


class Bars(NamedTuple):
    """A row of the figure: an accuracy, or None, for each panel."""

    name: str
    kind: str
    values: list[float | None]


class Chart(NamedTuple):
    panels: list[str]
    rows: list[Bars]
    notes: list[str]


def chart(runs: Sequence[Run]) -> Chart:
    """Figure 3, or a bar for each run if none is on the benchmark."""
    if shown := on_the_benchmark(runs):
        return _benchmark_chart(shown)
    rows = [
        _ours(f"{setting}: {row.name}", row.first, [row.first.measures["accuracy"][0]])
        for setting, same in by_setting(runs)
        for row in arrange(same)
    ]
    return Chart(["Accuracy"], rows, _notes(runs))


def _benchmark_chart(runs: Sequence[Run]) -> Chart:
    rows = arrange(runs)
    panels = [(_common_targets(rows, shots), shots) for shots in published.SHOTS]
    bars = [
        Bars(quoted_name(row), QUOTED, [published.mean_accuracy(row, *panel) for panel in panels])
        if isinstance(row, str)
        else _ours(row.name, row.first, [_mean(row, *panel) for panel in panels])
        for row in interleaved(published.ACCURACY, rows)
    ]
    titles = [
        f"{shots} shots\n" + textwrap.fill(", ".join(published.TARGETS[t] for t in targets), 24)
        for targets, shots in panels
    ]
    notes = [
        "Each bar is the mean over its panel's targets; a row that lacks one of them is blank.",
        f"† The paper quotes these from BSCD-FSL. {RELEASED_CODE_NOTE}",
    ]
    return Chart(titles, bars, notes + _notes(runs))


def _common_targets(rows: Sequence[Series], shots: int) -> tuple[str, ...]:
    """The targets that most rows have, since means over different targets cannot be compared."""
    votes = collections.Counter(
        tuple(target for target in published.TARGETS if paper_setting(target, shots) in row.runs)
        for row in rows
    )
    del votes[()]
    return max(votes, key=lambda key: (votes[key], len(key)), default=tuple(published.TARGETS))


def _mean(row: Series, targets: Sequence[str], shots: int) -> float | None:
    settings = [paper_setting(target, shots) for target in targets]
    if not set(settings) <= set(row.runs):
        return None
    return sum(row.runs[setting].measures["accuracy"][0] for setting in settings) / len(settings)


def _ours(name: str, run: Run, values: list[float | None]) -> Bars:
    encoders = " + ".join(title.rpartition("/")[2] for title in run.encoder.split(" + "))
    encoder = "" if encoders == published.ENCODER else f", {shortened(encoders, 40)}"
    name = f"{shortened(name, 60)} ({run.image_size} px{encoder}{', pretrained' * run.pretrained})"
    if run.reads_query_labels:
        return Bars(f"{name} {markdown.READS_LABELS}", READS_LABELS, values)
    return Bars(name, OURS, values)


def _notes(runs: Sequence[Run]) -> list[str]:
    episodes = " or ".join(map(str, sorted({run.episodes for run in runs})))
    notes = [f"Episodes in each of our runs: {episodes}."]
    if found := markdown.departures(runs):
        notes.append(f"Not the paper's protocol: {'; '.join(found)}.")
    return notes


def write_figure(path: Path, drawn: Chart) -> None:
    notes = "\n".join(textwrap.fill(note, 190) for note in drawn.notes)
    height = 1.6 + _ROW_HEIGHT * len(drawn.rows) + 0.16 * notes.count("\n")
    figure = Figure((_WIDTH, height), _DPI, layout="constrained")
    panels = figure.subplots(1, len(drawn.panels), sharey=True, squeeze=False)[0]
    for index, axes in enumerate(panels):
        _draw_panel(axes, drawn, index)
    names = [row.name for row in drawn.rows]
    panels[0].set_yticks(range(len(names)), names, fontsize=8.5, parse_math=False)
    panels[0].set_ylim(len(names) - 0.4, -0.6)
    for label, row in zip(panels[0].get_yticklabels(), drawn.rows, strict=True):
        label.set_color("#5c6679" if row.kind == QUOTED else _STYLES[row.kind]["facecolor"])
    kinds = [kind for kind in _STYLES if any(row.kind == kind for row in drawn.rows)]
    handles = [Patch(label=kind, **_STYLES[kind]) for kind in kinds]
    figure.legend(handles=handles, loc="outside upper right", ncols=3, frameon=False)
    figure.supxlabel(notes, x=0.01, ha="left", fontsize=8, color="#5c6679", parse_math=False)
    with output(path) as temporary, warnings.catch_warnings():
        # The tables hold in full any name that the font cannot draw.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(temporary, format="png")


def _draw_panel(axes: Axes, drawn: Chart, index: int) -> None:
    for y, row in enumerate(drawn.rows):
        if (value := row.values[index]) is not None:
            axes.barh(y, value, 0.72, linewidth=0, **_STYLES[row.kind])
            axes.text(value + 1, y, f"{value:.1f}", va="center", fontsize=8)
    axes.set_title(drawn.panels[index], fontsize=10, loc="left")
    axes.set_xlim(0, 112)
    axes.set_xticks(range(0, 101, 25), [f"{tick}%" for tick in range(0, 101, 25)], fontsize=8)
    axes.tick_params(length=0)
    axes.grid(axis="x", color="#e8eaee")
    axes.set_axisbelow(True)
    axes.set_frame_on(False)
