"""Train a model on episodes. Run again, it resumes.

sbmtl train --flagfile=experiments/configs/paper.flags --data=miniimagenet/train --out=runs/paper
"""

from pathlib import Path
from typing import TYPE_CHECKING

from absl.flags import FlagValues

from sbmtl_jax.cli import flags
from sbmtl_jax.cli.process import keep_freed_memory
from sbmtl_jax.config import TrainConfig
from sbmtl_jax.data.sets import LabelColumns
from sbmtl_jax.errors import InputError

if TYPE_CHECKING:
    from sbmtl_jax.method.pipeline import Model


def define(values: FlagValues) -> None:
    flags.define_text(
        values, "data", f"Give {flags.LABELLED_IMAGES} to train on; or several, with commas."
    )
    flags.define_text(values, "out", "Give a folder for the model, checkpoints and metrics.")
    flags.define_text(
        values,
        "validation_data",
        "Held-out sets, which are taken out of --data. If unset: val beside a --data named train, "
        "or else a fifth of the classes.",
    )
    flags.define_text(values, "model", "A trained model to start from, in place of --method.")
    flags.define(TrainConfig(), values)
    flags.define(LabelColumns(), values)
    flags.define_levels(values)
    flags.define_distributed(values)


def run(values: FlagValues) -> None:
    config = flags.read(TrainConfig, values)
    flags.require(values, "data", "out")
    flags.refuse_idle_alpha(values)
    keep_freed_memory()

    data, validation = _open_data(values, config)

    from sbmtl_jax.runtime import cluster
    from sbmtl_jax.training.train import train

    cluster.join_processes(values.distributed)
    model = _starting_model(values, config) if values.model else None
    train(
        config,
        data,
        values.out,
        validation,
        model,
        flags.named(values, "method", "stages", "model"),
    )
    print(Path(values.out) / "model.safetensors")


def _open_data(values: FlagValues, config: TrainConfig) -> tuple[dict, dict | None]:
    from sbmtl_jax.data.sources import set_names, split_list, validation_beside

    def place(spec: str) -> Path:
        return Path(spec).expanduser().resolve()

    specs, held_out = split_list(values.data), []
    if values.validation_data:
        held_out = split_list(values.validation_data)
        specs = [spec for spec in specs if place(spec) not in map(place, held_out)]
        if not specs:
            raise InputError("--validation_data holds out all of --data; give it other sets.")
    elif len(specs) == 1 and (beside := validation_beside(specs[0])):
        held_out = [str(beside)]
    sets = flags.open_sets(values, set_names(specs + held_out * bool(config.validation_episodes)))
    named = list(sets.items())
    return dict(named[: len(specs)]), dict(named[len(specs) :]) or None


def _starting_model(values: FlagValues, config: TrainConfig) -> "Model":
    """`--model`, with the inner loop that the flags ask for. They cannot change its encoders."""
    from sbmtl_jax.method.edits import with_loop
    from sbmtl_jax.runtime.model_file import load_model
    from sbmtl_jax.training.recipes import make_pipeline
    from sbmtl_jax.training.settings import SHAPING

    model = load_model(values.model)
    given = [f"--{name}" for name in SHAPING if values[name].present]
    if given and make_pipeline(config)[0].encoders != model.pipeline.encoders:
        raise InputError(f"--model is not the model that {', '.join(given)} would make; drop one.")
    flags_by_field = {field: values[f"inner_{field}"] for field in ("optimizer", "learning_rate")}
    flags_by_field["block_share"] = values["block_share"]
    loop = {field: flag.value for field, flag in flags_by_field.items() if flag.present}
    return model._replace(pipeline=with_loop(model.pipeline, **loop))
