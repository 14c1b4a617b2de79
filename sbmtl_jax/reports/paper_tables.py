"""The paper's Tables 1 to 4, with each measured row under the quoted row of its name."""

from collections.abc import Iterable, Mapping, Sequence

from sbmtl_jax.reports import markdown, published
from sbmtl_jax.reports.rows import Series, arrange
from sbmtl_jax.reports.runs import METHOD_NAMES, Run, Setting, Span

RELEASED_CODE_NOTE = (
    "‡ The paper describes one query a graph, but the authors' released code reads query labels "
    "to group them."
)
_QUOTED_NOTE = (
    "Quoted rows were not measured here. They use the full sets and are listed with the "
    "benchmark's protocol; the paper takes those marked † from BSCD-FSL."
)
_MULTI_SOURCE_NOTE = "All Embed and IMS-f train on several source domains."
_ABLATION = ("linear_mtl", "sbmtl")
_ONLY_IN_TABLE_2 = ("all_embed", "ims_f", "linear_mtl")


def paper_setting(target: str, shots: int) -> Setting:
    return Setting(published.TARGETS[target], Span.of(published.WAYS), Span.of(shots), "balanced")


def on_the_benchmark(runs: Iterable[Run]) -> list[Run]:
    """The runs that have a column in Tables 1 and 2."""
    columns = {paper_setting(t, shots) for t in published.TARGETS for shots in published.SHOTS}
    return [run for run in runs if run.benchmark and run.setting in columns]


def interleaved(quoted: Iterable[str], rows: Sequence[Series]) -> list[str | Series]:
    """Puts each row after the quoted name of its method, and the others last."""
    merged: list[str | Series] = []
    for name in quoted:
        merged += [name, *(row for row in rows if _paper_name(row.first) == name)]
    return merged + [row for row in rows if row not in merged]


def _paper_name(run: Run) -> str:
    return METHOD_NAMES.get(run.method or "", "") + (" (Aug)" if run.augment else "")


def quoted_name(name: str) -> str:
    return name + " †" * (name in published.FROM_BENCHMARK) + " ‡" * (name in published.GROUPED)


def paper_tables(runs: Sequence[Run]) -> str:
    runs = on_the_benchmark(runs)
    if not runs:
        return ""
    return markdown.paragraphs(
        "## Table 1: single source-domain models",
        _accuracies(published.TABLE_1, [r for r in runs if r.method not in _ONLY_IN_TABLE_2]),
        "## Table 2: multi-model methods, and the effect of the GNN",
        _accuracies(
            published.TABLE_2,
            [run for run in runs if run.method in (*_ONLY_IN_TABLE_2, "sbmtl")],
            _MULTI_SOURCE_NOTE,
        ),
        "## Table 3: asymmetry ψ₀ × 100",
        _asymmetries("psi0", runs),
        "## Table 4: asymmetry ψ₁ × 100",
        _asymmetries("psi1", runs, "ψ₁ is equation 7 as printed, which cannot exceed 70.7."),
    )


def _accuracies(names: Sequence[str], runs: Sequence[Run], *more: str) -> str:
    targets, rows, halves = list(published.TARGETS), arrange(runs), []
    for half in (targets[:2], targets[2:]):
        cells = [(target, shots) for target in half for shots in published.SHOTS]
        quoted = {name: [published.accuracy(name, *cell) for cell in cells] for name in names}
        columns = [paper_setting(*cell) for cell in cells]
        halves.append(_table(columns, quoted, published.EPISODES, rows, "accuracy"))
    notes = markdown.notes(runs, _QUOTED_NOTE, RELEASED_CODE_NOTE, *more)
    return markdown.paragraphs("5-way accuracy in percent, with its 95% interval.", *halves, notes)


def _asymmetries(measure: str, runs: Sequence[Run], *notes: str) -> str:
    columns = [paper_setting(t, published.ASYMMETRY_SHOTS) for t in published.ASYMMETRY_TARGETS]
    runs = [run for run in runs if run.method in _ABLATION and run.setting in columns]
    quoted, episodes = published.ASYMMETRY[measure], published.ASYMMETRY_EPISODES
    return markdown.paragraphs(
        _table(columns, quoted, episodes, arrange(runs), measure),
        markdown.notes(runs, "Quoted rows were not measured here.", RELEASED_CODE_NOTE, *notes),
    )


def _table(
    columns: Sequence[Setting],
    quoted: Mapping[str, Sequence[str]],
    quoted_episodes: int,
    rows: Sequence[Series],
    measure: str,
) -> str:
    lines = []
    for row in interleaved(quoted, rows):
        if isinstance(row, str):
            protocol = [str(quoted_episodes), str(published.IMAGE_SIZE), published.ENCODER]
            lines.append([quoted_name(row), "quoted", *quoted[row], *protocol])
        elif present := [row.runs[column] for column in columns if column in row.runs]:
            cells = [markdown.measured(row.runs.get(column), measure) for column in columns]
            name = markdown.marked(row.name, row.first)
            lines.append([name, "**ours**", *cells, *markdown.protocol(present)])
    header = ["Method", "Source", *map(str, columns), *markdown.PROTOCOL_COLUMNS]
    return markdown.table(header, lines)
