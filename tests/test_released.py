"""Files that a release wrote, which every later one must open whole. Never write them again."""

import json
import shutil

import numpy as np
import pytest

from sbmtl_jax import FewShotClassifier, load_model
from sbmtl_jax.cli.main import main
from sbmtl_jax.reports.runs import find_runs
from tests import tiny

FOLDER = tiny.ROOT / "tests/released"
LABELS = np.arange(tiny.WAYS).repeat(3)
SUPPORT, QUERIES = (tiny.images(LABELS, seed, noise=90) for seed in (0, 1))
ANSWERS_2, ANSWERS_3 = (json.loads((FOLDER / f"answers_{n}.json").read_bytes()) for n in (2, 3))


@pytest.fixture(autouse=True)
def pretrained_encoder(monkeypatch):
    """The two-encoder files hold their ResNet, and name a DINOv2 that lies here."""
    monkeypatch.setenv("SBMTL_ENCODERS", str(FOLDER / "encoders"))


@pytest.mark.parametrize("name", ["paper", "anyway"])
def test_format_1_keeps_its_answers(name):
    expected = json.loads((FOLDER / "answers_1.json").read_bytes())[name]
    classifier = FewShotClassifier.load(FOLDER / f"{name}_classifier_1.safetensors")
    tiny.assert_close(classifier.predict_proba(QUERIES), np.array(expected), 1e-3)
    model = load_model(FOLDER / f"{name}_model_1.safetensors")
    refitted = FewShotClassifier(model, precision="float32").fit(SUPPORT, LABELS)
    tiny.assert_close(refitted.predict_proba(QUERIES), np.array(expected), 0.02)


@pytest.mark.parametrize(
    ("version", "expected"), [(1, [0.619, 0.8262, 0.5889]), (2, [0.4468, 0.7387, 0.4351])]
)
def test_a_classifier_keeps_the_unfamiliarity_that_its_threshold_was_set_for(version, expected):
    classifier = FewShotClassifier.load(FOLDER / f"anyway_classifier_{version}.safetensors")
    found = [answer.unfamiliarity for _, answer in classifier.stream(QUERIES[:3])]
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("mode", ["inductive", "transductive"])
def test_two_encoders_of_format_2_keep_their_answers(mode):
    stored = FewShotClassifier.load(FOLDER / "joint_classifier_2.safetensors")
    refitted = FewShotClassifier(FOLDER / "joint_model_2.safetensors", precision="float32").fit(
        SUPPORT[1:], LABELS[1:]
    )
    for classifier, tolerance in ((stored, 2e-4), (refitted, 5e-3)):
        found = classifier.set_params(transductive=mode == "transductive").predict_proba(QUERIES)
        np.testing.assert_allclose(found, ANSWERS_2[mode], atol=tolerance)


def test_format_2_keeps_its_unfamiliarity_and_scales_each_deep_image_alone(tmp_path):
    FewShotClassifier.load(FOLDER / "joint_classifier_2.safetensors").save(tmp_path / "again")
    deep = [image.astype(np.uint16) * (3 + 2 * i) + 7 for i, image in enumerate(QUERIES)]
    for path in (FOLDER / "joint_classifier_2.safetensors", tmp_path / "again"):
        classifier = FewShotClassifier.load(path)
        np.testing.assert_allclose(classifier.predict_proba(deep), ANSWERS_2["deep"], atol=2e-4)
        found = [answer.unfamiliarity for _, answer in classifier.stream(QUERIES)]
        np.testing.assert_allclose(found, ANSWERS_2["unfamiliarity"], atol=2e-4)
        assert classifier.threshold_ == ANSWERS_2["threshold"]


def test_format_3_keeps_its_answers():
    stored = FewShotClassifier.load(FOLDER / "views_classifier_3.safetensors")
    found = [answer.unfamiliarity for _, answer in stored.stream(QUERIES)]
    np.testing.assert_allclose(found, ANSWERS_3["unfamiliarity"], atol=2e-4)
    assert stored.threshold_ == ANSWERS_3["threshold"]
    refitted = FewShotClassifier(FOLDER / "views_model_3.safetensors", precision="float32")
    refitted.fit(SUPPORT[1:], LABELS[1:])
    for classifier, tolerance in ((stored, 2e-4), (refitted, 5e-3)):
        for mode in ("inductive", "transductive"):
            classifier.set_params(transductive=mode == "transductive")
            found = classifier.predict_proba(QUERIES)
            np.testing.assert_allclose(found, ANSWERS_3[mode], atol=tolerance)


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """A finished evaluation and half of a training run, and the flags that they share."""
    shutil.unpack_archive(FOLDER / "runs_1.zip", tmp_path)
    tiny.write_classes(tmp_path / "classes")
    monkeypatch.chdir(tmp_path)
    return ["--data=classes", "--ways=3", "--shots=2"]


@pytest.mark.parametrize("done", [2, 4])
def test_an_evaluation_of_format_1_resumes(runs, tmp_path, done):
    results, log = tmp_path / "evaluate/results.json", tmp_path / "evaluate/episodes.jsonl"
    before, lines = json.loads(results.read_bytes()), log.read_text().splitlines(keepends=True)
    if done < len(lines):
        log.write_text("".join(lines[:done]))
        results.unlink()
    model = f"--model={FOLDER / 'joint_model_2.safetensors'}"
    assert main(["evaluate", *runs, model, "--queries=4", "--episodes=4", "--out=evaluate"]) == 0
    after = json.loads(results.read_bytes())
    assert log.read_text().startswith("".join(lines[:done]))
    assert all(after[name] == before[name] for name in ("fingerprints", "confusion"))


def test_a_checkpoint_of_format_1_resumes(runs, tmp_path):
    net = ["--method=protonet", "--image_size=16", "--depths=1,1", "--width=4"]
    steps = ["--queries=2", "--meta_steps=4", "--validation_episodes=0"]
    assert main(["train", *runs, *net, *steps, "--out=train"]) == 0
    expected = load_model(FOLDER / "protonet_model_2.safetensors")
    tiny.assert_close(load_model("train").weights, expected.weights, 1e-3)


def test_the_committed_results_open():
    folder = tiny.ROOT / "experiments/results/paper"
    assert len(find_runs([folder])) == len(list(folder.glob("*.json"))) > 0
