"""Measures the shipped models, their ablations and the baselines on the same episodes. It resumes.

python experiments/accuracy.py --data=flowers,eurosat,cropdisease,isic,chestx --out=runs/accuracy
"""

import dataclasses
import json
from pathlib import Path

import numpy as np
from absl import app, flags
from accuracy_tables import MIXES, TARGETS, tables
from common import EXPORT, report_errors
from subsets import opened

from sbmtl_jax import EpisodeConfig, EvaluateConfig, Model, files, load_model
from sbmtl_jax.config import SHIPPED_MODELS
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.data.sources import set_names
from sbmtl_jax.evaluation.evaluate import evaluate_together
from sbmtl_jax.evaluation.evaluation import Evaluation
from sbmtl_jax.method import edits
from sbmtl_jax.method.anyway.recipes import anyway
from sbmtl_jax.method.pipeline import Pipeline
from sbmtl_jax.method.registry import find_method

_PARTS = ("users", "benchmark", "mixes", "ablation")
DATA = flags.DEFINE_list("data", [], "The data sets.")
OUT = flags.DEFINE_string("out", None, "A folder for the results.", required=True)
MODELS = flags.DEFINE_list("models", list(SHIPPED_MODELS), "Names or model files.")
PARTS = flags.DEFINE_list("parts", list(_PARTS), "The tables to fill.")
SHOTS = flags.DEFINE_list("shots", "1,2,5,20,50", "Those to run, of each table's.")
EPISODES = flags.DEFINE_integer("episodes", 200, "In a cell of up to 5 shots.")
LONG_EPISODES = flags.DEFINE_integer("long_episodes", 24, "In a cell of more.")
FINE_TUNE = flags.DEFINE_boolean("fine_tune", True, "If not, a model that would is NAME_untuned.")


def rows_of(name: str, pipeline: Pipeline, part: str, shots: int) -> dict[str, Pipeline]:
    """Each row of a cell that this model gives."""
    alone = edits.inductive(pipeline)
    if part == "ablation":
        probe, (hand_set,) = alone.branches[0], anyway(alone.encoders, False, None).branches
        upright = dataclasses.replace(probe, prior=probe.prior.clone(turns=()))
        changed = {"hand_set": dataclasses.replace(hand_set, name="hand_set"), "upright": upright}
        rows = {row: dataclasses.replace(alone, branches=(x,)) for row, x in changed.items()}
        rows["logistic"] = find_method("logistic").arrange(pipeline)
        return {f"{name}.{row}": x for row, x in rows.items()}
    rows = {f"{name}.inductive": alone}
    if part != "users":
        rows[f"{name}.transductive"] = pipeline
    if pipeline.reads_frames() and shots > 5:
        rows[f"{name}.probe"] = edits.with_branches(alone, "probe")
    return rows


def cells_of(name: str, data: ImageSet, part: str) -> list[tuple[int, int, str]]:
    """The ways, the shots and the mix of queries."""
    if part in ("users", "ablation"):
        return [(min(10, len(data.classes)), shots, "balanced") for shots in (1, 2, 5, 20)]
    if part == "mixes":
        return [(5, shots, mix) for shots in (1, 5) for mix in MIXES]
    spare = np.bincount(data.labels).min() - EpisodeConfig.queries
    return [(5, shots, "balanced") for shots in (5, 20, 50) if shots <= spare and name in TARGETS]


def measure(name: str, model: Model, set_name: str, data: ImageSet, part: str) -> dict:
    """By cell and row, each episode's accuracy and the calibration error."""
    evaluations = {}
    for ways, shots, mix in cells_of(set_name, data, part):
        config = EvaluateConfig(
            episode=EpisodeConfig(ways, shots, **MIXES[mix]),
            episodes=EPISODES.value if shots <= 5 else LONG_EPISODES.value,
        )
        rows = rows_of(name, model.pipeline, part, shots) if str(shots) in SHOTS.value else {}
        for row, pipeline in rows.items():
            key = f"{shots}.{mix}.{row}"
            out = Path(OUT.value, "runs", set_name, part, key)
            evaluations[key] = Evaluation(config, model._replace(pipeline=pipeline), out, name)
    results = evaluate_together(data, list(evaluations.values()))
    return {
        key: {
            "accuracies": np.round(found["episode_accuracies"], 1).tolist(),
            "calibration_error": round(found["calibration_error"], 4),
        }
        for key, found in zip(evaluations, results, strict=True)
    }


def main(_: list[str]) -> None:
    folders = [Path(folder) for folder in (OUT.value, EXPORT.value) if folder]
    for spec in MODELS.value:
        name, model = Path(spec).stem, load_model(spec)
        if model.pipeline.reads_frames() and not FINE_TUNE.value:
            name += "_untuned"
            model = model._replace(pipeline=edits.with_branches(model.pipeline, "probe"))
        for set_name, path in set_names(DATA.value).items():
            for part in PARTS.value:
                found = measure(name, model, set_name, opened(path), part)
                for shots in {key.split(".")[0] for key in found}:
                    rows = {key: x for key, x in found.items() if key.split(".")[0] == shots}
                    text = json.dumps(rows, separators=(",", ":")) + "\n"
                    for folder in folders:
                        files.write_text(folder / f"{part}.{set_name}.{name}.{shots}.json", text)
    text = tables(folders[0])
    for folder in folders:
        files.write_text(folder / "tables.md", text + "\n")
    print(text)


if __name__ == "__main__":
    app.run(report_errors(main))
