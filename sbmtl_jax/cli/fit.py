"""Learn classes from labelled images, say how good to expect them to be, and save them.

sbmtl fit --support=labelled/ --out=classifier.safetensors
"""

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from absl.flags import DEFINE_multi_string, FlagValues

from sbmtl_jax.cli import flags
from sbmtl_jax.config import LabelConfig
from sbmtl_jax.data.sets import LabelColumns

if TYPE_CHECKING:
    from sbmtl_jax.classifier.estimator import FewShotClassifier


def define_fitting(values: FlagValues) -> None:
    DEFINE_multi_string(
        "support",
        None,
        "Give the labelled images, as class folders or a label file",
        flag_values=values,
    )
    flags.define_text(values, "model", "base, small, fast or a model file.", "base")
    flags.define(LabelConfig(), values)
    flags.define(LabelColumns(), values)
    flags.define_levels(values)


def define(values: FlagValues) -> None:
    define_fitting(values)
    flags.define_text(values, "out", "Give a file for the classifier.")


def fit(values: FlagValues) -> "FewShotClassifier":
    from sbmtl_jax.data.sources import open_labelled

    config, levels = flags.read(LabelConfig, values), flags.read_levels(values)
    data = open_labelled(values.support, flags.read(LabelColumns, values))

    from sbmtl_jax.classifier.estimator import FewShotClassifier

    settings = {**dataclasses.asdict(config), **dataclasses.asdict(levels)}
    return FewShotClassifier(values.model, **settings).fit_set(data)


def run(values: FlagValues) -> None:
    flags.require(values, "support", "out")

    from sbmtl_jax import outputs
    from sbmtl_jax.reports.predictions import quality_text
    from sbmtl_jax.runtime import model_file

    out = Path(values.out).expanduser()
    outputs.check(out, functools.partial(model_file.is_intact, "classifier"))
    classifier = fit(values)
    print(quality_text(classifier.quality_), flush=True)
    classifier.save(out)
    print(f"Saved {out}")
