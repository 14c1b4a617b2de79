"""Atomic writes, the cache folder, and output folders that belong to one run."""

import contextlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from sbmtl_jax.errors import InputError

RUN_FORMAT = 1


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a temporary path, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        if durable:
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Finds out before the work, not after it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"Cannot write {path} ({error.strerror}); choose another --out.") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def read_lines(path: Path) -> list[dict]:
    """Reads a JSON-lines log, less the unfinished line that a killed run may have left."""
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]


def write_lines(path: Path, records: list[dict]) -> None:
    write_text(path, "".join(json.dumps(record) + "\n" for record in records))


def append_lines(path: Path, records: list[dict]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(json.dumps(record) + "\n" for record in records))


def cache_folder() -> Path:
    return Path(os.environ.get("SBMTL_CACHE") or "~/.cache/sbmtl").expanduser()


@contextlib.contextmanager
def exclusively(lock: Path, out: Path) -> Iterator[None]:
    """Holds a lock that the system releases however the process ends."""
    try:
        held = filelock.FileLock(lock).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"Another run is writing to {out}; wait, or choose another --out."
        ) from None
    with held:
        yield


def check_run_folder(out: Path, identity: dict) -> None:
    """Refuses a folder that holds anything but the run that `identity` describes."""
    if out.is_file():
        raise InputError(f"--out={out} is a file; give a folder.")
    if not (out / "run.json").exists():
        if out.exists() and any(not path.name.startswith(".") for path in out.iterdir()):
            raise InputError(f"--out={out} holds other files; choose a new or empty folder.")
        return
    try:
        found = json.loads((out / "run.json").read_bytes())
    except ValueError:
        raise InputError(f"{out / 'run.json'} is damaged; choose another --out.") from None
    for name, value in json.loads(json.dumps({"format": RUN_FORMAT, **identity})).items():
        if found.get(name) != value:
            raise InputError(
                f"--out={out} holds a different run, whose {name} is {found.get(name)} and not "
                f"{value}; choose another --out."
            )


@contextlib.contextmanager
def run_folder(out: Path, identity: dict, owner: bool = True) -> Iterator[None]:
    """Takes `out` for one run, new or resumed. Of several processes, only one is the owner."""
    check_run_folder(out, identity)
    if not owner:
        yield
        return
    out.mkdir(parents=True, exist_ok=True)
    with exclusively(out / ".lock", out):
        check_run_folder(out, identity)  # Another run may have come and gone before the lock.
        write_json(out / "run.json", {"format": RUN_FORMAT, **identity})
        yield
