import numpy as np
import pytest

from sbmtl_jax.data.images.loading import load_image
from sbmtl_jax.data.sets import LabelColumns
from sbmtl_jax.data.sources import open_images
from sbmtl_jax.errors import InputError


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    for name in ("digits/a/1.png", "digits/b/2.png", "set.zip", "labels.xlsx"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "labels.txt").write_text("image\tx\ty\n1\tp\tr\n2\tq\ts\n")
    monkeypatch.chdir(tmp_path)


def test_digits():
    digits = open_images("digits")
    assert digits.classes == tuple("0123456789")
    assert len(digits) == len(set(digits.names)) == 1797
    assert np.bincount(digits.labels)[:3].tolist() == [178, 182, 177]
    assert load_image(digits.images[0], 8)[0, :, 0].tolist() == [0, 0, 80, 207, 143, 16, 0, 0]


def test_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    for spec in ("./digits", tmp_path / "digits", "~/digits"):
        assert open_images(spec).names == ["a/1.png", "b/2.png"]


def test_a_label_file():
    assert open_images("labels.txt", LabelColumns(label_column="y")).classes == ("r", "s")


@pytest.mark.parametrize("spec", ["digits", "./digits"])
def test_column_flags_need_a_label_file(spec):
    with pytest.raises(InputError, match="--group_column applies to a label CSV"):
        open_images(spec, LabelColumns(group_column="patient"))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "is empty"),
        ("gone", "no file or folder gone"),
        ("digits/a/1.png", "single image"),
        ("set.zip", "unpack it"),
        ("labels.xlsx", "damaged or locked"),
    ],
)
def test_anything_else_is_explained(spec, message):
    with pytest.raises(InputError, match=message):
        open_images(spec)
