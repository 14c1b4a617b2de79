"""Learn classes from labelled images, say how good to expect them to be, and save them.

sbmtl fit --support=labelled/ --out=classifier.safetensors
sbmtl fit --classifier=classifier.safetensors --support=more/ --out=classifier.safetensors
"""

import dataclasses
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from absl.flags import DEFINE_boolean, DEFINE_multi_string, FlagValues

from sbmtl_jax.cli import flags
from sbmtl_jax.config import METHOD_HELP, LabelConfig
from sbmtl_jax.data.sets import LabelColumns
from sbmtl_jax.errors import InputError

if TYPE_CHECKING:
    from sbmtl_jax.classifier.estimator import FewShotClassifier


def define_support(values: FlagValues) -> None:
    DEFINE_multi_string(
        "support",
        None,
        "Give the labelled images, as class folders or a label file",
        flag_values=values,
    )
    flags.define(LabelColumns(), values)


def define_features(values: FlagValues) -> None:
    flags.define_model(values)
    flags.define(LabelConfig(), values)
    flags.define_levels(values)


def define_fitting(values: FlagValues) -> None:
    define_support(values)
    define_features(values)
    flags.define_text(values, "method", METHOD_HELP + flags.METHOD_CHOICES)


def settings(values: FlagValues) -> dict:
    """What `define_features` gives a `FewShotClassifier`."""
    config, levels = flags.read(LabelConfig, values), flags.read_levels(values)
    found = {**dataclasses.asdict(config), **dataclasses.asdict(levels)}
    return found | {"model": values.model, "encoders": values.encoders}


def refuse_support_as_out(values: FlagValues) -> None:
    given = (values.out, *(values.support or ()))
    out, *support = (os.path.realpath(Path(x).expanduser()) for x in given)
    if out in support:
        raise InputError(f"--out={values.out} is also --support; choose another --out.")


def define(values: FlagValues) -> None:
    define_fitting(values)
    flags.define_text(values, "classifier", "A saved classifier to add the images to.")
    flags.define_text(values, "out", "Give a file for the classifier.")
    DEFINE_boolean(
        "examples",
        True,
        "Keep each image's name, features and a tiny thumbnail, so that more can be added later.",
        flag_values=values,
    )


def fit(values: FlagValues) -> "FewShotClassifier":
    from sbmtl_jax.data.sources import open_labelled

    chosen = settings(values)
    data = open_labelled(values.support, flags.read(LabelColumns, values))

    from sbmtl_jax.classifier.estimator import FewShotClassifier

    return FewShotClassifier(**chosen, method=values.method).fit_set(data)


def load(values: FlagValues) -> "FewShotClassifier":
    """`--classifier`, with the window and bands that it has not settled."""
    from sbmtl_jax.classifier.estimator import FewShotClassifier

    classifier = FewShotClassifier.load(values.classifier)
    for name, value in dataclasses.asdict(flags.read_levels(values)).items():
        if value and getattr(classifier.levels_, name) not in (None, value):
            raise InputError(f"--{name} was fixed when this --classifier was fitted; drop it.")
        classifier.set_params(**{name: value} if value else {})
    return classifier


def _add_to_saved(values: FlagValues) -> "FewShotClassifier":
    from sbmtl_jax.data.sources import open_labelled

    flags.refuse_beside_classifier(values, "support", "examples", *flags.COLUMNS)
    data = open_labelled(values.support, flags.read(LabelColumns, values), whole=False)
    return load(values).add_set(data)


def run(values: FlagValues) -> None:
    flags.require(values, "support", "out")

    from sbmtl_jax import outputs
    from sbmtl_jax.reports.predictions import quality_text
    from sbmtl_jax.runtime import model_file

    out = Path(values.out).expanduser()
    outputs.check(out, functools.partial(model_file.is_intact, "classifier"))
    classifier = _add_to_saved(values) if values.classifier else fit(values)
    print(quality_text(classifier.quality_), flush=True)
    classifier.save(out, values.examples)
    print(f"Saved {out}")
