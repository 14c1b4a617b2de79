"""Learn classes from labelled images, say how good to expect them to be, and save them.

sbmtl fit --support=labelled/ --out=classifier.safetensors
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from absl.flags import FlagValues

from sbmtl_jax.cli import flags
from sbmtl_jax.config import LabelConfig
from sbmtl_jax.data.sets import LabelColumns
from sbmtl_jax.errors import InputError

if TYPE_CHECKING:
    from sbmtl_jax.classifier.estimator import FewShotClassifier


def define_fitting(values: FlagValues) -> None:
    flags.define_text(values, "support", "Give the labelled images, as class folders or a CSV.")
    flags.define_text(values, "model", "base, small, fast or a model file.", "base")
    flags.define(LabelConfig(), values)
    flags.define(LabelColumns(), values)


def define(values: FlagValues) -> None:
    define_fitting(values)
    flags.define_text(values, "out", "Give a file for the classifier.")


def fit(values: FlagValues) -> "FewShotClassifier":
    from sbmtl_jax.data.sources import open_images

    config = flags.read(LabelConfig, values)
    data = open_images(values.support, flags.read(LabelColumns, values))

    from sbmtl_jax.classifier.estimator import FewShotClassifier
    from sbmtl_jax.reports.predictions import quality_text

    classifier = FewShotClassifier(values.model, seed=config.seed, precision=config.precision)
    print(quality_text(classifier.fit_set(data).quality_), flush=True)
    return classifier


def check_output(path: Path, kind: str, is_ours: Callable[[Path], bool]) -> None:
    """An output may replace an earlier one of its kind, and nothing else."""
    from sbmtl_jax.runtime.files import check_writable

    if path.is_dir():
        raise InputError(f"{path} is a folder; give --out a file name.")
    if path.exists() and path.stat().st_size and not is_ours(path):
        raise InputError(f"{path} exists and is not {kind}; choose another --out, or delete it.")
    check_writable(path)


def run(values: FlagValues) -> None:
    flags.require(values, "support", "out")

    from sbmtl_jax.runtime import model_file

    def is_classifier(path: Path) -> bool:
        try:
            return bool(model_file.read_header(path, "classifier"))
        except InputError:
            return False

    out = Path(values.out).expanduser()
    check_output(out, "a classifier", is_classifier)
    fit(values).save(out)
    print(f"Saved {out}")
