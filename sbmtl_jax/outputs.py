"""The one rule for every output: replace only what we wrote and nobody has changed.

A hidden file beside each output holds its checksum, unless the output carries its own.
"""

import contextlib
import hashlib
import itertools
import logging
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from sbmtl_jax import files
from sbmtl_jax.errors import InputError

# Says whether a file that carries its own checksum is whole, and of the kind to be written.
Intact = Callable[[Path], bool]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class NotOurs(InputError):
    """Replacing the file might lose someone's work."""


def check(path: Path, intact: Intact | None = None) -> None:
    """Refuses what `output` would, so that a job can find out before its work."""
    files.check_local(path)
    if str(path) == "-":
        raise InputError("Only sbmtl predict writes to standard output; give --out a name.")
    target = _target(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=target.parent).close()
        _record(target).exists()  # It raises if the name is too long.
        status = path.stat()
    except FileNotFoundError:
        if target.parent.is_dir() and os.access(target.parent, os.W_OK):
            return
        raise InputError(f"Cannot write in {target.parent}; choose another --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path} ({error.strerror}); choose another --out.") from None
    if not stat.S_ISREG(status.st_mode):
        what = "a folder" if path.is_dir() else "a device or a pipe"
        raise InputError(f"{path} is {what}; give --out a file name.")
    if not status.st_mode & stat.S_IWUSR:
        raise NotOurs(f"{path} is read-only; choose another --out, or delete it.")
    if status.st_size and not (intact(target) if intact else _checksum(target) in _known(target)):
        raise NotOurs(
            f"{path} exists and is not as sbmtl left it, so it may hold your work; choose another "
            "--out, or delete it."
        )


def check_in_folder(out: Path, name: str) -> None:
    if str(out) == "-" or (out.exists() and not out.is_dir()):
        raise InputError(f"--out={out} is a file; give a folder.")
    check(out / name)


@contextlib.contextmanager
def output(path: Path, intact: Intact | None = None) -> Iterator[Path]:
    """Yields a temporary path, which becomes `path`, or the file that it links to."""
    check(path, intact)
    target = _target(path)
    with files.replacing(target) as temporary:
        yield temporary
        try:
            check(path, intact)
        except NotOurs:
            names = (target.with_stem(f"{target.stem}.new{n or ''}") for n in itertools.count())
            spare = temporary.rename(next(name for name in names if not os.path.lexists(name)))
            raise InputError(
                f"{path} changed during the run, so it stays as it is; the new one is {spare}."
            ) from None
        if not intact:
            # With the outgoing file's too, in case the run dies before the new one is in place.
            present = [file for file in (temporary, target) if file.exists()]
            files.write_text(_record(target), "".join(f"{_checksum(f)}\n" for f in present))


def write_text(path: Path, text: str) -> None:
    with output(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextlib.contextmanager
def unless_changed() -> Iterator[None]:
    """For the outputs of a finished run that is run again, which have nothing new to say."""
    try:
        yield
    except NotOurs as error:
        logging.getLogger(__name__).warning("Not written again: %s", error)


def as_text(cell: str, prefix: str = "'") -> str:
    """Keeps a spreadsheet from running a cell. A plain number such as -1 is no formula."""
    formula = cell.lstrip(" ").startswith(_FORMULA_STARTS) and not re.fullmatch(r"-[\d.]+", cell)
    return prefix + cell if formula else cell


def _target(path: Path) -> Path:
    return Path(os.path.realpath(path)) if os.path.islink(path) else path  # noqa: PTH114


def _record(target: Path) -> Path:
    return target.with_name(f".{target.name}.sbmtl")


def _known(target: Path) -> list[str]:
    record = _record(target)
    return record.read_text(errors="replace").split() if record.is_file() else []


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
