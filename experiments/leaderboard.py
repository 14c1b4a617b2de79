"""Every frozen-feature method and ours, on one encoder and the same episodes. It resumes.

python experiments/leaderboard.py --data=eurosat,cropdisease,isic,chestx --out=runs/leaderboard
"""

import itertools
from pathlib import Path

import subsets
from absl import app, flags
from common import EXPORT, report_errors
from paired import accuracies, cells, estimate, gains

from sbmtl_jax import EpisodeConfig, EvaluateConfig, compare, files, load_model
from sbmtl_jax.data.sources import set_names
from sbmtl_jax.method import edits
from sbmtl_jax.method.registry import METHODS
from sbmtl_jax.reports.markdown import table

DATA = flags.DEFINE_list("data", None, "The data sets.", required=True)
OUT = flags.DEFINE_string("out", None, "A folder for the results.", required=True)
ENCODERS = flags.DEFINE_list("encoders", "facebook/dinov2-small", "What every method reads.")
EPISODES = flags.DEFINE_integer("episodes", 600, "In each cell.")
_INDUCTIVE = ("protonet", "simpleshot", "logistic", "metaopt")
_TRANSDUCTIVE = ("bdcspn", "laplacianshot", "ptmap", "tim", "alpha_tim")
_PREFACE = """# Leaderboard

Written by `experiments/leaderboard.py`: 5-way, 75 queries, {episodes} episodes a cell, the same for
every method, on the pretrained {encoders}. The sets are subsets, so this is not the paper's
protocol. Percent, with 95% intervals. The last column is paired, against the `sbmtl` row above it.
"""


def main(_: list[str]) -> None:
    sets = {name: subsets.opened(spec) for name, spec in set_names(DATA.value).items()}
    ours = load_model("base", encoders=ENCODERS.value)
    rows = {
        "sbmtl, inductive": ours._replace(pipeline=edits.inductive(ours.pipeline)),
        **{name: name for name in _INDUCTIVE},
        "sbmtl, transductive": ours,
        **{name: name for name in _TRANSDUCTIVE},
    }
    parts = [_PREFACE.format(episodes=EPISODES.value, encoders=" and ".join(ENCODERS.value))]
    for shots, mix in itertools.product((1, 5), ("balanced", "dirichlet")):
        episode = EpisodeConfig(shots=shots, query_mix=mix)
        config = EvaluateConfig(episode=episode, episodes=EPISODES.value)
        results, lines = compare(config, sets, ours, rows, Path(OUT.value, f"{shots}_{mix}")), []
        for name in rows:
            found = accuracies(results, name)
            if name not in METHODS:
                reference, gain = found, ""
            else:
                gain = estimate(gains(found, reference), "+")
            title = METHODS[name].title if name in METHODS else f"**{name}**"
            lines.append([title, *cells(found), gain])
        header = ["method", *sets, "mean", "− sbmtl"]
        parts.append(f"## {shots}-shot, {mix} queries\n\n{table(header, lines)}\n")
    for folder in filter(None, (OUT.value, EXPORT.value)):
        files.write_text(Path(folder, "leaderboard.md"), "\n".join(parts))
    print("\n".join(parts))


if __name__ == "__main__":
    app.run(report_errors(main))
