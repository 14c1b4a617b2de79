"""What a sitting ends with: a table, class folders or a classifier, beside the labels' file."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from sbmtl_jax import outputs
from sbmtl_jax.classifier.folder import Prediction
from sbmtl_jax.classifier.sorting import sort_into
from sbmtl_jax.data.sets import ImageSet, number_values
from sbmtl_jax.errors import InputError
from sbmtl_jax.labelling.session import Session
from sbmtl_jax.labelling.standing import Standing
from sbmtl_jax.reports.predictions import PredictionTable
from sbmtl_jax.runtime import model_file


def write_table(session: Session, precision: float | None) -> Path:
    standing, path = _settled(session), _beside(session, "predictions.csv")
    assert standing.guesses
    with (
        outputs.output(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        table = PredictionTable(file, standing.guesses.classes, accepts=True)
        for prediction in _predictions(session, standing, precision):
            table.add(prediction)
        for name, image in session.files.items():
            if image.problem:
                table.add_unreadable(name, image.problem)
    return path


def write_folders(session: Session, precision: float | None, links: bool) -> Path:
    """Always a new folder, since people go on working in an old one."""
    predictions = _predictions(session, _settled(session), precision)
    names = (_beside(session, f"sorted{n or ''}") for n in itertools.count())
    path = next(name for name in names if not os.path.lexists(name))
    found = (x._replace(path=str(session.files[x.path].path)) for x in predictions)
    sort_into(path, session.folder, found, links)
    return path


def write_classifier(session: Session) -> Path:
    """A whole fit, which also learns from the audit."""
    path = _beside(session, "classifier.safetensors")
    outputs.check(path, functools.partial(model_file.is_intact, "classifier"))
    marks = {row: x.label for row, x in _settled(session).marks.items() if x.label}
    images, (labels, classes) = list(map(session.path, marks)), number_values([*marks.values()])
    names = [image.relative_to(session.folder).as_posix() for image in images]
    settings = session.classifier.get_params() | dataclasses.asdict(session.catalogue.levels)
    classifier = type(session.classifier)(**settings)
    classifier.fit_set(ImageSet(images, labels, classes, names)).save(path)
    return path


def _settled(session: Session) -> Standing:
    standing = session.learn()
    waiting = any(file.row is None and not file.problem for file in session.files.values())
    if not standing or waiting or len(standing.folder) < len(session.catalogue):
        raise InputError("Some images are still being read; try again when they are done.")
    if not standing.guesses:
        raise InputError("There is nothing to guess from yet; label images of two classes.")
    return standing


def _predictions(
    session: Session, standing: Standing, precision: float | None
) -> Iterator[Prediction]:
    """With a `precision`, only the guesses that the audit vouches for are accepted."""
    guesses, audit, least = standing.guesses, standing.audit(), 0.0
    assert guesses
    if precision is not None:
        least = audit.threshold(precision) if audit else float("inf")
    for name, file in session.files.items():
        if file.row is None or file.row >= len(standing.folder):
            continue
        mark, answer = standing.marks.get(file.row), guesses.answer(file.row)
        given = (mark and mark.label) or None
        found = Prediction.of(name, answer, guesses.classes, guesses.threshold, given)
        yield found._replace(accepted=found.labelled or (not mark and found.confidence >= least))


def _beside(session: Session, ending: str) -> Path:
    """Outside the folder, or its copies would be taken for new images."""
    labels = session.ledger.path
    place = session.folder.parent if labels.is_relative_to(session.folder) else labels.parent
    path = place / f"{session.folder.name}.{ending}"
    return path.with_name(f"guesses.{path.name}") if path == labels else path
