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
    flags.define_text(values, "data", f"Give {flags.LABELLED_IMAGES} to train on.")
    flags.define_text(values, "out", "Give a folder for the model, checkpoints and metrics.")
    flags.define_text(
        values,
        "validation_data",
        "Held-out classes. If unset: val beside a --data named train, or else a fifth of --data.",
    )
    flags.define_text(values, "model", "A trained model to start from, in place of --method.")
    flags.define(TrainConfig(), values)
    flags.define(LabelColumns(), values)
    flags.define_levels(values)
    flags.define_distributed(values)


def run(values: FlagValues) -> None:
    config, columns = flags.read(TrainConfig, values), flags.read(LabelColumns, values)
    flags.require(values, "data", "out")
    flags.refuse_idle_alpha(values)
    keep_freed_memory()

    from sbmtl_jax.data.sources import open_images, validation_beside

    data = open_images(values.data, columns, flags.read_levels(values))
    held_out = values.validation_data or validation_beside(values.data)
    validation = open_images(held_out, columns) if held_out and config.validation_episodes else None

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


def _starting_model(values: FlagValues, config: TrainConfig) -> "Model":
    """`--model`, with the inner loop that the flags ask for. They cannot change its encoders."""
    from sbmtl_jax.method.edits import with_loop
    from sbmtl_jax.runtime.model_file import load_model
    from sbmtl_jax.training.settings import SHAPING
    from sbmtl_jax.training.train import make_pipeline

    model = load_model(values.model)
    given = [f"--{name}" for name in SHAPING if values[name].present]
    if given and make_pipeline(config).encoders != model.pipeline.encoders:
        raise InputError(f"--model is not the model that {', '.join(given)} would make; drop one.")
    flags_by_field = {field: values[f"inner_{field}"] for field in ("optimizer", "learning_rate")}
    loop = {field: flag.value for field, flag in flags_by_field.items() if flag.present}
    return model._replace(pipeline=with_loop(model.pipeline, **loop))
