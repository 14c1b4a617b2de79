"""Measures FT Last1 with the benchmark's resizing and statistics in place of ours. It resumes.

python experiments/departures.py --model=runs/paper/models/pretrained \\
    --data=eurosat,cropdisease,isic,chestx --out=runs/departures
"""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from common import report_errors
from paired import cells, gains
from PIL import Image

import sbmtl_jax as sbmtl
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.data.sources import set_names
from sbmtl_jax.method import edits
from sbmtl_jax.method.baselines.ims import Pixels
from sbmtl_jax.method.paper import inner_loop, recipes
from sbmtl_jax.reports.markdown import table

MODEL = flags.DEFINE_string("model", None, "From sbmtl train --method=sbmtl.", required=True)
DATA = flags.DEFINE_list("data", None, "Folders of classes.", required=True)
OUT = flags.DEFINE_string("out", None, "A folder for the results.", required=True)
EPISODES = flags.DEFINE_integer("episodes", 50, "On each set, 5-way 5-shot.")
_MOMENTUM, _REMEMBERED_BATCHES = 0.1, 60


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunningStatistics(sbmtl.Branch):
    """Every layer normalises with each batch's statistics, and scores with their running mean."""

    independent = True

    def adapt(self, weights, support, key):
        (encoder,), targets, loop = self.encoders, support.targets, inner_loop.BENCHMARK_LOOP
        pixels = support.embedding[encoder.name]["pixels"]
        start = weights["encoders"][encoder.name]["params"]

        def run(params, batch):
            return encoder.pooled_blocks(start | params["blocks"], None, pixels[batch])

        def loss(params, batch):
            logits = inner_loop.linear(params["classifier"], run(params, batch)[0][-1])
            return inner_loop.batch_loss(logits, targets, batch)

        top = encoder.inner.split(1)
        classifier = inner_loop.zero_classifier(top.features, targets)
        params = {"blocks": top.top_params(start), "classifier": classifier}
        params = inner_loop.fine_tune(loop, loss, params, targets, key)
        last = inner_loop.draw_batches(loop, targets, key)[-_REMEMBERED_BATCHES:]
        shares = (1 - _MOMENTUM) ** np.arange(_REMEMBERED_BATCHES)[::-1]
        measured = jax.lax.map(lambda batch: run(params, batch)[1], last)
        running = jax.tree.map(lambda x: jnp.average(x, 0, shares), measured)
        return start | params["blocks"], running, params["classifier"], targets

    def score(self, state, queries, query_mask):
        (encoder,), (params, running, classifier, targets) = self.encoders, state
        blocks, _ = encoder.pooled_blocks(params, running, queries[encoder.name]["pixels"])
        return sbmtl.Scores(targets, inner_loop.linear(classifier, blocks[-1]))


def resized(data: ImageSet, *steps: tuple[int, Image.Resampling]) -> ImageSet:
    images = [Image.open(path).convert("RGB") for path in data.images]
    for side, method in steps:
        images = [image.resize((side, side), method) for image in images]
    return dataclasses.replace(data, images=images)


def main(_: list[str]) -> None:
    model, sets = sbmtl.load_model(MODEL.value), set_names(DATA.value)
    ours = model._replace(pipeline=recipes.ft_last1(model.pipeline))
    running = edits.on_final_features(ours.pipeline, RunningStatistics, "running")
    bilinear = (model.pipeline.frame_size, Image.Resampling.BILINEAR)
    forms = {
        "ours": (ours, ()),
        "bilinear": (ours, (bilinear,)),
        "bilinear through 256 px": (ours, ((256, Image.Resampling.BICUBIC), bilinear)),
        "running statistics": (
            model._replace(pipeline=edits.each_encoder(running, Pixels.before)),
            (),
        ),
    }
    config, found = sbmtl.EvaluateConfig(episodes=EPISODES.value), {name: [] for name in forms}
    for set_name, spec in sets.items():
        data = sbmtl.open_images(spec)
        for name, (form, steps) in forms.items():
            images = resized(data, *steps) if steps else data
            results = sbmtl.evaluate(config, images, form, Path(OUT.value, set_name, name))
            found[name].append(np.array(results["episode_accuracies"]))
    own = found.pop("ours")
    rows = [[f"{name} − ours", *cells(gains(x, own), "+")] for name, x in found.items()]
    print(table(["form", *sets, "mean"], [["ours", *cells(own)], *rows]))


if __name__ == "__main__":
    app.run(report_errors(main))
