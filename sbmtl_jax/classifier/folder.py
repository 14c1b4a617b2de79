"""Labelling files, resumably."""

import contextlib
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from sbmtl_jax.classifier.estimator import FewShotClassifier
from sbmtl_jax.classifier.journal import Journal
from sbmtl_jax.classifier.labeller import Answer
from sbmtl_jax.data.images.loading import UnreadableImage
from sbmtl_jax.files import fingerprint
from sbmtl_jax.progress import progress

_SECONDS_BETWEEN_COMMITS = 2


def label_files(
    classifier: FewShotClassifier, paths: Sequence[str], journal: Journal
) -> Iterator[tuple[str, Answer | UnreadableImage]]:
    """Labels the files that the journal lacks, then yields all of them in order."""
    stamps = [_stamp(path) for path in paths]
    # An answer is kept only for the same classifier, file and, if they matter, neighbours.
    run = fingerprint(classifier.fingerprint(), classifier.transductive and stamps)
    keys = [run + stamp for stamp in stamps]
    done = {position for position, key in enumerate(keys) if key in journal}
    unreadable, committed = {}, time.monotonic()
    with progress("labelling", len(paths), len(done)) as advance:
        for position, outcome in classifier.stream(paths, done):
            if isinstance(outcome, UnreadableImage):
                unreadable[position] = outcome
            else:
                if _stamp(paths[position]) != stamps[position]:  # No later run may take it up.
                    keys[position] = uuid.uuid4().hex
                journal.put(keys[position], outcome)
            if time.monotonic() - committed > _SECONDS_BETWEEN_COMMITS:
                journal.commit()
                committed = time.monotonic()
            advance(position not in done)
    for position, path in enumerate(paths):
        yield path, journal.get(keys[position]) or unreadable[position]


def _stamp(path: str) -> str:
    with contextlib.suppress(OSError):
        status = Path(path).stat()
        return fingerprint(
            path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        )
    return fingerprint(path)
