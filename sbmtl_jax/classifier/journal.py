"""The answers of a `predict` run so far, on disk, so that it resumes and its memory stays flat."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sbmtl_jax.classifier.labeller import Answer
from sbmtl_jax.errors import InputError


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str) -> Answer | None:
        query = "SELECT probabilities, unfamiliarity FROM answers WHERE key = ?"
        row = self._database.execute(query, (key,)).fetchone()
        return row and Answer(np.frombuffer(row[0], np.float32), row[1])

    def put(self, key: str, answer: Answer) -> None:
        row = (key, answer.probabilities.astype(np.float32).tobytes(), answer.unfamiliarity)
        self._database.execute("INSERT OR REPLACE INTO answers VALUES (?, ?, ?)", row)

    def commit(self) -> None:
        self._database.commit()


@contextlib.contextmanager
def journal(out: Path) -> Iterator[Journal]:
    """Holds the journal beside `out` against other runs, and deletes it if the block succeeds."""
    path = out.with_name(f".{out.name}.partial")
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=0)) as database:
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; CREATE TABLE IF NOT EXISTS "
                "answers (key TEXT PRIMARY KEY, probabilities BLOB, unfamiliarity REAL); COMMIT;"
            )
            try:
                yield Journal(database)
            finally:
                database.commit()
    except sqlite3.Error as error:
        if error.sqlite_errorname == "SQLITE_BUSY":
            raise InputError(
                f"Another run is writing {out}; wait, or choose another --out."
            ) from None
        raise InputError(
            f"Cannot use {path} ({error}); delete it or choose another --out."
        ) from None
    path.unlink()
