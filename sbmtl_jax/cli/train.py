"""Train a model on episodes. Run again, it resumes.

sbmtl train --flagfile=experiments/configs/paper.flags --data=miniimagenet/train --out=runs/paper
"""

from pathlib import Path

from absl.flags import FlagValues

from sbmtl_jax.cli import flags
from sbmtl_jax.config import TrainConfig
from sbmtl_jax.data.sets import LabelColumns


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


def run(values: FlagValues) -> None:
    config, columns = flags.read(TrainConfig, values), flags.read(LabelColumns, values)
    flags.require(values, "data", "out")
    flags.refuse_idle_alpha(values)

    from sbmtl_jax.data.sources import open_images, validation_beside

    data = open_images(values.data, columns)
    held_out = values.validation_data or validation_beside(values.data)
    validation = open_images(held_out, columns) if held_out and config.validation_episodes else None

    from sbmtl_jax.runtime import devices, model_file
    from sbmtl_jax.training.train import train

    devices.join_processes()
    model = model_file.load_model(values.model) if values.model else None
    train(config, data, values.out, validation, model)
    print(Path(values.out) / "model.safetensors")
