import logging
import os
from pathlib import Path

import numpy as np
import pytest

from sbmtl_jax.data.benchmarks import classes as known
from sbmtl_jax.data.benchmarks.rules import identify
from sbmtl_jax.data.sets import ImageSet, LabelColumns, number_values
from sbmtl_jax.data.sources import open_images, open_labelled, validation_beside
from sbmtl_jax.errors import InputError

MINI = known.MINIIMAGENET
TRUTH = "ISIC2018_Task3_Training_GroundTruth"
SKIN = {f"ISIC_{i:07d}": name for i, name in enumerate([*reversed(known.ISIC)] * 2)}
FINDINGS = [*known.CHESTX, "Mass", "No Finding", "Pneumonia", "Mass|Nodule", "Hernia"]
XRAYS = {f"{i // 2:08d}_{i % 2:03d}.png": finding for i, finding in enumerate(FINDINGS)}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    # The command keeps the package's log to itself, and may have run in this process.
    monkeypatch.setattr(logging.getLogger("sbmtl_jax"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("sbmtl_jax"), "handlers", [])
    caplog.set_level(logging.INFO, "sbmtl_jax")


def write(path, *lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(lines))


def class_folders(root, classes):
    for name in classes:
        write(f"{root}/{name}/1.jpg")


def chestx(folder=lambda i: "images"):
    header = "Image Index,Finding Labels,Patient ID,OriginalImage[Width,Height],"
    rows = [f"{name},{finding},{int(name[:8])},9,9," for name, finding in XRAYS.items()]
    write("top/Data_Entry_2017.csv", header, *rows)
    for i, name in enumerate(XRAYS):
        write(f"top/{folder(i)}/{name}")


def isic():
    rows = [",".join([n, *(str(float(c == dx)) for c in known.ISIC)]) for n, dx in SKIN.items()]
    write(f"top/{TRUTH}/{TRUTH}.csv", ",".join(["image", *known.ISIC]), *rows)
    for name in SKIN:
        write(f"top/ISIC2018_Task3_Training_Input/{name}.jpg")


def ham(top="top"):
    rows = [f"HAM_{dx},{name},{dx.lower()},scalp" for name, dx in SKIN.items()]
    write(f"{top}/HAM10000_metadata.csv", "lesion_id,image_id,dx,localization", *rows)
    for i, name in enumerate(SKIN):
        write(f"{top}/HAM10000_images_part_{1 + i % 2}/{name}.jpg")


def file_names(data):
    return [image.name for image in data.images]


@pytest.mark.parametrize("layout", ["csv", "splits", "flat"])
def test_miniimagenet(layout):
    for split, classes in MINI.items():
        if layout == "csv":
            write(f"top/mini/{split}.csv", "filename,label", *(f"{c}01.jpg,{c}" for c in classes))
            for name in classes:
                write(f"top/mini/images/{name}01.jpg")
        else:
            class_folders("top/mini" if layout == "flat" else f"top/mini/{split}", classes)
    inner = {"csv": ["top/mini/train.csv", "top/mini/images"], "splits": ["top/mini/train"]}
    for spec in ["top", Path("top/mini"), "top#train", *inner.get(layout, [])]:
        data, held_out = open_images(spec), open_images(validation_beside(spec))
        assert (data.classes, held_out.classes) == (tuple(MINI["train"]), tuple(MINI["val"]))
        assert data.benchmark == held_out.benchmark == "miniimagenet"
    assert open_images("top#test").classes == tuple(MINI["test"])
    assert validation_beside("top#test") is None
    with pytest.raises(InputError, match="no split 'novel'"):
        open_images("top#novel")


@pytest.mark.parametrize("inner", ["2750", "EuroSAT_RGB", "EuroSAT/2750"])
def test_eurosat(inner):
    class_folders(f"top/{inner}", known.EUROSAT)
    for spec in ("top", f"top/{inner}"):
        data = open_images(spec)
        assert (data.benchmark, data.augmentation) == ("eurosat", "default")
        assert data.names == [f"{name}/1.jpg" for name in known.EUROSAT]
        assert validation_beside(spec) is None


@pytest.mark.parametrize("spec", ["top", "top/dataset", "top/dataset/train"])
def test_cropdisease(spec, caplog):
    classes = [name.replace("Corn___", "Corn_(maize)___") for name in known.CROPDISEASE]
    classes = [name.replace("rust", "rust_").replace("mites_", "mites ") for name in classes]
    class_folders("top/dataset/train", [*classes, "Background_without_leaves"])
    class_folders("top/dataset/test", classes[:5])
    data = open_images(spec)
    assert (data.benchmark, data.augmentation) == ("cropdisease", "cropdisease")
    assert data.classes == tuple(sorted(classes)) and len(data) == 38
    assert "Leaving out Background_without_leaves" in caplog.text
    assert "Missing" not in caplog.text


@pytest.mark.parametrize(
    "spec",
    ["top", f"top/{TRUTH}", f"top/{TRUTH}/{TRUTH}.csv", "top/ISIC2018_Task3_Training_Input"],
)
def test_isic_and_ham10000_are_one_set(spec):
    isic()
    ham("other")
    data, other = open_images(spec), open_images("other")
    assert data.benchmark == other.benchmark == "isic"
    assert data.classes == other.classes == tuple(known.ISIC)
    assert file_names(data) == file_names(other)
    assert [data.classes[i] for i in data.labels] == [SKIN[p.stem] for p in data.images]


def test_lesions_are_groups():
    columns = LabelColumns(group_column="lesion_id")
    ham("other")
    isic()
    with pytest.raises(InputError, match="LesionGroupings"):
        open_images("top", columns)
    rows = [f"{name},HAM_{dx}" for name, dx in SKIN.items()]
    write("top/ISIC2018_Task3_Training_LesionGroupings.csv", "image,lesion_id", *rows)
    for spec in ("top", "other", "other/HAM10000_metadata.csv"):
        data = open_images(spec, columns)
        assert data.groups.tolist() == data.labels.tolist()


def test_a_repeated_image_counts_once_unless_it_differs():
    ham()
    write("top/images/ISIC_0000000.jpg")
    assert len(open_images("top")) == len(SKIN)
    write("top/images/ISIC_0000000.jpg", "another")
    with pytest.raises(InputError, match="differ but have one name"):
        open_images("top")


@pytest.mark.parametrize("folder", [lambda i: "images", lambda i: f"images_{i + 1:03d}/images"])
@pytest.mark.parametrize("spec", ["top", "top/Data_Entry_2017.csv"])
def test_chestx(spec, folder, caplog):
    chestx(folder)
    data = open_images(spec, LabelColumns(group_column="Patient ID"))
    assert (data.benchmark, data.augmentation) == ("chestx", "chestx")
    assert [data.classes[i] for i in data.labels] == sorted(FINDINGS[:8])
    assert [XRAYS[name] for name in file_names(data)] == sorted(FINDINGS[:8])
    assert data.groups.tolist() == [int(name[:8]) for name in file_names(data)]
    assert "Keeping the 8 of 12 rows" in caplog.text


def test_a_partial_download_names_what_is_missing(caplog):
    chestx()
    Path("top/images/00000000_001.png").unlink()
    assert len(open_images("top/images")) == 7
    for text in ("1 of the 8", "00000000_001.png", "Mass 2 (of 2,139)", "25,848", ": Cardiomegaly"):
        assert text in caplog.text
    Path("top/images").rename("elsewhere")
    with pytest.raises(InputError, match=r"8 of the 8 images.*--image_folder"):
        open_images("top")
    assert len(open_images("top", LabelColumns(image_folder="elsewhere"))) == 7


@pytest.mark.parametrize(
    ("folder", "labels"),
    [
        ("images_001/images", "Data_Entry_2017"),
        ("ISIC2018_Task3_Training_Input", TRUTH),
        ("HAM10000_images_part_1", "HAM10000_metadata"),
    ],
)
def test_a_missing_label_file_is_named(folder, labels):
    class_folders("top", [folder, "more"])
    with pytest.raises(InputError, match=f"download {labels}"):
        open_images("top")


def test_a_full_set_is_not_said_to_differ(caplog):
    names = [name for name, count in known.ISIC.items() for _ in range(count)]
    identify(ImageSet(names, *number_values(names), names))
    assert "10,015 images in 7 classes" in caplog.text
    assert "differs" not in caplog.text


@pytest.mark.parametrize(
    "classes",
    [
        ["Forest", "Highway", "Industrial", "Pasture", "River"],
        [*known.CHESTX, "No Finding"],
        ["Apple___healthy", "Background_without_leaves"],
        [*list(MINI["train"])[:5], *list(MINI["val"])[:5]],
        ["dataset", "images", "train", "car"],
        ["benign", "malignant"],
    ],
)
def test_own_class_folders_are_left_alone(classes, caplog):
    class_folders("top", classes)
    if "benign" in classes:
        write("top/HAM10000_metadata.csv", "image_id,dx", "1,nv", "2,mel")
    data = open_images("top")
    assert (data.benchmark, data.augmentation) == (None, "default")
    assert data.classes == tuple(sorted(classes))
    assert not caplog.text


def test_own_label_files_are_left_alone():
    chestx()
    rows = [f"{name},{finding}" for name, finding in XRAYS.items() if "|" not in finding]
    write("top/mine.csv", "Image Index,Finding Labels", *rows)
    write("top/train.csv", "filename,label", *rows)
    write("top/HAM10000_metadata.csv", "image_id,dx", *rows)
    for name in ("mine", "train", "HAM10000_metadata"):
        data = open_images(f"top/{name}.csv")
        assert (len(data), data.benchmark) == (len(rows), None)
    data = open_images("top", LabelColumns(label_column="Patient ID"))
    assert (len(data), data.benchmark) == (len(XRAYS), None)


@pytest.mark.parametrize("classes", [["cat", "dog"], known.EUROSAT])
def test_own_splits_are_not_chosen_for_the_user(classes):
    class_folders("top/train", classes)
    class_folders("top/val", classes)
    with pytest.raises(InputError, match="holds splits"):
        open_images("top")
    assert validation_beside("top/train") == Path("top/val")
    assert validation_beside("top/val") is None


def test_validation_beside_other_sources():
    write("train.csv")
    assert validation_beside("train.csv") is validation_beside("digits") is None
    write("val.csv")
    assert validation_beside("train.csv") == Path("val.csv")


def test_a_hash_in_a_real_path_is_no_split():
    class_folders("set", "ab")
    class_folders("set#2", "cd")
    assert open_images("set#2").classes == ("c", "d")


@pytest.mark.skipif(not os.environ.get("SBMTL_DATA"), reason="SBMTL_DATA names no real images")
@pytest.mark.parametrize("name", ["eurosat", "cropdisease", "isic", "chestx", "flowers"])
def test_real_class_folders(name):
    data = open_images(Path(os.environ["SBMTL_DATA"]) / name)
    assert data.benchmark == (None if name == "flowers" else name)
    assert data.augmentation == (name if name in ("cropdisease", "chestx") else "default")
    assert np.bincount(data.labels).min() > 20


def test_a_users_own_fit_loses_no_class_to_a_benchmarks_rules():
    class_folders("mine", [*sorted(known.CROPDISEASE)[:6], "Background_without_leaves"])
    assert [len(data.classes) for data in (open_images("mine"), open_labelled(["mine"]))] == [6, 7]
