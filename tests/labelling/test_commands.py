"""Labelling in rounds, with lists."""

import csv
import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sbmtl_jax import Model, suggest
from sbmtl_jax.classifier.sorting import folder_name
from sbmtl_jax.cli.main import main
from tests import tiny


def rows(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))


def fill_in(path):
    names = [row["path"] for row in rows(path)]
    lines = [f"{name},{Path(name).parent.name}\n" for name in names]
    Path(path).write_text("".join(["path,label\n", *lines]))
    return names


@pytest.fixture
def common(photos, anyway_file, monkeypatch):
    monkeypatch.chdir(photos.parent)
    return ["--query=photos", f"--model={anyway_file}"]


def test_lists_add_up_and_end_in_audited_class_folders(common, capsys):
    assert main(["suggest", *common, "--count=4", "--out=lists/1.csv"]) == 0
    assert {row["label"] for row in rows("lists/1.csv")} == {""}
    first = fill_in("lists/1.csv")
    assert main(["suggest", *common, "--out=lists/1.csv"]) == 2
    assert (
        main(["suggest", *common, "--support=lists/1.csv", "--count=5", "--out=lists/2.csv"]) == 0
    )
    support = ["--support=lists/1.csv", "--support=lists/2.csv"]
    second = fill_in("lists/2.csv")
    assert main(["suggest", *common, *support, "--audit", "--count=25", "--out=lists/a.csv"]) == 0
    assert len({*first, *second, *fill_in("lists/a.csv")}) == 34

    capsys.readouterr()
    job = ["predict", *common, *support, "--audit=lists/a.csv", "--sort_into=sorted"]
    assert main([*job, "--accept=0.7"]) == 0
    assert "of 25 random guesses are wrong" in capsys.readouterr().out
    found = rows("predictions.csv")
    assert sum(row["labelled"] == "1" for row in found) == 34
    assert sum(row["accepted"] == "1" for row in found) > 40
    for row in found:
        folder = row["label"] if row["accepted"] == "1" else "_unsure"
        assert (
            Path("sorted", folder, row["path"][7:]).read_bytes() == Path(row["path"]).read_bytes()
        )
    assert main(job) == 2 and "holds other files" in capsys.readouterr().err
    assert main([*job, "--sort_into=photos/in"]) == 2 and "inside" in capsys.readouterr().err

    with Path("lists/a.csv").open("a") as file:
        file.write(f"{first[0]},\n")
    assert main([*job, "--sort_into=again"]) == 2 and "blank" in capsys.readouterr().err


def test_an_output_that_links_to_itself_is_refused(common, capsys):
    Path("loop.csv").symlink_to("loop.csv")
    predict = ["predict", *common, "--support=photos"]
    for command in (
        ["label", "photos", "--out=loop.csv"],
        [*predict, "--out=loop.csv", "--sort_into=sorted"],
        [*predict, "--sort_into=loop.csv"],
        *([name, "--data=photos", "--out=loop.csv/a"] for name in ("prepare", "evaluate", "train")),
    ):
        assert main(command) == 2 and "loop.csv" in capsys.readouterr().err


def test_an_audit_is_drawn_by_the_seed_and_not_by_the_files_order(photos, anyway_file):
    def drawn(images, seed):
        return [images[i] for i in suggest(images, 10, audit=True, model=anyway_file, seed=seed)]

    images = sorted(photos.rglob("*.png"))
    assert drawn(images, 0) == drawn(images[::-1], 0) != drawn(images, 1)


def test_a_labelled_image_keeps_its_label_through_a_second_round(common):
    lines = [f"photos/class{c}/0{i}.png,class{c}\n" for c in range(3) for i in range(8)]
    Path("mine.csv").write_text("".join(["path,label\n", *lines, "photos/class0/19.png,class2\n"]))
    for support, out in (("mine.csv", "1.csv"), ("1.csv", "2.csv")):
        assert main(["predict", *common, f"--support={support}", f"--out={out}"]) == 0
    assert rows("1.csv") == rows("2.csv")
    odd = rows("1.csv")[19]
    assert (odd["label"], odd["labelled"], odd["p_class2"]) == ("class2", "1", "1.0")


def test_junk_is_never_confident(common, photos):
    shutil.copytree(photos, "labelled", ignore=shutil.ignore_patterns("1*"))
    for i, colour in enumerate(np.random.default_rng(0).choice([0, 255], (12, 2, 2, 3))):
        Image.fromarray(colour.astype(np.uint8)).resize((16, 16), 0).save(photos / f"junk{i}.png")
    pipeline, *rest = tiny.anyway_model()
    pipeline = dataclasses.replace(pipeline, head=pipeline.head.clone(doubts_strangers=True))
    model = tiny.saved(Model(pipeline, *rest), Path())
    assert main(["predict", *common, "--support=labelled", f"--model={model}"]) == 0
    guesses = [row for row in rows("predictions.csv") if row["labelled"] == "0"]
    junk, ordinary = guesses[30:], guesses[:30]
    assert max(float(row["confidence"]) for row in junk) < 0.9
    assert np.median([float(row["confidence"]) for row in ordinary]) > 0.9
    assert min(float(x["unfamiliarity"]) for x in junk) > float(ordinary[0]["unfamiliarity"])


@pytest.mark.usefixtures("hub")
def test_a_near_copy_of_a_labelled_photo_is_never_suggested(real_data):
    paths = [x for name in sorted(real_data.glob("flowers/*/")) for x in sorted(name.iterdir())[:6]]
    photos = [Image.open(path).convert("RGB") for path in paths]
    copies = [x.crop((4, 3, x.width, x.height)) for x in photos[::3]]
    labels = [path.parent.name for path in paths[::3]]
    chosen = suggest(photos + copies, 40, photos[::3], labels, model="fast")
    assert sorted(chosen) == [i for i in range(30) if i % 3]


def test_every_class_gets_a_folder_of_its_own_inside_the_output():
    labels = ["..", "a/b", "a%2Fb", "_unsure", "CON", "x.", "", "é猫 1", "y" * 300, "y" * 301]
    names = list(map(folder_name, labels))
    assert len(set(names)) == len(labels) and "é猫 1" in names
    assert not any("/" in x or x[0] in "._" or len(x.encode()) > 255 for x in names)
