import os
from pathlib import Path

import numpy as np
import pytest

from sbmtl_jax.data.images.loading import UnreadableImage, load_image
from sbmtl_jax.data.labels.folders import find_images, read_class_folders
from sbmtl_jax.errors import InputError


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"text")
    return root


def link(path, target):
    try:
        path.symlink_to(target, target_is_directory=target.is_dir())
    except OSError:
        pytest.skip("this system allows no symbolic links")


def found(root):
    return [path.relative_to(root).as_posix() for path in find_images(root)]


def test_classes_and_images_are_sorted_as_text(tmp_path):
    names = ["Zebra/1.PNG", "ant, red/a/2.Jpg", "ant, red/b.tiff", "猫/10.webp", "猫/9.gif"]
    images = read_class_folders(make(tmp_path, *reversed(names)))
    assert images.classes == ("Zebra", "ant, red", "猫")
    assert images.names == names
    assert images.images == [tmp_path / name for name in names]
    assert images.labels.tolist() == [0, 1, 1, 2, 2]
    assert images.labels.dtype == np.int32
    assert images.groups is None


def test_accents_are_spelled_alike_on_every_system(tmp_path):
    images = read_class_folders(make(tmp_path, "e\u0301te\u0301/1.png", "hiver/1.png"))
    assert images.classes == ("hiver", "été")
    assert images.names == ["hiver/1.png", "été/1.png"]


def test_the_current_folder_can_be_the_root(tmp_path, monkeypatch):
    monkeypatch.chdir(make(tmp_path, "a/1.png", "b/1.png"))
    assert read_class_folders(".").names == ["a/1.png", "b/1.png"]


def test_junk_is_neither_image_nor_class(tmp_path):
    junk = [".DS_Store", "LICENSE", "README.md", "__MACOSX/a/1.png", ".ipynb_checkpoints/1.png"]
    junk += ["a/._1.png", "a/Thumbs.db", "a/1.xml", "a/1.png.json", "a/@eaDir/1.png/thumb.jpg"]
    make(tmp_path, "a/1.png", "b/1.png", *junk)
    (tmp_path / "a/cars.txt").write_text("BMW and other makes, in no order")
    assert read_class_folders(tmp_path).names == found(tmp_path) == ["a/1.png", "b/1.png"]


def test_images_that_we_cannot_read_or_that_lack_an_extension_are_listed(tmp_path):
    make(tmp_path, "1.HEIC", "2.dcm", "3.nii.gz")
    (tmp_path / "4.2.840").write_bytes(bytes(128) + b"DICM")
    (tmp_path / "5").write_bytes(b"\xff\xd8\xff\xe0")
    assert found(tmp_path) == ["1.HEIC", "2.dcm", "3.nii.gz", "4.2.840", "5"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    make(tmp_path, "set/a/1.png", "store/b/2.png", "store/3.png", "unrelated.png")
    root = tmp_path / "set"
    link(root / "b", tmp_path / "store/b")
    link(root / "a/3.png", tmp_path / "store/3.png")
    for name, target in {"a/self": root / "a", "a/root": root, "a/up": tmp_path, "c": root}.items():
        link(root / name, target)
    assert read_class_folders(root).names == found(root) == ["a/1.png", "a/3.png", "b/2.png"]


def test_broken_links_are_named(tmp_path):
    make(tmp_path, "a/1.png", "b/1.png")
    link(tmp_path / "a/2.png", tmp_path / "gone.png")
    link(tmp_path / "a/3.png", tmp_path / "a/3.png")
    images = read_class_folders(tmp_path)
    assert images.names == ["a/1.png", "a/2.png", "a/3.png", "b/1.png"]
    for path in images.images[1:3]:
        with pytest.raises(UnreadableImage, match="broken link"):
            load_image(path, 8)
    link(tmp_path / "c", tmp_path / "unmounted")
    with pytest.raises(InputError, match="c is a broken link"):
        read_class_folders(tmp_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/1.png", "b/notes.txt"], "b has no images"),
        (["a/1.png"], "only one class, 'a'; add a folder for another.$"),
        (["all/a/1.png", "all/b/1.png"], "all if its subfolders are the classes"),
        (["1.png"], "no class folders"),
        (["a/1.png", "b/1.png", "x.png", "y.png"], r"x.png is in no class folder \(like 1 more"),
        (["Train/a/1.png", "Test/a/1.png", "docs/x.txt"], r"splits \(Test, Train\).*Train\.$"),
        (["train/a/1.png", "train/b/1.png"], r"splits \(train\)"),
    ],
)
def test_a_wrong_layout_is_explained(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        read_class_folders(make(tmp_path, *names))


@pytest.mark.parametrize("classes", [("bus", "train"), ("invalid", "valid")])
def test_a_class_may_share_a_splits_name(tmp_path, classes):
    assert read_class_folders(make(tmp_path, *(f"{c}/1.png" for c in classes))).classes == classes


@pytest.mark.parametrize("read", [find_images, read_class_folders])
def test_a_missing_path_is_refused_at_once(tmp_path, read):
    with pytest.raises(InputError, match=r"There is no .*gone"):
        read(tmp_path / "gone")


def test_one_file_is_listed_whatever_its_name(tmp_path):
    assert list(find_images(make(tmp_path, ".scan") / ".scan")) == [tmp_path / ".scan"]


def test_a_tree_is_walked_lazily(tmp_path):
    images = find_images(make(tmp_path, "a/1.png", "b/1.png"))
    next(images)
    make(tmp_path, "b/2.png")
    assert [path.name for path in images] == ["1.png", "2.png"]


@pytest.mark.skipif("SBMTL_DATA" not in os.environ, reason="needs real images")
def test_real_folders():
    data = Path(os.environ["SBMTL_DATA"])
    assert np.bincount(read_class_folders(data / "flowers").labels).tolist() == [100] * 5
    with pytest.raises(InputError, match="splits"):
        read_class_folders(data / "source")


@pytest.mark.parametrize("names", [("red fox", "red_fox"), ("fox", "fox "), ("1", "1.0")])
def test_one_class_spelt_twice_is_not_two(tmp_path, names):
    for name in names:
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.png").touch()
    with pytest.raises(InputError, match="differ only in case, spacing or notation"):
        read_class_folders(tmp_path)
