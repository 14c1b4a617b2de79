"""Files that a release wrote, which every later one must open whole. Never write them again."""

import json

import numpy as np
import pytest

from sbmtl_jax import FewShotClassifier, load_model
from sbmtl_jax.reports.runs import find_runs
from tests import tiny

FOLDER = tiny.ROOT / "tests/released"
LABELS = np.arange(tiny.WAYS).repeat(3)
SUPPORT, QUERIES = (tiny.images(LABELS, seed, noise=90) for seed in (0, 1))


@pytest.mark.parametrize("name", ["paper", "anyway"])
def test_format_1_keeps_its_answers(name):
    expected = json.loads((FOLDER / "answers_1.json").read_bytes())[name]
    classifier = FewShotClassifier.load(FOLDER / f"{name}_classifier_1.safetensors")
    tiny.assert_close(classifier.predict_proba(QUERIES), np.array(expected), 1e-3)
    model = load_model(FOLDER / f"{name}_model_1.safetensors")
    refitted = FewShotClassifier(model).fit(SUPPORT, LABELS)
    tiny.assert_close(refitted.predict_proba(QUERIES), np.array(expected), 0.02)


@pytest.mark.parametrize(
    ("version", "expected"), [(1, [0.619, 0.8262, 0.5889]), (2, [0.4468, 0.7387, 0.4351])]
)
def test_a_classifier_keeps_the_unfamiliarity_that_its_threshold_was_set_for(version, expected):
    classifier = FewShotClassifier.load(FOLDER / f"anyway_classifier_{version}.safetensors")
    found = [answer.unfamiliarity for _, answer in classifier.stream(QUERIES[:3])]
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_the_committed_results_open():
    folder = tiny.ROOT / "experiments/results/paper"
    assert len(find_runs([folder])) == len(list(folder.glob("*.json"))) > 0
