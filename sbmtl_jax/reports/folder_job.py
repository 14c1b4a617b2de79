"""`sbmtl predict` after the fit: from a folder to its table, its page and its class folders."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from sbmtl_jax import outputs
from sbmtl_jax.classifier.folder import LabelledFiles, Prediction
from sbmtl_jax.classifier.inputs import refuse_respelt
from sbmtl_jax.classifier.journal import journal
from sbmtl_jax.classifier.sorting import check_destination, sort_into
from sbmtl_jax.data.labels.folders import find_images, relative_name
from sbmtl_jax.data.labels.label_files import read_label_file
from sbmtl_jax.data.labels.tables import read_table
from sbmtl_jax.data.sets import LabelColumns
from sbmtl_jax.errors import InputError
from sbmtl_jax.reports.prediction_page import PredictionPage
from sbmtl_jax.reports.predictions import (
    PredictionTable,
    audit_text,
    expectation_text,
    quality_text,
)

if TYPE_CHECKING:  # A wrong flag is refused before JAX is imported.
    from sbmtl_jax.classifier.estimator import FewShotClassifier


class FolderJob:
    """Making one checks its inputs, which are the command's flags."""

    def __init__(
        self,
        query: str,
        audit: str | None = None,
        precision: float | None = None,
        sort_into: str | None = None,
        links: bool = False,
    ) -> None:
        self.query, self.precision, self.links = Path(query).expanduser(), precision, links
        self.paths = [str(path) for path in find_images(self.query)]
        if not self.paths:
            raise InputError(f"There are no images in {query}; check --query.")
        self.sorted = Path(sort_into).expanduser() if sort_into else None
        if self.sorted:
            check_destination(self.sorted, self.query)
        self.audited = self._read_audit(Path(audit).expanduser()) if audit else {}

    def run(
        self, classifier: "FewShotClassifier", out: Path, with_page: bool = True
    ) -> tuple[PredictionPage, str]:
        """Returns the page, and a summary as text."""
        refuse_respelt(list(map(str, classifier.classes_)), self.audited.values())
        with journal(out) as kept:
            files, least, lines = LabelledFiles(classifier, self.paths, kept, self.audited), 0.0, []
            if self.audited:
                audit = files.audit()
                if not len(audit.right):
                    raise InputError("The classifier learned from all of --audit; draw another.")
                least = audit.threshold(self.precision) if self.precision else 0.0
                lines.append(audit_text(audit, self.precision, least))
            with outputs.output(out) as table:
                page = self._write_table(classifier, files, least, table)
                if not page.readable_count and out.exists():
                    why = ": ".join(page.unreadable[-1])
                    raise InputError(f"No image could be read, so {out} stays as it was ({why}).")
            expected = page.mean_confidence if classifier.can_expect_accuracy else None
            if with_page:
                page.write(out.with_suffix(".html"), classifier.quality_, expected)
            if self.sorted:
                found = (x for x in files.predictions(least) if isinstance(x, Prediction))
                sort_into(self.sorted, self.query, found, self.links)
        if expected is not None:
            lines.append(expectation_text(expected, page.unlabelled_count))
        return page, "\n".join([*lines, quality_text(classifier.quality_)])

    def _write_table(
        self, classifier: "FewShotClassifier", files: LabelledFiles, least: float, table: Path
    ) -> PredictionPage:
        page = PredictionPage(
            files.classes, classifier.model_name_, classifier.transductive, classifier.query_levels
        )
        # The page may be shared, so it names no folder above the query.
        root = self.query.parent if self.query.is_absolute() else Path()
        with table.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            rows = PredictionTable(file, files.classes, accepts=self.precision is not None)
            for x in files.predictions(least):
                if isinstance(x, Prediction):
                    rows.add(x)
                    name = relative_name(Path(x.path), root)
                    doubts = (x.confidence, x.unfamiliarity, bool(x.unfamiliar))
                    page.add(Path(x.path), name, x.label, *doubts, x.labelled)
                else:
                    rows.add_unreadable(x.name, x.reason)
                    page.add_unreadable(relative_name(Path(x.name), root), x.reason)
        return page

    def _read_audit(self, path: Path) -> dict[str, str]:
        table = read_table(path, {"path", "label"})
        if {"how", "confidence"} & set(table.header):
            raise InputError(f"{path} is no random sample; draw one with sbmtl suggest --audit.")
        data = read_label_file(path, LabelColumns(), whole=False)
        if len(data) < len(table.rows):
            raise InputError(
                f"{path} has blank or repeated rows, and leaving out the hard images would flatter "
                "the guesses; label each once, with any other name for junk."
            )
        images = [os.path.realpath(str(image)) for image in data.images]
        if outside := set(images) - set(map(os.path.realpath, self.paths)):
            raise InputError(f"{min(outside)} of --audit is not in --query; audit this folder.")
        return {image: data.classes[i] for image, i in zip(images, data.labels, strict=True)}
