"""Trains the shipped models' own weights, and writes them into the package. It resumes.

python experiments/ship.py --data=source/val,domains/dtd,domains/plankton --out=runs/shipped

The weights read no feature, so those that are learned on `base` serve all four.
"""

from pathlib import Path

from absl import app, flags
from common import report_errors

from sbmtl_jax import Model, TrainConfig, open_images, save_model, train
from sbmtl_jax.cli.flags import from_flagfile
from sbmtl_jax.config import SHIPPED_MODELS
from sbmtl_jax.data.sources import set_names
from sbmtl_jax.runtime.model_file import SHIPPED_FOLDER
from sbmtl_jax.training.recipes import make_pipeline

DATA = flags.DEFINE_list("data", None, "The domains to train on.", required=True)
OUT = flags.DEFINE_string("out", None, "A folder for the runs.", required=True)
RATES = flags.DEFINE_boolean("rates", False, "Also learn the adapters' rates. It needs a GPU.")
CONFIGS = Path(__file__).parent / "configs"


def ship(base: Model) -> None:
    for name in SHIPPED_MODELS:
        pipeline, encoders = make_pipeline(TrainConfig(method=name))
        branches = {b.name: base.weights["branches"][b.name] for b in pipeline.branches}
        weights = {"encoders": encoders, "branches": branches, "head": base.weights["head"]}
        save_model(Model(pipeline, weights, base.training), SHIPPED_FOLDER / f"{name}.safetensors")


def main(_: list[str]) -> None:
    data = {name: open_images(spec) for name, spec in set_names(DATA.value).items()}
    config = from_flagfile(TrainConfig, CONFIGS / "shipped.flags")
    model = train(config, data, Path(OUT.value, "base"))
    if RATES.value:
        config = from_flagfile(TrainConfig, CONFIGS / "rates.flags")
        model = train(config, data, Path(OUT.value, "rates"), model=model)
    ship(model)


if __name__ == "__main__":
    app.run(report_errors(main))
