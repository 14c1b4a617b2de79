"""Label images, from a few labelled ones or a saved classifier. Run again, it resumes.

sbmtl predict --support=labelled/ --query=unlabelled/ --out=predictions.csv

The exit status is 3 if some images could not be read; their rows say why.
"""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from absl.flags import DEFINE_boolean, FlagValues

from sbmtl_jax.cli import fit, flags
from sbmtl_jax.config import LabelConfig
from sbmtl_jax.data.sets import LabelColumns
from sbmtl_jax.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Iterable

    from sbmtl_jax.classifier.estimator import FewShotClassifier

SOME_UNREADABLE = 3


def define(values: FlagValues) -> None:
    fit.define_fitting(values)
    flags.define_text(values, "classifier", "A file from sbmtl fit, in place of --support.")
    flags.define_text(values, "query", "Give the image, or the folder of images, to label.")
    flags.define_text(
        values, "out", "The CSV to write; a report goes beside it.", "predictions.csv"
    )
    DEFINE_boolean("transductive", False, "Let the images inform each other.", flag_values=values)


def run(values: FlagValues) -> int:
    flags.require(values, "query", "out")
    if bool(values.support) == bool(values.classifier):
        raise InputError("Give either --support, with labelled images, or a saved --classifier.")
    fields = (*dataclasses.fields(LabelConfig), *dataclasses.fields(LabelColumns))
    for name in ("model", *(field.name for field in fields)):
        if values.classifier and values[name].present:
            raise InputError(f"--{name} is fixed when a --classifier is fitted; drop it.")

    from sbmtl_jax.data.folders import find_images
    from sbmtl_jax.reports.predictions import holds_predictions

    paths = [str(path) for path in find_images(Path(values.query).expanduser())]
    if not paths:
        raise InputError(f"There are no images in {values.query}; check --query.")
    out = Path(values.out).expanduser()
    if out.suffix.lower() == ".html":
        raise InputError(f"--out={out} is the name of the report; give a .csv file.")
    if values.support and out.resolve() == Path(values.support).expanduser().resolve():
        raise InputError(f"--out={out} is also --support; choose another --out.")
    fit.check_output(out, "an unedited table of predictions", holds_predictions)
    fit.check_output(out.with_suffix(".html"), "a report", _is_report)

    from sbmtl_jax.classifier.estimator import FewShotClassifier
    from sbmtl_jax.classifier.folder import label_files
    from sbmtl_jax.classifier.journal import journal

    classifier = fit.fit(values) if values.support else FewShotClassifier.load(values.classifier)
    classifier.set_params(transductive=values.transductive)
    with journal(out) as kept:
        unreadable = _write(classifier, label_files(classifier, paths, kept), out)
    print(f"Labelled {len(paths) - unreadable:,} images: {out}, {out.with_suffix('.html')}")
    if unreadable:
        print(
            f"sbmtl: {unreadable:,} of {len(paths):,} images could not be read; the error column "
            f"of {out} says why.",
            file=sys.stderr,
        )
    return SOME_UNREADABLE if unreadable else 0


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b'<meta name="generator" content="sbmtl">' in file.read(1024)


def _write(classifier: "FewShotClassifier", outcomes: "Iterable[tuple]", out: Path) -> int:
    """Writes the table and the page, and returns how many images were unreadable."""
    from sbmtl_jax.data.folders import portable
    from sbmtl_jax.data.images import UnreadableImage
    from sbmtl_jax.reports.prediction_page import PredictionPage
    from sbmtl_jax.reports.predictions import prediction_table

    classes, unreadable, labelled = [str(name) for name in classifier.classes_], 0, 0
    page = PredictionPage(classes, str(classifier.model), classifier.transductive)
    with prediction_table(out, classes) as table:
        for path, outcome in outcomes:
            if isinstance(outcome, UnreadableImage):
                table.add_unreadable(path, outcome.reason)
                page.add_unreadable(portable(path), outcome.reason)
                unreadable, problem = unreadable + 1, f"{path}: {outcome.reason}"
                continue
            labelled += 1
            probabilities, unfamiliar = outcome.probabilities, classifier.past_threshold(outcome)
            table.add(path, probabilities, None if classifier.threshold_ is None else unfamiliar)
            label, confidence = classes[probabilities.argmax()], probabilities.max()
            page.add(
                Path(path), portable(path), label, confidence, outcome.unfamiliarity, unfamiliar
            )
        if not labelled and out.exists():
            raise InputError(f"No image could be read, so {out} stays as it was ({problem}).")
    page.write(out.with_suffix(".html"), classifier.quality_)
    return unreadable
