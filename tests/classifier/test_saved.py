"""What can be done with a saved classifier: add to it, score it and export it."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.base import clone

from sbmtl_jax import FewShotClassifier, InputError, export_onnx
from sbmtl_jax.cli.main import main
from sbmtl_jax.data.images.loading import load_image
from sbmtl_jax.evaluation.metrics import wilson_interval
from tests import tiny

LABELS = np.array([1, 3] * 4 + [3, 0, 0, 0, 2, 2, 1])
SUPPORT, QUERIES = tiny.images(LABELS, noise=70), tiny.images(np.arange(12) % 4, 1, noise=70)
RELEASED = tiny.ROOT / "tests/released"


@pytest.mark.parametrize("groups", [None, np.array(list("abcdefghabijklc"))])
def test_adding_images_and_classes_equals_a_fresh_fit(anyway_file, tmp_path, groups):
    def part(rows):
        return SUPPORT[rows], LABELS[rows], None if groups is None else groups[rows]

    FewShotClassifier(anyway_file).partial_fit(*part(np.s_[:8])).save(tmp_path / "saved")
    grown = FewShotClassifier.load(tmp_path / "saved").partial_fit(*part(np.s_[8:9]))
    grown.partial_fit(*part(np.s_[7:]))
    fresh = FewShotClassifier(anyway_file).fit(*part(np.s_[:]))
    assert grown.classes_.tolist() == [0, 1, 2, 3] and grown.threshold_ == fresh.threshold_
    assert grown.quality_["classes"] == fresh.quality_["classes"]
    np.testing.assert_array_equal(grown.predict_proba(QUERIES), fresh.predict_proba(QUERIES))


def test_what_cannot_be_added_changes_nothing(anyway_file, tmp_path):
    classifier = FewShotClassifier(anyway_file).fit(SUPPORT[:4], ["cat", "dog"] * 2)
    before = classifier.predict_proba(QUERIES)
    for image, label, message in (
        (SUPPORT[5], "Cat", "differs from the classifier's 'cat'"),
        (SUPPORT[5], 7, "labels are strings"),
        (b"junk", "elk", "Cannot read"),
    ):
        with pytest.raises(InputError, match=message):
            classifier.partial_fit([image], [label])
    np.testing.assert_array_equal(classifier.predict_proba(QUERIES), before)

    classifier.save(tmp_path / "bare", examples=False)
    assert b"thumbnails" not in (tmp_path / "bare").read_bytes()
    for path in (tmp_path / "bare", RELEASED / "anyway_classifier_2.safetensors"):
        with pytest.raises(InputError, match="without its examples"):
            FewShotClassifier.load(path).partial_fit(SUPPORT[:1], [0])


@pytest.mark.parametrize("make", [tiny.anyway_model, tiny.paper_model])
def test_transform_gives_features_that_do_not_depend_on_the_fit(make):
    first = FewShotClassifier(make()).fit(SUPPORT[:10], LABELS[:10])
    found = first.transform(iter(QUERIES))
    assert found.shape == (12, 16) and len(np.unique(found, axis=0)) == 12
    np.testing.assert_array_equal(clone(first).fit(QUERIES[:3], range(3)).transform(QUERIES), found)


@pytest.fixture
def saved(folder, anyway_file, tmp_path, monkeypatch):
    """Fitted on three images of each of five classes, the last of which is added afterwards."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder, "labelled", ignore=shutil.ignore_patterns("0[3-9]*", "1*", "class5"))
    (tmp_path / "more").mkdir()
    shutil.move("labelled/class4", "more")
    assert main(["fit", "--support=labelled", f"--model={anyway_file}", "--out=saved"]) == 0
    shutil.rmtree("labelled")
    assert main(["fit", "--classifier=saved", "--support=more", "--out=saved"]) == 0
    return FewShotClassifier.load("saved")


def test_a_test_set_is_scored_without_the_images_of_the_fit(saved, folder, tmp_path, capsys):
    assert main(["evaluate", "--classifier=saved", f"--data={folder}", "--out=out"]) == 0
    results = json.loads((tmp_path / "out/results.json").read_bytes())
    paths = [p for p in sorted(folder.glob("*/*")) if p.stem > "02" or p.parent.name == "class5"]
    right = saved.predict(paths) == [path.parent.name for path in paths]
    assert (results["images"], results["fitted_on"]) == (57, 15)
    assert results["accuracy"] == pytest.approx(100 * right.mean()) and right.sum() > 35
    assert results["classes"][5] == {"name": "class5", "images": 12, "recall": 0, "precision": None}
    assert sum(n for truth, guess, n in results["confusion"] if truth == guess) == right.sum()
    printed, page = capsys.readouterr().out, (tmp_path / "out/report.html").read_text("utf-8")
    assert "Left out: 15 images" in printed and "lacks their class: class5" in printed
    assert "Confusion matrix" in page and "<img" in page

    assert main(["evaluate", "--classifier=saved", "--data=more"]) == 2
    assert main(["evaluate", "--classifier=saved", f"--data={folder}", "--shots=1"]) == 2
    assert "--shots does nothing" in capsys.readouterr().err


def test_the_interval_is_wilsons():
    for right in (0, 7, 20):
        expected = 100 * np.array(binomtest(right, 20).proportion_ci(method="wilson"))
        np.testing.assert_allclose(wilson_interval(right, 20), expected, atol=0.01)


WITHOUT_JAX = """
import json, sys, numpy, onnxruntime
session, frames = onnxruntime.InferenceSession("out.onnx"), numpy.load("frames.npy")
found = [session.run(["probabilities"], {"images": x})[0] for x in numpy.split(frames, [1, 4])]
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
print(json.dumps([classes, numpy.concatenate(found).tolist(), "jax" in sys.modules]))
"""


@pytest.mark.parametrize("name", ["joint_classifier_2", "paper_classifier_1", "logistic"])
def test_onnx_runtime_gives_the_same_probabilities(name, anyway_file, tmp_path, monkeypatch):
    monkeypatch.setenv("SBMTL_ENCODERS", str(RELEASED / "encoders"))
    monkeypatch.chdir(tmp_path)
    if name == "logistic":
        names = np.array(["é", "b", "a", "z"])[LABELS]
        classifier = FewShotClassifier(anyway_file, method=name, precision="float32").fit(
            SUPPORT, names
        )
        export_onnx(classifier, "out.onnx")
    else:
        path = RELEASED / f"{name}.safetensors"
        assert main(["export", f"--classifier={path}", "--out=out.onnx"]) == 0
        classifier = FewShotClassifier.load(path)
    side = classifier.labeller_.model.pipeline.frame_size
    np.save("frames.npy", [load_image(image, side) for image in QUERIES])
    classes, found, used_jax = json.loads(
        subprocess.check_output([sys.executable, "-c", WITHOUT_JAX])
    )
    assert classes == classifier.classes_.tolist() and not used_jax
    np.testing.assert_allclose(found, classifier.predict_proba(QUERIES), atol=1e-4)
