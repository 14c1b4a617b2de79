"""Markdown tables, and the marks and notes that go with every table of runs."""

import re
from collections.abc import Iterable, Sequence

from sbmtl_jax.data.benchmarks.rules import BENCHMARKS
from sbmtl_jax.reports import published
from sbmtl_jax.reports.runs import Estimate, Run

READS_LABELS = "READS QUERY LABELS"
PROTOCOL_COLUMNS = ("Episodes", "Pixels", "Encoder")


def escaped(text: object) -> str:
    """Keeps a name from becoming markup. An underscore inside a word is none."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|\b_|_\b", r"\\\g<0>", " ".join(str(text).split()))


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Pads the columns, so that the table also reads well in a terminal."""
    lines = [list(map(str, line)) for line in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def estimate(value: Estimate | None, episodes: int, sign: str = "") -> str:
    if value is None:
        return ""
    # The zero interval of one episode would read as certainty.
    return f"{value[0]:{sign}.2f}" + (f" ± {value[1]:.2f}" if episodes > 1 else "")


def measured(run: Run | None, measure: str = "accuracy") -> str:
    return estimate(run.measures.get(measure), run.episodes) if run else ""


def marked(name: str, run: Run) -> str:
    return escaped(name) + (f" **{READS_LABELS}**" if run.reads_query_labels else "")


def encoder_name(run: Run) -> str:
    return run.encoder + (" (pretrained)" if run.pretrained else "")


def protocol(runs: Sequence[Run]) -> list[str]:
    """The PROTOCOL_COLUMNS of a row. Episodes are listed cell by cell where they differ."""
    episodes = [str(run.episodes) for run in runs]
    return [
        episodes[0] if len(set(episodes)) == 1 else ", ".join(episodes),
        str(runs[0].image_size),
        escaped(encoder_name(runs[0])),
    ]


def _is_full_set(run: Run) -> bool:
    return any(
        run.classes == len(benchmark.counts)
        and run.images in (benchmark.totals or [sum(filter(None, benchmark.counts.values()))])
        for benchmark in BENCHMARKS
        if benchmark.name == run.benchmark
    )


def departures(runs: Sequence[Run]) -> list[str]:
    """The ways in which any of these runs leaves the paper's protocol, as plain text."""
    found = [
        f"{run.setting.data} is {'not the full set' if run.benchmark else 'outside the benchmark'}"
        f" ({run.images:,} images in {run.classes} classes)"
        for run in runs
        if not _is_full_set(run)
    ]
    if any(run.pretrained for run in runs):
        found.append("a pretrained encoder has seen far more than miniImageNet")
    elif others := sorted({run.encoder for run in runs} - {published.ENCODER}):
        found.append(f"the encoder is {' or '.join(others)}")
    if sizes := sorted({run.image_size for run in runs} - {published.IMAGE_SIZE}):
        found.append(f"images of {' or '.join(map(str, sizes))} px, not {published.IMAGE_SIZE}")
    return list(dict.fromkeys(found))


def notes(runs: Sequence[Run], *more: str) -> str:
    lines = []
    if found := departures(runs):
        lines.append(f"Not the paper's protocol: {escaped('; '.join(found))}.")
    if any(run.reads_query_labels for run in runs):
        lines.append(
            f"**{READS_LABELS}**: the queries were grouped by their true classes, which "
            "unlabelled images do not allow."
        )
    return "\n".join(f"- {line}" for line in [*lines, *more])
