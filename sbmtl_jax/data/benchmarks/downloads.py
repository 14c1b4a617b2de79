"""Find the label file or the class folders inside a benchmark's download."""

import dataclasses
import re
from pathlib import Path

from sbmtl_jax.data.benchmarks.classes import MINIIMAGENET
from sbmtl_jax.data.benchmarks.rules import recognise
from sbmtl_jax.data.labels.folders import SPLITS, entries
from sbmtl_jax.errors import InputError

_DEEPEST = 4  # Archives add a folder or two, and links may loop.
# Folders that hold a set and are no class of one, the most wanted first.
_WRAPPERS = ("dataset", "2750", "eurosat_rgb", "eurosat", "train")
_BESIDE_WRAPPERS = {*SPLITS, "eurosat_ms", "eurosatallbands"}
_GROUND_TRUTH = "ISIC2018_Task3_Training_GroundTruth"


@dataclasses.dataclass(frozen=True)
class Layout:
    """A download whose labels are in a file.

    Attributes:
        label_file: where the top folder keeps it.
        file_names: a pattern for that file's name and its siblings'.
        folder_names: a pattern for the folders of images.
        image_key, label_key: columns, as `column_key` spells them. None is one column a class.
        sign: a glob for a folder that only this download has.
    """

    benchmark: str
    label_file: str
    file_names: str
    folder_names: str
    image_key: str
    label_key: str | None
    sign: str | None = None

    def owns(self, file: Path) -> bool:
        if not re.fullmatch(self.file_names, file.name, re.IGNORECASE) or not file.is_file():
            return False
        return self.benchmark != "miniimagenet" or _starts_like_miniimagenet(file)

    def image_folders(self, top: Path) -> list[Path]:
        named = (p for p in entries(top) if re.fullmatch(self.folder_names, p.name, re.IGNORECASE))
        return [path for path in named if path.is_dir()]


_SKIN_FOLDERS = r"images|ISIC2018_Task3_\w+_Input|HAM10000_images(_part_?\d)?"
LAYOUTS = (
    Layout(
        "chestx",
        "Data_Entry_2017.csv",
        r"Data_Entry_2017(_v2020)?\.csv",
        r"images(_0\d\d)?",
        "imageindex",
        "findinglabels",
        sign="images_0[0-9][0-9]/images",
    ),
    Layout(
        "isic",
        f"{_GROUND_TRUTH}/{_GROUND_TRUTH}.csv",
        r"ISIC2018_Task3_(Training|Validation|Test)_GroundTruth\.csv",
        _SKIN_FOLDERS,
        "image",
        None,
        sign="ISIC2018_Task3_Training_Input",
    ),
    Layout(
        "isic",
        "HAM10000_metadata.csv",
        r"HAM10000_metadata(\.csv|\.tab)?",
        _SKIN_FOLDERS,
        "imageid",
        "dx",
        sign="HAM10000_images_part_[12]",
    ),
    Layout("miniimagenet", "train.csv", r"(train|val|test)\.csv", "images", "filename", "label"),
)


def find_download(folder: Path, depth: int = _DEEPEST) -> Path | None:
    """The label file or folder of class folders that `folder` stands for, if it is a download.

    It looks only inside folders that cannot be classes, so a user's own layout gives None.
    """
    inside = subfolders(folder)
    if file := _label_file(folder, flat=not inside):
        return file
    if not inside:
        return _label_file_above(folder.absolute())
    if recognise([path.name for path in inside]):
        return folder
    inner = _inner(inside)
    found = find_download(inner, depth - 1) if inner and depth else None
    if found and found.name.lower() in SPLITS:
        # The other sets come unsplit, so their splits are the user's, who must choose one.
        classes = [path.name for path in subfolders(found)]
        return found if recognise(classes) in ("miniimagenet", "cropdisease") else None
    return found


def top_folder(label_file: Path) -> Path:
    """ISIC's label files unpack into folders of their own."""
    folder = label_file.absolute().parent
    while re.fullmatch(r"ISIC2018_Task3_\w+_GroundTruth", folder.name):
        folder = folder.parent
    return folder


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def _label_file(top: Path, flat: bool) -> Path | None:
    """A label file beside class folders does not count: the user has sorted those images."""
    files = list(entries(top))
    files += sorted(top.glob(f"{_GROUND_TRUTH}/**/*.csv"))
    files = [file for file in files if not re.search("val|test", file.name, re.IGNORECASE)]
    for layout in LAYOUTS:
        file = next(filter(layout.owns, files), None)
        if file and (flat or layout.image_folders(top) or file.parent != top):
            return file
    for layout in LAYOUTS:
        if layout.sign and (sign := next(top.glob(layout.sign), None)):
            raise InputError(
                f"The labels for {sign} are missing; download {layout.label_file} into {top}."
            )
    return None


def _label_file_above(folder: Path) -> Path | None:
    """For a download's folder of images, given in place of its top folder."""
    if any(re.fullmatch(layout.folder_names, folder.name, re.IGNORECASE) for layout in LAYOUTS):
        return _label_file(folder.parent, flat=False)
    return None


def _inner(folders: list[Path]) -> Path | None:
    if len(folders) == 1:
        return folders[0]
    by_name = {folder.name.lower(): folder for folder in folders}
    if set(by_name) <= {*_WRAPPERS, *_BESIDE_WRAPPERS}:
        return next((by_name[name] for name in _WRAPPERS if name in by_name), None)
    return None


def _starts_like_miniimagenet(file: Path) -> bool:
    """Anyone may have a `train.csv`."""
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        header, first = lines.readline(200).strip(), lines.readline(200).strip()
    label = first.rpartition(",")[2]
    return header == "filename,label" and any(label in split for split in MINIIMAGENET.values())
