"""Atomic writes, the cache folder, and output folders that belong to one run."""

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath, PureWindowsPath

import filelock

from sbmtl_jax.errors import InputError

RUN_FORMAT = 1


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True, mode: int = 0o666) -> Iterator[Path]:
    """Yields a temporary path, which takes the place and permissions of `path` on success."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch(mode)
        with contextlib.suppress(OSError, AttributeError):  # There may be no file, or no owners.
            shutil.copymode(path, temporary)
            os.chown(temporary, -1, path.stat().st_gid)
            os.chown(temporary, path.stat().st_uid, -1)
        yield temporary
        if durable:
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, os.fspath(temporary)):
            error.filename = os.fspath(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def as_json(value: object) -> str:
    return json.dumps(value, indent=1) + "\n"


def write_json(path: Path, value: object) -> None:
    write_text(path, as_json(value))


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


def checksum(key: str, content: bytes) -> bytes:
    """Four bytes that tell whether a stored entry is whole, and under its own key."""
    return zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(4)


def stamp(path: str | os.PathLike) -> str:
    """It changes when the file does."""
    with contextlib.suppress(OSError):
        status = Path(path).stat()
        times = (status.st_mtime_ns, status.st_ctime_ns)
        return fingerprint(os.fspath(path), status.st_ino, status.st_size, *times)
    return fingerprint(os.fspath(path))


def cache_folder(kind: str) -> Path | None:
    """A folder that only this user can open, or None if there can be none."""
    root = Path(os.environ.get("SBMTL_CACHE") or "~/.cache/sbmtl").expanduser()
    try:
        for folder in (root, root / kind):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if hasattr(os, "geteuid") and folder.stat().st_uid != os.geteuid():
            return None  # Its owner could read our images' features, or plant a program.
        folder.chmod(0o700)
    except OSError:
        return None
    return folder


def shareable(name: str | os.PathLike, parts: int = 1) -> str:
    """What a file that others may see calls a path: if it is absolute, only its last parts."""
    text = os.fspath(name)
    if text.startswith("tfds:"):
        return "tfds:" + shareable(text.removeprefix("tfds:"))
    path = PureWindowsPath(text) if PureWindowsPath(text).drive else PurePath(text)
    if not path.anchor and not text.startswith("~"):
        return text
    if path.name == "model.safetensors":  # Every training run calls its model the same.
        parts = 2
    return "/".join(path.parts[1:][-parts:])


def in_use(out: Path) -> InputError:
    return InputError(f"Another run is writing to {out}; wait, or choose another --out.")


@contextlib.contextmanager
def exclusively(lock: Path, out: Path) -> Iterator[None]:
    """Holds a lock that the system releases however the process ends."""
    try:
        held = filelock.FileLock(lock).acquire(blocking=False)
    except filelock.Timeout:
        raise in_use(out) from None
    with held:
        yield


def recorded(out: Path) -> dict:
    """What run.json says of the run in `out`; nothing if it is missing or damaged."""
    try:
        found = dict(json.loads((out / "run.json").read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}
    # 0.2.0 recorded a training's flag as it was given, and had no rounding on a CPU.
    return found | {"precision": "float32"} if found.get("precision") == "auto" else found


def shorter_run(out: Path, identity: dict, lengths: Iterable[str]) -> dict:
    """Those of the settings `lengths` that the run in `out` has less of, with its values."""
    found = recorded(out)
    shared = (name for name in lengths if isinstance(found.get(name), int) and name in identity)
    return {name: found[name] for name in shared if found[name] < identity[name]}


def check_local(out: str | os.PathLike) -> None:
    """A path would turn `gs://bucket/run` into a local folder, which is lost with the machine."""
    if found := re.match(r"([a-z][a-z0-9+]+):[/\\]", os.fspath(out)):
        raise InputError(
            f"--out is on {found[1]}://, and only a local path can be written; mount that "
            "storage, or copy the results there afterwards."
        )
    try:
        Path(out).expanduser().stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise InputError(f"{out} leads through a loop of links; choose another.") from None


def is_inside(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def check_run_folder(out: Path, identity: dict, shorter: dict | None = None) -> None:
    """Refuses a folder that holds anything but the run that `identity` describes.

    `shorter` is what differs in an earlier run that this one extends.
    """
    check_local(out)
    if str(out) == "-":
        raise InputError("Only sbmtl predict writes to standard output; give --out a folder.")
    if out.exists() and not out.is_dir():
        raise InputError(f"--out={out} is a file; give a folder.")
    if not (out / "run.json").exists():
        if out.exists() and any(not path.name.startswith(".") for path in out.iterdir()):
            raise InputError(f"--out={out} holds other files; choose a new or empty folder.")
        return
    found = recorded(out)
    if not {"command", "format"} <= set(found):
        raise InputError(f"{out / 'run.json'} is damaged; choose another --out.")
    for name, value in json.loads(json.dumps({"format": RUN_FORMAT, **identity})).items():
        # It records nothing of stages that it has not begun, or of settings newer than itself.
        if found.get(name, value) not in (value, (shorter or {}).get(name, value)):
            raise InputError(
                f"--out={out} holds a different run, whose {name} is {found[name]} and not "
                f"{value}; choose another --out."
            )


@contextlib.contextmanager
def run_folder(
    out: Path, identity: dict, owner: bool = True, shorter: dict | None = None
) -> Iterator[None]:
    """Takes `out` for one run, new or resumed. Of several processes, only one is the owner."""
    check_run_folder(out, identity, shorter)
    if not owner:
        yield
        return
    out.resolve().mkdir(parents=True, exist_ok=True)
    with exclusively(out / ".lock", out):
        # Another run may have come and gone before the lock.
        check_run_folder(out, identity, shorter)
        write_json(out / "run.json", {"format": RUN_FORMAT, **identity})
        yield


def fingerprint(*parts: object) -> str:
    """A short digest of values that JSON can hold, and of arrays."""
    text = json.dumps(parts, sort_keys=True, default=lambda array: array.tolist())
    return hashlib.sha256(text.encode()).hexdigest()[:16]
