"""`sbmtl report` as a function."""

import os
from collections.abc import Iterable
from pathlib import Path

from sbmtl_jax import outputs
from sbmtl_jax.reports import markdown, run_tables
from sbmtl_jax.reports.figure import chart, write_figure
from sbmtl_jax.reports.paper_tables import on_the_benchmark, paper_tables
from sbmtl_jax.reports.runs import find_runs

TABLES, FIGURE = "tables.md", "figure.png"


def write_report(folders: Iterable[str | os.PathLike], out: str | os.PathLike) -> str:
    """Writes tables.md and figure.png in `out` from the results under `folders`.

    Returns:
        The text of tables.md.
    """
    out = Path(out).expanduser()
    runs = find_runs([folders] if isinstance(folders, str | os.PathLike) else folders)
    for name in (TABLES, FIGURE):
        outputs.check_in_folder(out, name)
    title = "Figure 3: mean accuracy by method and shots" if on_the_benchmark(runs) else "Accuracy"
    text = markdown.paragraphs(
        "# Results",
        paper_tables(runs),
        f"## {title}",
        f"![{title}]({FIGURE})",
        run_tables.grouping_study(runs),
        run_tables.paired_differences(runs),
        run_tables.every_run(runs) + "\n",
    )
    write_figure(out / FIGURE, chart(runs))
    outputs.write_text(out / TABLES, text)
    return text
