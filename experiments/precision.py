"""Measures what bfloat16 costs in accuracy, on the same episodes as float32. It resumes.

python experiments/precision.py --models=base,fast --data=dtd,spectrograms --out=runs/precision
"""

from pathlib import Path

import numpy as np
from absl import app, flags
from common import report_errors

from sbmtl_jax import EvaluateConfig, evaluate, load_model, open_images
from sbmtl_jax.evaluation.metrics import interval
from sbmtl_jax.reports.markdown import table

MODELS = flags.DEFINE_list("models", None, "Shipped models, or trained ones.", required=True)
DATA = flags.DEFINE_list("data", None, "The data sets.", required=True)
OUT = flags.DEFINE_string("out", None, "A folder for the results.", required=True)
EPISODES = flags.DEFINE_integer("episodes", 100, "On each set, 5-way 5-shot.")


def accuracies(name: str, precision: str) -> np.ndarray:
    config, model, found = (
        EvaluateConfig(episodes=EPISODES.value, precision=precision),
        load_model(name),
        [],
    )
    for spec in DATA.value:
        out = Path(OUT.value, f"{Path(name).name}_{Path(spec).name}_{precision}")
        found += evaluate(config, open_images(spec), model, out)["episode_accuracies"]
    return np.array(found)


def main(_: list[str]) -> None:
    rows = []
    for name in MODELS.value:
        full, mixed = (accuracies(name, precision) for precision in ("float32", "bfloat16"))
        cells = (f"{x.mean():.2f} ± {interval(x):.2f}" for x in (full, mixed, mixed - full))
        rows.append([Path(name).name, len(full), *cells])
    print(table(["model", "episodes", "float32", "bfloat16", "paired difference"], rows))


if __name__ == "__main__":
    app.run(report_errors(main))
