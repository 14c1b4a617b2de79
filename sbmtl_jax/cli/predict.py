"""Label images, from a few labelled ones or a saved classifier. Run again, it resumes.

sbmtl predict --support=labelled/ --query=unlabelled/ --out=predictions.csv

The exit status is 3 if some images could not be read; their rows say why.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from absl.flags import DEFINE_boolean, DEFINE_float, FlagValues

from sbmtl_jax.cli import fit, flags
from sbmtl_jax.errors import InputError
from sbmtl_jax.files import is_inside

if TYPE_CHECKING:
    from sbmtl_jax.classifier.estimator import FewShotClassifier
    from sbmtl_jax.reports.folder_job import FolderJob
    from sbmtl_jax.reports.prediction_page import PredictionPage

SOME_UNREADABLE = 3
_OF_THE_JOB = ("query", "transductive", "sort_into", "links", "audit", "accept")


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
    flags.define_text(values, "sort_into", "A new folder for copies, with one subfolder a class.")
    DEFINE_boolean("links", False, "With --sort_into, make links, not copies.", flag_values=values)
    flags.define_text(values, "audit", "A filled-in list from sbmtl suggest --audit.")
    text = "With --audit, the share of accepted guesses that must be right, such as 0.95."
    DEFINE_float("accept", None, text, flag_values=values)


def run(values: FlagValues) -> int:
    flags.require(values, "query", "out")
    if bool(values.support) == bool(values.classifier):
        raise InputError("Give either --support, with labelled images, or a saved --classifier.")
    if values.classifier:
        flags.refuse_beside_classifier(values, *_OF_THE_JOB)
    for name, needed in (("links", "sort_into"), ("accept", "audit")):
        if values[name].present and not values[needed].value:
            raise InputError(f"--{name} does nothing without --{needed}; add it.")
    if values.accept is not None and not 0 < values.accept < 1:
        raise InputError(f"--accept is {values.accept:g}; give a share below 1, such as 0.95.")

    from sbmtl_jax import outputs
    from sbmtl_jax.reports.folder_job import FolderJob

    job = FolderJob(values.query, values.audit, values.accept, values.sort_into, values.links)
    if values.out == "-":
        return _to_standard_output(_classifier(values), job)
    out = Path(values.out).expanduser()
    if out.suffix.lower() == ".html":
        raise InputError(f"--out={out} is the name of the report; give a .csv file.")
    if job.sorted and is_inside(out, job.sorted):
        raise InputError(f"--out={out} is inside --sort_into; choose a place outside it.")
    fit.refuse_support_as_out(values)
    outputs.check(out)
    outputs.check(out.with_suffix(".html"))
    page, summary = job.run(_classifier(values), out)
    print(summary)
    written = ", ".join(str(x) for x in (out, out.with_suffix(".html"), job.sorted) if x)
    print(f"Labelled {page.readable_count:,} images: {written}")
    return _status(page)


def _classifier(values: FlagValues) -> "FewShotClassifier":
    classifier = fit.fit(values) if values.support else fit.load(values)
    if values.transductive and not classifier.labeller_.can_be_transductive():
        raise InputError("--transductive does nothing with this model; drop it.")
    return classifier.set_params(transductive=values.transductive)


def _to_standard_output(classifier: "FewShotClassifier", job: "FolderJob") -> int:
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch, "predictions.csv")
        page, summary = job.run(classifier, table, with_page=False)
        with table.open("rb") as file:  # As bytes, whatever the console's encoding.
            shutil.copyfileobj(file, sys.stdout.buffer)
    sys.stdout.flush()
    print(summary, file=sys.stderr)
    return _status(page)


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
