"""The paired table of methods that ran on the same episodes."""

import math
from collections.abc import Sequence

import numpy as np

from sbmtl_jax.evaluation.compare import Comparison
from sbmtl_jax.reports import markdown
from sbmtl_jax.reports.run_tables import paired_difference
from sbmtl_jax.reports.runs import Estimate, Run, parse_results


def paired_table(comparison: Comparison) -> str:
    """In Markdown: each method's accuracy, and its gain over the first, by set and on average."""
    runs = {name: list(map(parse_results, row.values())) for name, row in comparison.items()}
    groups = {name: [each] for name, each in runs.items()}
    if len(runs) > 1:
        groups[f"mean of {len(runs)}"] = list(runs.values())
    lines = [
        _line(name, [each[place] for each in sets], [each[0] for each in sets])
        for name, sets in groups.items()
        for place in range(len(sets[0]))
    ]
    everything = [run for each in runs.values() for run in each]
    first = everything[0]
    header = ["Data", "Method", "Accuracy", f"− {markdown.escaped(first.name)}", "Queries"]
    settings = dict.fromkeys(run.setting.task for run in everything)
    return markdown.paragraphs(
        markdown.table([*header, *markdown.PROTOCOL_COLUMNS], lines),
        f"Percent, with 95% intervals, on {markdown.escaped(' or '.join(settings))} episodes. "
        "Differences are paired.",
        markdown.notes(everything),
    )


def _line(name: str, runs: Sequence[Run], baselines: Sequence[Run]) -> list[str]:
    first, episodes = runs[0], sum(run.episodes for run in runs)
    gains = list(map(paired_difference, runs, baselines))
    return [
        markdown.escaped(name),
        markdown.marked(first.name, first),
        markdown.estimate(mean([run.measures["accuracy"] for run in runs]), episodes),
        "" if first is baselines[0] else markdown.estimate(mean(gains), episodes, "+"),
        "transductive" if first.reads_other_queries else "inductive",
        *markdown.protocol(runs),
    ]


def mean(estimates: Sequence[Estimate | None]) -> Estimate | None:
    """Of independent estimates, each counting equally."""
    if None in estimates:
        return None
    values, widths = np.transpose(np.array(estimates))
    return float(values.mean()), math.hypot(*widths) / len(estimates)
