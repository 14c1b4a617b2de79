"""Match the names in a label file to image files."""

import collections
import functools
import os
from pathlib import Path

from sbmtl_jax.data.folders import find_images, portable, relative_name

_Key = tuple[str, ...]


class ImageIndex:
    """The images under one folder, found by a path, a file name or a name with no extension."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, name: str) -> list[Path]:
        """Every file that `name` may mean."""
        name = name.replace("\\", "/")
        path = Path(os.path.normpath(self.root / name))
        if os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` raises on an overlong name)
            return [path]
        by_ending, by_whole_path = self._tables
        key = _key(name)
        if key in by_ending:
            return by_ending[key]
        # A path from another computer ends with the whole of the path here. To match less
        # would let `dogs/1.jpg` stand in for a missing `cats/1.jpg`.
        return next((by_whole_path[end] for end in _endings(key) if end in by_whole_path), [])

    @functools.cached_property
    def _tables(self) -> tuple[dict[_Key, list[Path]], dict[_Key, list[Path]]]:
        """Built on first need, so that a file of exact paths never walks the tree."""
        by_ending = collections.defaultdict(list)
        by_whole_path = collections.defaultdict(list)
        for path in find_images(self.root):
            name = relative_name(path, self.root)
            for key in {_key(name), _key(name.removesuffix(portable(path.suffix)))}:
                by_whole_path[key].append(path)
                for ending in _endings(key):
                    by_ending[ending].append(path)
        return by_ending, by_whole_path


def _key(name: str) -> _Key:
    return tuple(part for part in portable(name).casefold().split("/") if part not in ("", "."))


def _endings(key: _Key) -> list[_Key]:
    """Longest first."""
    return [key[start:] for start in range(len(key))]
