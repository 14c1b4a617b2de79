"""Times `sbmtl predict` and its peers on new JPEGs, and plots accuracy.py's figures against that.

python experiments/frontier.py --accuracy=experiments/results/accuracy --photos=400
"""

import contextlib
import functools
import io
import json
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from absl import app, flags
from accuracy_tables import BASELINES, accuracies, read
from common import report_errors, write_photos
from matplotlib.figure import Figure
from performance import pytorch_networks, rivals
from performance.jobs import ROWS

from sbmtl_jax import files, load_model
from sbmtl_jax.cli.main import main as sbmtl
from sbmtl_jax.config import SHIPPED_MODELS
from sbmtl_jax.evaluation.results import describe_device
from sbmtl_jax.runtime.devices import has_bfloat16

ACCURACY = flags.DEFINE_string("accuracy", None, "The folder of accuracy.py.", required=True)
PHOTOS = flags.DEFINE_integer("photos", 400, "Timed with `base`; with the others, by their cost.")
ROUNDS = flags.DEFINE_integer("rounds", 4, "Each job counts at its fastest of these.")
_PHOTOS = {"large": 0.2, "base": 1, "small": 2, "fast": 4}
_LAST = "5.balanced.large.logistic"  # The costliest row, which fewest sets have.
Jobs = dict[str, Callable]


def run(*arguments: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        assert sbmtl(arguments) == 0


def count_of(name: str) -> int:
    return round(PHOTOS.value * _PHOTOS[name])


def ours(name: str, scratch: Path) -> Jobs:
    """Two folders. The difference in their times leaves out loading and compiling."""
    classifier = scratch / f"{name}.safetensors"
    write_photos(scratch / name, 1, rivals.PHOTOS_AT_ONCE + count_of(name))
    run("fit", f"--support={scratch / 'few'}", f"--model={name}", f"--out={classifier}")
    predict = ("predict", f"--classifier={classifier}", f"--out={scratch / 'out.csv'}")
    return {
        size: functools.partial(run, *predict, f"--query={scratch / folder}")
        for size, folder in (("few", "some"), ("many", name))
    }


def bare(variables: dict, kind: str, photos: list[Path], scratch: Path) -> Jobs:
    """An encoder alone, in each form."""
    row, weights = ROWS[kind], pytorch_networks.to_torch({kind: variables}, rivals.DEVICE)
    embed = functools.partial(rivals.encoder, row, {"encoders": weights})
    forms = {
        "float32": embed(),
        "onnx int8": rivals.through_onnx_runtime(embed(), row, True, scratch),
    }
    if has_bfloat16():
        forms["bfloat16"] = embed(torch.bfloat16)
    return {
        name: functools.partial(rivals.embed_photos, form, photos, row.size)
        for name, form in forms.items()
    }


def best_times(sides: dict[str, Jobs]) -> dict[str, dict[str, float]]:
    """All take turns, since a shared machine's speed drifts."""
    best = {side: dict.fromkeys(jobs, math.inf) for side, jobs in sides.items()}
    for _ in range(ROUNDS.value):
        for side, jobs in sides.items():
            for name, job in jobs.items():
                best[side][name] = min(best[side][name], rivals.seconds(job))
    return best


def measure(scratch: Path) -> dict:
    os.environ["SBMTL_CACHE_GB"] = "0"
    write_photos(scratch / "few", 2, 1, seed=1)
    write_photos(scratch / "some", 1, rivals.PHOTOS_AT_ONCE, seed=2)
    sides = {name: ours(name, scratch) for name in SHIPPED_MODELS}
    models, counts = {name: load_model(name) for name in ("base", "large")}, {}
    for name, model in models.items():
        count = max(1, count_of(name) // rivals.PHOTOS_AT_ONCE) * rivals.PHOTOS_AT_ONCE
        photos = sorted((scratch / name).glob("*/*"))[:count]
        for encoder in model.pipeline.encoders:
            kind = "vit" if encoder.net.class_token else "siglip"
            variables = model.weights["encoders"][encoder.name]
            sides[encoder.source] = bare(variables, kind, photos, scratch)
            counts[encoder.source] = count
    best = best_times(sides)
    seconds = {x: (best[x]["many"] - best[x]["few"]) / count_of(x) for x in SHIPPED_MODELS}
    forms = {x: {form: t / count for form, t in best[x].items()} for x, count in counts.items()}
    for name, model in models.items():
        fastest = (min(forms[encoder.source].values()) for encoder in model.pipeline.encoders)
        seconds[f"{name}.logistic"] = sum(fastest)
    return {"device": describe_device(), "seconds": seconds, "bare": forms}


def plot(seconds: dict[str, float], sets: dict) -> Figure:
    figure = Figure((9, 3.8), layout="constrained")
    for axes, shots in zip(figure.subplots(1, 2), (1, 5), strict=True):
        for name, cost in seconds.items():
            key = f"{shots}.balanced.{name}" + ("" if name in BASELINES else ".inductive")
            point = (1000 * cost, np.mean([x.mean() for x in accuracies(sets, key)]))
            title = BASELINES.get(name, name).replace(" on ", " on\n")
            axes.plot(
                *point,
                "s" if name in BASELINES else "o",
                c="#777" if name in BASELINES else "#2a63d4",
            )
            offset = (0, -24 if name in BASELINES else 6)
            axes.annotate(title, point, offset, textcoords="offset points", ha="center", size=8)
        axes.set(xscale="log", xlabel="milliseconds an image", title=f"{shots}-shot accuracy, %")
        axes.margins(0.3)
    return figure


def main(_: list[str]) -> None:
    folder = Path(ACCURACY.value)
    if not (folder / "frontier.json").exists():
        with tempfile.TemporaryDirectory() as scratch:
            files.write_json(folder / "frontier.json", measure(Path(scratch)))
    seconds = json.loads((folder / "frontier.json").read_bytes())["seconds"]
    sets = {x: rows for x, rows in read(folder, "users", "ablation").items() if _LAST in rows}
    plot(seconds, sets).savefig(folder / "frontier.png", dpi=100)
    for name, cost in seconds.items():
        print(f"{name}: {1000 * cost:.0f} ms an image")


if __name__ == "__main__":
    app.run(report_errors(main))
