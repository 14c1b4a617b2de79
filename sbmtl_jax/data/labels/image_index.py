"""Match the names in a label file to image files."""

import collections
import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

from sbmtl_jax.data.labels.exports import names_behind
from sbmtl_jax.data.labels.folders import find_images, portable, relative_name

_Key = tuple[str, ...]


class Match(NamedTuple):
    """A file that a name may mean.

    Attributes:
        form: whether the name was "bare", or a "relative" or "absolute" path.
        detour: the folders that were dropped from the name's start, and those put before it.
    """

    path: Path
    form: str
    detour: tuple[_Key, _Key] = ((), ())


class ImageIndex:
    """The images under one folder, found by a path, a file name or a name with no extension."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, cell: str) -> list[Match]:
        """Every file that `cell` may mean."""
        names = names_behind(cell)
        found = next(filter(None, map(self._find, names)), [])
        if not found and len(names) > 1:
            found = self._matches(self._uploads.get(_as_uploaded(names[-1]), []), _key(names[-1]))
        return found

    def _find(self, name: str) -> list[Match]:
        name = name.replace("\\", "/")
        key = _key(name)
        form = "absolute" if re.match("/|[A-Za-z]:/", name) else "relative" if key[1:] else "bare"
        path = Path(os.path.normpath(self.root / name))
        if os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` raises on an overlong name)
            return [Match(path, form)]
        by_ending, by_whole_path = self._tables
        # A path from another computer ends with the whole of the path here. To match less
        # would let `dogs/1.jpg` stand in for a missing `cats/1.jpg`.
        shorter = (by_whole_path[end] for end in _endings(key) if end in by_whole_path)
        return self._matches(by_ending.get(key) or next(shorter, []), key, form)

    def _matches(self, paths: list[Path], key: _Key, form: str = "bare") -> list[Match]:
        found = [(path, _key(relative_name(path, self.root))) for path in paths]
        return [Match(path, form, (key[: -len(own)], own[: -len(key)])) for path, own in found]

    @functools.cached_property
    def _images(self) -> list[Path]:
        """Listed on first need, so that a file of exact paths never walks the tree."""
        return list(find_images(self.root))

    @functools.cached_property
    def _tables(self) -> tuple[dict[_Key, list[Path]], dict[_Key, list[Path]]]:
        by_ending = collections.defaultdict(list)
        by_whole_path = collections.defaultdict(list)
        for path in self._images:
            name = relative_name(path, self.root)
            for key in {_key(name), _key(name.removesuffix(portable(path.suffix)))}:
                by_whole_path[key].append(path)
                for ending in _endings(key):
                    by_ending[ending].append(path)
        return by_ending, by_whole_path

    @functools.cached_property
    def _uploads(self) -> dict[str, list[Path]]:
        by_name = collections.defaultdict(list)
        for path in self._images:
            by_name[_as_uploaded(path.name)].append(path)
        return by_name


def _as_uploaded(name: str) -> str:
    """As Label Studio stores a file's name."""
    return re.sub(r"[^-\w.]", "", portable(name).replace(" ", "_"))


def _key(name: str) -> _Key:
    return tuple(part for part in portable(name).casefold().split("/") if part not in ("", "."))


def _endings(key: _Key) -> list[_Key]:
    """Longest first."""
    return [key[start:] for start in range(len(key))]
