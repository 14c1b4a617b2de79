import logging
from pathlib import Path

import pytest
from PIL import Image

from sbmtl_jax.cli.main import main
from sbmtl_jax.data.episodes import data_fingerprint
from sbmtl_jax.data.sets import LabelColumns
from sbmtl_jax.data.sources import open_images, validation_beside

pytest.importorskip("array_record")


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("handlers", "propagate"):  # `main` sets both.
        log = logging.getLogger("sbmtl_jax")
        monkeypatch.setattr(log, name, getattr(log, name))
    for i, folder in enumerate(("train/a", "train/b", "val/c", "val/d")):
        Path(folder).mkdir(parents=True)
        Image.new("L", (5, 5), i).save(f"{folder}/{i}.png")


def test_held_out_classes_come_along(capsys):
    for _ in range(2):
        assert main(["prepare", "--data=train", "--out=out", "--image_size=16"]) == 0
        assert capsys.readouterr().out == "out\n"
    for spec, source in (("out", "train"), (validation_beside("out"), "val")):
        assert data_fingerprint(open_images(spec)) == data_fingerprint(open_images(source))


def test_unusable_held_out_classes_are_left_out(capsys):
    Path("val/c/2.png").unlink()
    assert main(["prepare", "--data=train", "--out=out"]) == 0
    assert "Leaving out the held-out classes" in capsys.readouterr().err
    assert validation_beside("out") is None


def test_groups_are_kept():
    Path("labels.csv").write_text("image,label,patient\n0,x,q\n1,y,p\n2,y,q\n")
    assert main(["prepare", "--data=labels.csv", "--group_column=patient", "--out=out"]) == 0
    source = open_images("labels.csv", LabelColumns(group_column="patient"))
    assert open_images("out").groups.tolist() == source.groups.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data=train"], "--out is missing"),
        (["--data=train", "--out=train/out"], "inside --data"),
        (["--data=train", "--out=val"], "holds other files"),
        (["--data=train", "--out=out", "--image_size=0"], "--image_size must be"),
    ],
)
def test_mistakes_are_explained(arguments, message, capsys):
    assert main(["prepare", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()
