"""The shipped models on real images, as the README uses them."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from sbmtl_jax import FewShotClassifier
from tests import tiny

pytestmark = pytest.mark.usefixtures("real_data", "hub")


def run(*arguments):
    """With the optimisations that the other tests do without, since these networks are large."""
    tiny.finish(tiny.start(*arguments, XLA_FLAGS=""))


def some(folder, start, stop):
    classes = sorted(path for path in folder.iterdir() if path.is_dir())
    return [path for name in classes for path in sorted(name.iterdir())[start:stop]]


def test_base_labels_flowers_from_five_images_a_class(real_data, tmp_path):
    for part, span in (("labelled", (0, 5)), ("new", (5, 15))):
        for path in some(real_data / "flowers", *span):
            (tmp_path / part / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, tmp_path / part / path.parent.name)
    paths = [
        f"--support={tmp_path}/labelled",
        f"--query={tmp_path}/new",
        f"--out={tmp_path}/out.csv",
    ]
    run("predict", *paths)
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8").splitlines()))
    assert len(rows) == 50 and sum(row["label"] in row["path"] for row in rows) >= 40


def test_the_gnn_gains_on_satellite_images_without_query_labels(real_data, tmp_path):
    for path in some(real_data / "eurosat", 0, 25):
        (tmp_path / "data" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / "data" / path.parent.name)

    def accuracy(mode):
        flags = [f"--data={tmp_path}/data", "--model=fast", "--shots=1", "--episodes=100", mode]
        run("evaluate", *flags, f"--out={tmp_path}/{mode}")
        return json.loads((tmp_path / mode / "results.json").read_bytes())["accuracy"]

    assert accuracy("--transductive") - 5 > accuracy("--notransductive") > 60


def test_ordinary_files_get_the_labels_of_clean_ones(real_data, tmp_path):
    support = some(real_data / "eurosat", 0, 5)
    classifier = FewShotClassifier("fast").fit(support, [path.parent.name for path in support])
    clean = some(real_data / "eurosat", 5, 7)
    expected, turned = classifier.predict(clean), Image.Exif()
    turned[0x0112] = 6
    ways_to_save = {
        "bmp": lambda image, path: image.save(path),
        "webp": lambda image, path: image.save(path, lossless=True),
        "TIF": lambda image, path: image.convert("CMYK").save(path),
        "png": lambda image, path: image.convert("RGBA").rotate(90).save(path, exif=turned),
    }
    for extension, save in ways_to_save.items():
        paths = [tmp_path / f"{i}.{extension}" for i in range(len(clean))]
        for source, path in zip(clean, paths, strict=True):
            save(Image.open(source), path)
        np.testing.assert_array_equal(classifier.predict(paths), expected)


def test_a_lone_image_gets_the_answer_that_it_gets_in_a_folder(real_data, monkeypatch):
    monkeypatch.setenv("SBMTL_CACHE_GB", "0")
    labelled, new = (some(real_data / "flowers", *span)[:3] for span in ((0, 2), (5, 6)))
    classifier = FewShotClassifier(precision="bfloat16").fit(
        labelled, [p.parent.name for p in labelled]
    )
    alone = [classifier.predict_proba([path])[0] for path in new]
    np.testing.assert_allclose(alone, classifier.predict_proba(new), atol=1e-5)
