"""Trains the shipped models' own weights, and writes them into the package. It resumes.

python experiments/ship.py --data=source/val,domains/dtd,domains/plankton --out=runs/shipped

The weights read no feature, so those that are learned on one model serve all four.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from common import report_errors
from jax.scipy.optimize import minimize

from sbmtl_jax import Model, TrainConfig, open_images, save_model, train
from sbmtl_jax.cli.flags import from_flagfile
from sbmtl_jax.config import SHIPPED_MODELS
from sbmtl_jax.data.frames import Frames, spare_memory
from sbmtl_jax.data.sources import set_names
from sbmtl_jax.method import edits
from sbmtl_jax.method import pipeline as steps
from sbmtl_jax.runtime.model_file import SHIPPED_FOLDER
from sbmtl_jax.training import varied
from sbmtl_jax.training.losses import cross_entropy
from sbmtl_jax.training.recipes import make_pipeline
from sbmtl_jax.training.splits import Sets, split
from sbmtl_jax.training.stages import Training
from sbmtl_jax.training.stored_scores import stored_scores
from sbmtl_jax.types import Evidence

DATA = flags.DEFINE_list("data", None, "The domains to train on.")
OUT = flags.DEFINE_string("out", None, "A folder for the runs.")
TRUST_EPISODES = flags.DEFINE_integer("trust_episodes", 60, "Fine-tuned once, to fit the trust.")
RATES = flags.DEFINE_boolean("rates", False, "Also learn the adapters' rates. It needs a GPU.")
CONFIGS = Path(__file__).parent / "configs"
_QUERIES = 160


def as_shipped(name: str, trained: Model) -> Model:
    """A branch that `trained` lacks is as it starts."""
    pipeline, encoders = make_pipeline(TrainConfig(method=name))
    known = trained.weights["branches"]
    branches = {b.name: known.get(b.name) or b.init(jax.random.key(0)) for b in pipeline.branches}
    weights = {"encoders": encoders, "branches": branches, "head": trained.weights["head"]}
    return Model(pipeline, weights, trained.training)


def with_trust(model: Model, config: TrainConfig, data: Sets, episodes: int) -> Model:
    """The head's most probable trust in the adapters, under a standard normal prior."""
    images, pipeline = split(config, data, None)[0], edits.inductive(model.pipeline)
    run = Training(config, pipeline, Frames(images, pipeline.frame_size, spare_memory()), None)
    kind, head = varied.LONG._replace(queries=_QUERIES), model.weights["head"]
    pools = [
        varied.draw_lesson(images, config.episode, config.seed, index, kind)
        for index in range(episodes)
    ]
    stored = stored_scores(run, model._replace(pipeline=pipeline), [pool.task for pool in pools])
    examples = [
        (Evidence(scores, task.targets, task.query_mask), np.resize(labels, _QUERIES))
        for scores, (task, labels) in zip(stored, pools, strict=True)
    ]
    stacked = jax.tree.map(lambda *x: np.stack(x), *examples)

    def loss(trust: jax.Array) -> jax.Array:
        def of_episode(evidence: Evidence, labels: jax.Array) -> jax.Array:
            logits = steps.decide(pipeline.head, head | {"trust": trust}, evidence)
            mask = evidence.query_mask
            return mask.sum() * cross_entropy(logits, labels, mask)[0]

        return jax.vmap(of_episode)(*stacked).sum() + trust @ trust / 2

    head = head | {"trust": np.asarray(minimize(loss, jnp.zeros(2), method="BFGS").x)}
    return model._replace(weights=model.weights | {"head": head})


def main(_: list[str]) -> None:
    data = {name: open_images(spec) for name, spec in set_names(DATA.value).items()}
    config = from_flagfile(TrainConfig, CONFIGS / "shipped.flags")
    model = train(config, data, Path(OUT.value, "probe"))
    config = from_flagfile(TrainConfig, CONFIGS / "head.flags")
    model = as_shipped("base", train(config, data, Path(OUT.value, "head"), model=model))
    config = from_flagfile(TrainConfig, CONFIGS / "rates.flags")
    if RATES.value:
        model = train(config, data, Path(OUT.value, "rates"), model=model)
    elif TRUST_EPISODES.value:
        model = with_trust(model, config, data, TRUST_EPISODES.value)
    for name in SHIPPED_MODELS:
        save_model(as_shipped(name, model), SHIPPED_FOLDER / f"{name}.safetensors")


if __name__ == "__main__":
    flags.mark_flags_as_required(["data", "out"])
    app.run(report_errors(main))
