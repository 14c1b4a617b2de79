"""Label images, from a few labelled ones or a saved classifier. Run again, it resumes.

sbmtl predict --support=labelled/ --query=unlabelled/ --out=predictions.csv

The exit status is 3 if some images could not be read; their rows say why.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from absl.flags import DEFINE_boolean, FlagValues

from sbmtl_jax.cli import fit, flags
from sbmtl_jax.errors import InputError

if TYPE_CHECKING:
    from sbmtl_jax.classifier.estimator import FewShotClassifier
    from sbmtl_jax.classifier.journal import Journal
    from sbmtl_jax.reports.prediction_page import PredictionPage

SOME_UNREADABLE = 3


def define(values: FlagValues) -> None:
    fit.define_fitting(values)
    flags.define_text(values, "classifier", "A file from sbmtl fit, in place of --support.")
    flags.define_text(values, "query", "Give the image, or the folder of images, to label.")
    flags.define_text(
        values,
        "out",
        "The CSV to write, with a report beside it; or - for standard output.",
        "predictions.csv",
    )
    DEFINE_boolean("transductive", False, "Let the images inform each other.", flag_values=values)


def run(values: FlagValues) -> int:
    flags.require(values, "query", "out")
    if bool(values.support) == bool(values.classifier):
        raise InputError("Give either --support, with labelled images, or a saved --classifier.")
    if values.classifier:
        flags.refuse_beside_classifier(values, "query", "transductive")

    from sbmtl_jax import outputs
    from sbmtl_jax.data.labels.folders import find_images

    query = Path(values.query).expanduser()
    paths = [str(path) for path in find_images(query)]
    if not paths:
        raise InputError(f"There are no images in {values.query}; check --query.")
    if values.out == "-":
        return _to_standard_output(_classifier(values), query, paths)
    out = Path(values.out).expanduser()
    if out.suffix.lower() == ".html":
        raise InputError(f"--out={out} is the name of the report; give a .csv file.")
    if any(
        os.path.realpath(out) == os.path.realpath(Path(x).expanduser())
        for x in values.support or ()
    ):
        raise InputError(f"--out={out} is also --support; choose another --out.")
    outputs.check(out)
    outputs.check(out.with_suffix(".html"))
    return _to_files(_classifier(values), query, paths, out)


def _classifier(values: FlagValues) -> "FewShotClassifier":
    classifier = fit.fit(values) if values.support else fit.load(values)
    if values.transductive and not classifier.labeller_.can_be_transductive():
        raise InputError("--transductive does nothing with this model; drop it.")
    return classifier.set_params(transductive=values.transductive)


def _to_files(classifier: "FewShotClassifier", query: Path, paths: list[str], out: Path) -> int:
    from sbmtl_jax import outputs
    from sbmtl_jax.classifier.journal import journal

    with journal(out) as kept:
        with outputs.output(out) as table:
            page = _write_table(classifier, query, paths, kept, table)
            if not page.readable_count and out.exists():
                problem = ": ".join(page.unreadable[-1])
                raise InputError(f"No image could be read, so {out} stays as it was ({problem}).")
        page.write(out.with_suffix(".html"), classifier.quality_, _expected(classifier, page))
    print(_summary(classifier, page))
    print(f"Labelled {page.readable_count:,} images: {out}, {out.with_suffix('.html')}")
    return _status(page)


def _to_standard_output(classifier: "FewShotClassifier", query: Path, paths: list[str]) -> int:
    from sbmtl_jax.classifier.journal import journal

    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch, "predictions.csv")
        with journal(table) as kept:
            page = _write_table(classifier, query, paths, kept, table)
        with table.open("rb") as file:  # As bytes, whatever the console's encoding.
            shutil.copyfileobj(file, sys.stdout.buffer)
    sys.stdout.flush()
    print(_summary(classifier, page), file=sys.stderr)
    return _status(page)


def _write_table(
    classifier: "FewShotClassifier", query: Path, paths: list[str], kept: "Journal", table: Path
) -> "PredictionPage":
    """Labels the images into `table`, and returns what the page needs of them."""
    from sbmtl_jax.classifier.folder import label_files
    from sbmtl_jax.data.images.loading import UnreadableImage
    from sbmtl_jax.data.labels.folders import relative_name
    from sbmtl_jax.reports.prediction_page import PredictionPage
    from sbmtl_jax.reports.predictions import PredictionTable

    classes = [str(name) for name in classifier.classes_]
    page = PredictionPage(
        classes, classifier.model_name_, classifier.transductive, classifier.query_levels
    )
    # The page may be shared, so it names no folder above the query.
    root = query.parent if query.is_absolute() else Path()
    with table.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        rows = PredictionTable(file, classes)
        for path, outcome in label_files(classifier, paths, kept):
            name = relative_name(Path(path), root)
            if isinstance(outcome, UnreadableImage):
                rows.add_unreadable(path, outcome.reason)
                page.add_unreadable(name, outcome.reason)
                continue
            chances, unfamiliar = outcome.probabilities, classifier.past_threshold(outcome)
            rows.add(path, chances, None if classifier.threshold_ is None else unfamiliar)
            guess = (classes[chances.argmax()], chances.max())
            page.add(Path(path), name, *guess, outcome.unfamiliarity, unfamiliar, outcome.labelled)
    return page


def _expected(classifier: "FewShotClassifier", page: "PredictionPage") -> float | None:
    return page.mean_confidence if classifier.can_expect_accuracy else None


def _summary(classifier: "FewShotClassifier", page: "PredictionPage") -> str:
    from sbmtl_jax.reports.predictions import expectation_text, quality_text

    expected, quality = _expected(classifier, page), quality_text(classifier.quality_)
    if expected is None:
        return quality
    return f"{expectation_text(expected, page.unlabelled_count)}\n{quality}"


def _status(page: "PredictionPage") -> int:
    if not page.unreadable_count:
        return 0
    total, (name, reason) = page.unreadable_count + page.readable_count, page.unreadable[0]
    print(
        f"sbmtl: {page.unreadable_count:,} of {total:,} images could not be read, and the error "
        f"column says why. The first is {name!r}: {reason}.",
        file=sys.stderr,
    )
    return SOME_UNREADABLE
