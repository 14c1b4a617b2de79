"""Measures the shipped models, their ablations and the baseline on the same episodes. It resumes.

python experiments/accuracy.py --data=eurosat,cropdisease,isic,chestx,flowers --out=runs/accuracy
"""

import dataclasses
import json
from pathlib import Path

import numpy as np
from absl import app, flags
from accuracy_tables import MIXES, tables
from common import EXPORT, report_errors
from sklearn.linear_model import LogisticRegression

from sbmtl_jax import files
from sbmtl_jax.config import EpisodeConfig, EvaluateConfig
from sbmtl_jax.data.episodes import EpisodeSampler
from sbmtl_jax.data.frames import Frames
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.data.sources import open_images
from sbmtl_jax.evaluation.copies import drop_exact_copies
from sbmtl_jax.evaluation.evaluate import Evaluation, evaluate_together
from sbmtl_jax.method import edits
from sbmtl_jax.method.pipeline import Model
from sbmtl_jax.method.softmax_sum import SoftmaxSum
from sbmtl_jax.runtime.cache import Embedder
from sbmtl_jax.runtime.model_file import load_model

DATA = flags.DEFINE_list("data", None, "The data sets.", required=True)
OUT = flags.DEFINE_string("out", None, "A folder for the results.", required=True)
SHOTS = flags.DEFINE_list("shots", "1,5,20,50", "Where a set has enough images.")
EPISODES = flags.DEFINE_integer("episodes", 100, "With fine-tuning; half as many above 5 shots.")
FAST_EPISODES = flags.DEFINE_integer("fast_episodes", 600, "Of `fast` on its own.")


def load_models() -> dict[str, Model]:
    """The shipped models and their ablations, over one copy of the encoders."""
    base = load_model("base")
    models = {"base": base}
    for name in ("small", "fast"):
        model = load_model(name)
        models[name] = model._replace(weights={**base.weights, "head": model.weights["head"]})
    tuned = dataclasses.replace(edits.with_branches(base.pipeline, "tuned"), head=SoftmaxSum())
    return models | {
        "joint_probe": base._replace(pipeline=edits.with_branches(base.pipeline, "joint_probe")),
        "tuned": base._replace(pipeline=tuned),
    }


def distinct_frames(base: Model, data: ImageSet) -> Frames:
    """The images that an evaluation draws its episodes from."""
    frames = Frames(data, base.pipeline.frame_size)
    drop_exact_copies(frames)
    return frames


def class_tokens(base: Model, frames: Frames) -> np.ndarray:
    everything = range(len(frames.data))
    chunks = Embedder(base).embed_many(frames, everything)
    width = base.pipeline.encoders[-1].view_sizes[-1]
    return np.concatenate([chunk["vit"]["views"][:, -width:].copy() for chunk in chunks])


def baseline(tokens: np.ndarray, sampler: EpisodeSampler, episodes: int) -> list[float]:
    return [
        100
        * LogisticRegression(max_iter=1000)
        .fit(tokens[episode.support], episode.support_labels)
        .score(tokens[episode.queries], episode.query_labels)
        for episode in map(sampler, range(episodes))
    ]


def measure(models: dict, data: ImageSet, tokens: np.ndarray, shots: int, out: Path) -> dict:
    """Returns, by row, each episode's accuracy and the calibration error."""
    episodes = EPISODES.value if shots <= 5 else EPISODES.value // 2

    def both_modes(name: str, mix: str, count: int, suffix: str = "") -> list[Evaluation]:
        episode = EpisodeConfig(shots=shots, **MIXES[mix])
        return [
            Evaluation(
                EvaluateConfig(
                    episode=episode,
                    episodes=count,
                    precision="float32",
                    transductive=mode == "transductive",
                ),
                models[name],
                out / f"{name}{suffix}.{mix}.{mode}",
                name,
            )
            for mode in ("transductive", "inductive")
        ]

    shared = [e for name in models for e in both_modes(name, "balanced", episodes)]
    if shots <= 20:
        mixed = [(name, mix) for name in ("base", "small") for mix in list(MIXES)[1:]]
        shared += [e for pair in mixed for e in both_modes(*pair, episodes)]
    rows = {}
    for evaluations in (shared, both_modes("fast", "balanced", FAST_EPISODES.value, "_alone")):
        for evaluation, results in zip(
            evaluations, evaluate_together(data, evaluations), strict=True
        ):
            rows[evaluation.out.name] = {
                "accuracies": np.round(results["episode_accuracies"], 1).tolist(),
                "calibration_error": round(results["calibration_error"], 4),
            }
    accuracies = baseline(tokens, EpisodeSampler(data, EpisodeConfig(shots=shots), 0), episodes)
    return rows | {"baseline": {"accuracies": np.round(accuracies, 1).tolist()}}


def main(_: list[str]) -> None:
    out, models, cells = Path(OUT.value), load_models(), {}
    for spec in DATA.value:
        frames = distinct_frames(models["base"], open_images(spec))
        data, tokens = frames.data, class_tokens(models["base"], frames)
        name = data.benchmark or Path(spec).name
        for shots in map(int, SHOTS.value):
            if shots + EpisodeConfig().queries > np.bincount(data.labels).min():
                continue
            # Each evaluation resumes, and refuses a folder that holds other settings.
            cell = f"{name}_{shots}shot"
            cells[name, shots] = measure(models, data, tokens, shots, out / cell)
            text = json.dumps(cells[name, shots], separators=(",", ":")) + "\n"
            for folder in filter(None, (out, EXPORT.value)):
                files.write_text(Path(folder) / f"{cell}.json", text)
    text = tables(cells)
    for folder in filter(None, (out, EXPORT.value)):
        files.write_text(Path(folder) / "tables.md", text + "\n")
    print(text)


if __name__ == "__main__":
    app.run(report_errors(main))
