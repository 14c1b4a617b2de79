"""Class folders of copies or links. The originals are only read."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from sbmtl_jax import files
from sbmtl_jax.classifier.folder import Prediction
from sbmtl_jax.errors import InputError

UNSURE = "_unsure"
_LONGEST_NAME = 200
# What some system refuses or drops in a name, and what would hide a folder or pass for UNSURE.
_UNSAFE = re.compile(
    rf'[\x00-\x1f%/\\:*?"<>|]|^[. ]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$)|{UNSURE}$).', re.I
)


def check_destination(out: Path, source: Path) -> None:
    files.check_local(out)
    if source.is_dir() and files.is_inside(out, source):
        raise InputError(f"--sort_into={out} is inside {source}; choose a folder outside it.")
    if os.path.lexists(out) and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"--sort_into={out} holds other files; choose a new or empty folder.")


def sort_into(out: Path, source: Path, predictions: Iterable[Prediction], links: bool) -> None:
    """Under its class, each image keeps its path from `source`. It appears whole or not at all."""
    check_destination(out, source)
    out, root = out.resolve(), source if source.is_dir() else source.parent
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=out.parent) as scratch:
        made = Path(scratch, "sorted")
        made.mkdir()
        for prediction in predictions:
            original = Path(prediction.path)
            folder = folder_name(prediction.label) if prediction.accepted else UNSURE
            place = made / folder / original.relative_to(root)
            place.parent.mkdir(parents=True, exist_ok=True)
            if links:
                place.symlink_to(original.resolve())
            else:
                shutil.copy2(original, place)
        if out.exists():
            shutil.copymode(out, made)
            out.rmdir()
        made.rename(out)


def folder_name(label: str) -> str:
    """One name for each label, which is the label itself unless a system would misread it."""
    name = _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", label) or "%"
    if len(encoded := name.encode(errors="backslashreplace")) > _LONGEST_NAME:
        return f"{encoded[:_LONGEST_NAME].decode(errors='ignore')}%{files.fingerprint(label)}"
    return name
