"""Asks whether a meta-learned start helps on domains that were left out. It resumes.

python experiments/meta_transfer.py --train=source/train,dtd,omniglot --validation=grocery \\
    --test=eurosat,isic --out=runs/meta_transfer

Both sides fine-tune a pretrained encoder's last blocks with the paper's inner loop. One starts
from the pretrained weights, and the other from meta-trained ones. Each side's rates are those that
do best on the validation domains.
"""

import dataclasses
from pathlib import Path

import numpy as np
from absl import app, flags
from common import EXPORT, report_errors
from paired import accuracies, cells, gains

import sbmtl_jax as sbmtl
from sbmtl_jax import files
from sbmtl_jax.data.sources import set_names
from sbmtl_jax.method import edits
from sbmtl_jax.method.softmax_sum import SoftmaxSum
from sbmtl_jax.reports.markdown import table
from sbmtl_jax.training.recipes import make_pipeline
from sbmtl_jax.training.stages import fresh_weights

TRAIN = flags.DEFINE_list("train", None, "Domains to meta-train on.", required=True)
VALIDATION = flags.DEFINE_list("validation", None, "Domains that choose rates.", required=True)
TEST = flags.DEFINE_list("test", None, "Domains for the answer.", required=True)
OUT = flags.DEFINE_string("out", None, "A folder for models and results.", required=True)
ENCODER = flags.DEFINE_string("encoder", "facebook/dinov2-small", "A hub name or a folder.")
SIZE = flags.DEFINE_integer("image_size", 112, "In pixels.")
BLOCKS = flags.DEFINE_integer("adapted_blocks", 1, "Blocks that are fine-tuned.")
STEPS = flags.DEFINE_integer("meta_steps", 500, "Of two episodes each, for each outer rate.")
EPISODES = flags.DEFINE_integer("episodes", 60, "On each test domain; half as many to validate.")
# The classifier's rate, and the blocks'.
_INNER_RATES = ((1e-4, 1e-4), (3e-4, 3e-5), (3e-4, 1e-4), (3e-4, 3e-4), (1e-3, 1e-4))
_OUTER_RATES = (1e-5, 1e-4)


def opened(specs: list[str]) -> dict:
    return {name: sbmtl.open_images(spec) for name, spec in set_names(specs).items()}


def at_rates(model: sbmtl.Model, rates: tuple[float, float]) -> sbmtl.Model:
    loop = {"learning_rate": rates[0], "block_share": rates[1] / rates[0]}
    return model._replace(pipeline=edits.with_loop(model.pipeline, **loop))


def measured(models: dict, sets: dict, episodes: int, folder: str, shots: int = 5) -> dict:
    config = sbmtl.EvaluateConfig(episode=sbmtl.EpisodeConfig(shots=shots), episodes=episodes)
    first = next(iter(models.values()))
    results = sbmtl.compare(config, sets, first, models, Path(OUT.value, folder))
    return {name: accuracies(results, name) for name in models}


def best(models: dict, folder: str, lines: list) -> sbmtl.Model:
    found = measured(models, opened(VALIDATION.value), EPISODES.value // 2, folder)
    lines += [[name, *cells(by_set)] for name, by_set in found.items()]
    print(*lines[-len(found) :], sep="\n", flush=True)
    return models[max(found, key=lambda name: np.mean(found[name]))]


def tuned(model: sbmtl.Model, name: str, lines: list) -> sbmtl.Model:
    grid = {f"{name}, inner {a:g} and {b:g}": at_rates(model, (a, b)) for a, b in _INNER_RATES}
    return best(grid, f"rates_{name}", lines)


def main(_: list[str]) -> None:
    config = sbmtl.TrainConfig(
        episode=sbmtl.EpisodeConfig(),
        encoders=(ENCODER.value,),
        image_size=SIZE.value,
        adapted_blocks=BLOCKS.value,
        meta_steps=STEPS.value,
        episodes_per_step=2,
        cosine_decay=True,
        images_per_class=45,
        validation_episodes=0,
    )
    # Encoder A alone, so that neither the GNN nor a second branch can hide the difference.
    pipeline, variables = make_pipeline(config)
    pipeline = dataclasses.replace(edits.with_branches(pipeline, "learned"), head=SoftmaxSum())
    pretrained, lines = sbmtl.Model(pipeline, fresh_weights(pipeline, 5, 0, variables), {}), []
    start, trained = tuned(pretrained, "pretrained", lines), {}
    for rate in _OUTER_RATES:
        outer = dataclasses.replace(config, learning_rate=rate / pipeline.branches[0].offset_unit)
        folder = Path(OUT.value, f"outer_{rate:g}")
        trained[f"meta-trained, outer {rate:g}"] = sbmtl.train(
            outer, opened(TRAIN.value), folder, model=start
        )
    meta = tuned(best(trained, "outer_rates", lines), "meta-trained", lines)

    models = {"pretrained": start, "meta-trained": meta}
    models["frozen"] = start._replace(pipeline=edits.with_loop(start.pipeline, block_share=0.0))
    test, parts = opened(TEST.value), ["# Does meta transfer-learning help?"]
    for shots in (1, 5):
        found = measured(models, test, EPISODES.value, f"test_{shots}", shots)
        rows = [[name, *cells(by_set)] for name, by_set in found.items()]
        for first, second in (("pretrained", "frozen"), ("meta-trained", "pretrained")):
            rows.append([f"{first} − {second}", *cells(gains(found[first], found[second]), "+")])
        parts += [f"## Test domains, {shots}-shot", table(["start", *test, "mean"], rows)]
    header = ["start and rates", *set_names(VALIDATION.value), "mean"]
    parts += ["## Validation domains, 5-shot", table(header, lines)]
    for folder in filter(None, (OUT.value, EXPORT.value)):
        files.write_text(Path(folder, "meta_transfer.md"), "\n\n".join(parts) + "\n")
    print(*parts, sep="\n\n")


if __name__ == "__main__":
    app.run(report_errors(main))
