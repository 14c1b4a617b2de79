"""Find the images in a folder tree, and read a folder of class folders."""

import os
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from sbmtl_jax.data.images.formats import looks_like_image
from sbmtl_jax.data.sets import ImageSet, number_values, spelt_twice
from sbmtl_jax.errors import InputError

# Left by operating systems and tools, like every name that starts with a dot.
_JUNK = {
    "$recycle.bin",
    "@eadir",
    "__macosx",
    "__pycache__",
    "lost+found",
    "system volume information",
    "thumbs.db",
}
SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}
MOST_DEPTH = 100


def find_images(path: str | os.PathLike) -> Iterator[Path]:
    """Lists one file, or the images under a folder, lazily and in sorted order.

    Broken links and images in formats that we cannot read are listed, so that loading them
    names the fault. A missing `path` raises at once, not at the first item.
    """
    path = Path(path)
    if path.is_dir():
        return _walk(path, _enclosing(path))
    if path.exists() or path.is_symlink():
        return iter([path])
    raise InputError(f"There is no file or folder {path}; check the path.")


def find_files(folder: Path, suffix: str) -> Iterator[Path]:
    return _walk(folder, _enclosing(folder), lambda path: path.suffix == suffix and path.is_file())


def read_class_folders(root: str | os.PathLike, whole: bool = True) -> ImageSet:
    """Reads a folder that has one subfolder a class: two or more, if it is the `whole` set."""
    root = Path(root)
    images: list[Path] = []
    labels: list[str] = []
    for folder in _class_folders(root, whole):
        found = list(_walk(folder, _enclosing(root) | _enclosing(folder)))
        if not found:
            raise InputError(f"The class folder {folder} has no images; add some or remove it.")
        images += found
        labels += [portable(folder.name)] * len(found)
    indices, classes = number_values(labels)
    return ImageSet(images, indices, classes, [relative_name(image, root) for image in images])


def relative_name(path: Path, root: Path) -> str:
    """The name of an image in messages and reports."""
    inside = path.parts[: len(root.parts)] == root.parts and path.anchor == root.anchor
    return portable("/".join(path.parts[len(root.parts) :]) if inside else path.as_posix())


def portable(name: str) -> str:
    """One printable spelling on every system: macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name).encode(errors="backslashreplace").decode()


def _class_folders(root: Path, whole: bool) -> list[Path]:
    if not root.is_dir():
        raise InputError(f"There is no folder {root}; give a folder with one subfolder a class.")
    children = list(entries(root))
    enclosing = _enclosing(root)
    folders = [child for child in children if child.is_dir() and child.resolve() not in enclosing]
    strays = [child for child in children if not child.is_dir() and _is_listed(child)]
    if not folders:
        raise InputError(
            f"{root} has no class folders; put each class's images in a subfolder named after it, "
            "or give a label CSV."
        )
    # One folder named "train" among others is a class of vehicles.
    splits = [folder for folder in folders if folder.name.lower() in SPLITS]
    if splits == folders or len(splits) >= max(2, len(folders) / 2):
        example = next((split for split in splits if "train" in split.name.lower()), splits[0])
        raise InputError(
            f"{root} holds splits ({', '.join(split.name for split in splits)}), not classes; "
            f"give one of them, such as {example}."
        )
    if strays and not strays[0].exists():
        raise InputError(f"{strays[0]} is a broken link; mend or remove it.")
    if strays:
        more = f" (like {len(strays) - 1} more)" if len(strays) > 1 else ""
        raise InputError(f"{strays[0]} is in no class folder{more}; move it into one or remove it.")
    nested = len(folders) == 1 and any(child.is_dir() for child in entries(folders[0]))
    if len(folders) == 1 and (whole or nested):
        hint = f", or give {folders[0]} if its subfolders are the classes" if nested else ""
        raise InputError(
            f"{root} has only one class, {folders[0].name!r}; add a folder for another{hint}."
        )
    if pair := spelt_twice(portable(folder.name) for folder in folders):
        raise InputError(
            f"The class folders {pair[0]!r} and {pair[1]!r} in {root} differ only in case, spacing "
            "or notation; merge them, or rename one if they are two classes."
        )
    return folders


def _is_listed(path: Path) -> bool:
    return looks_like_image(path) if path.is_file() else not path.exists()


def _walk(
    folder: Path, seen: set[Path], wanted: Callable[[Path], bool] = _is_listed, depth: int = 0
) -> Iterator[Path]:
    """Enters each real folder once, so links can neither loop nor repeat a folder."""
    if depth > MOST_DEPTH:
        raise InputError(
            f"{folder.parents[depth - 1]} has folders more than {MOST_DEPTH} deep, which is the "
            "limit; flatten or remove them."
        )
    for child in entries(folder):
        if child.is_dir():
            if (real := child.resolve()) not in seen:
                seen.add(real)
                yield from _walk(child, seen, wanted, depth + 1)
        elif wanted(child):
            yield child


def _enclosing(folder: Path) -> set[Path]:
    """The folders that a link must not lead back to."""
    real = folder.resolve()
    return {real, *real.parents}


def entries(folder: Path) -> Iterator[Path]:
    """What a folder holds, in sorted order and without junk."""
    try:
        # Sorted as text: paths compare without case on Windows, and with it elsewhere.
        with os.scandir(folder) as found:
            names = sorted((entry.name for entry in found), key=lambda n: (portable(n), n))
    except OSError as error:
        raise InputError(
            f"Cannot open the folder {folder} ({error.strerror}); check its permissions."
        ) from error
    return (folder / n for n in names if not n.startswith(".") and n.lower() not in _JUNK)
