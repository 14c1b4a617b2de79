"""The answers of a `predict` run so far, on disk, so that it resumes and its memory stays flat."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sbmtl_jax.classifier.answer import Answer
from sbmtl_jax.errors import InputError
from sbmtl_jax.files import checksum, in_use


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str) -> Answer | None:
        """None too for an answer that no longer matches its checksum."""
        row = self._database.execute("SELECT numbers FROM kept WHERE key = ?", (key,)).fetchone()
        if not row or row[0][:4] != checksum(key, row[0][4:]):
            return None
        numbers = np.frombuffer(row[0][4:], np.float32)
        return Answer(numbers[2:], float(numbers[0]), None if numbers[1] < 0 else int(numbers[1]))

    def put(self, key: str, answer: Answer) -> None:
        label = -1 if answer.label is None else answer.label
        numbers = np.r_[answer.unfamiliarity, label, answer.probabilities]
        content = numbers.astype(np.float32).tobytes()
        row = (key, checksum(key, content) + content)
        self._database.execute("INSERT OR REPLACE INTO kept VALUES (?, ?)", row)

    def commit(self) -> None:
        self._database.commit()


@contextlib.contextmanager
def journal(out: Path) -> Iterator[Journal]:
    """Holds the journal beside `out` against other runs, and deletes it if the block succeeds."""
    path = out.with_name(f".{out.name}.partial")
    path.touch(0o600)
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=0)) as database:
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; CREATE TABLE IF NOT EXISTS "
                "kept (key TEXT PRIMARY KEY, numbers BLOB); COMMIT;"
            )
            try:
                yield Journal(database)
            finally:
                database.commit()
    except sqlite3.Error as error:
        if error.sqlite_errorname == "SQLITE_BUSY":
            raise in_use(out) from None
        if error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
            raise OSError(f"Cannot write {path} ({error}); make room, and run again.") from None
        raise InputError(
            f"Cannot use {path} ({error}); delete it or choose another --out."
        ) from None
    path.unlink()
