"""--encoders and --method, with no training first."""

import json
import shutil

import numpy as np
import pytest

from sbmtl_jax import FewShotClassifier, load_model
from sbmtl_jax.cli.main import main
from tests import tiny

transformers = pytest.importorskip("transformers")
LABELS = np.arange(3).repeat(3)
SUPPORT, QUERIES = (tiny.images(LABELS, seed, noise=60) for seed in (0, 1))


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """Three families, which want images of two sizes."""
    root = tmp_path_factory.mktemp("encoders")
    layers = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
    stages = {"depths": [1, 1], "hidden_sizes": [8, 16]}
    transformers.set_seed(0)
    for name, size, model in (
        ("vit", 16, transformers.ViTModel(transformers.ViTConfig(**layers, image_size=16))),
        ("resnet", 24, transformers.ResNetModel(transformers.ResNetConfig(**stages))),
        (
            "convnext",
            24,
            transformers.ConvNextModel(transformers.ConvNextConfig(**stages, num_stages=2)),
        ),
    ):
        model.save_pretrained(root / name)
        (root / name / "preprocessor_config.json").write_text(json.dumps({"size": size}))
    return root


def test_their_order_changes_no_answer(encoders):
    paths = [encoders / name for name in ("vit", "resnet", "convnext")]
    forwards, backwards = (
        FewShotClassifier(encoders=order, precision="float32").fit(SUPPORT, LABELS)
        for order in (paths, paths[::-1])
    )
    assert forwards.score(QUERIES, LABELS) > 0.8
    tiny.assert_close(forwards.predict_proba(QUERIES), backwards.predict_proba(QUERIES), 1e-3)


def test_a_shipped_models_own_encoders_give_that_model(hub):
    base = load_model("base")
    again = load_model("base", encoders=[encoder.source for encoder in base.pipeline.encoders])
    assert again.pipeline == base.pipeline
    np.testing.assert_equal(again.weights, base.weights)


@pytest.mark.parametrize("method", ["simpleshot", "logistic"])
def test_the_commands_and_a_classifier_that_moves(
    encoders, folder, tmp_path, monkeypatch, capsys, method
):
    monkeypatch.chdir(shutil.copytree(encoders, tmp_path / "here"))
    chosen = ["--encoders=resnet,vit/model.safetensors", f"--method={method}"]
    episodes = ["--ways=3", "--shots=2", "--queries=4", "--episodes=3", "--out=run"]
    assert main(["evaluate", f"--data={folder}", *chosen, *episodes]) == 0
    assert "resnet and vit/model.safetensors; inductive" in capsys.readouterr().out
    assert json.loads((tmp_path / "here/run/results.json").read_bytes())["accuracy"] > 60

    query = f"--query={folder / 'class2'}"
    assert main(["predict", f"--support={folder}", *chosen, query, "--out=../first.csv"]) == 0
    assert main(["fit", f"--support={folder}", *chosen, "--out=../saved"]) == 0
    monkeypatch.chdir(tmp_path)
    shutil.rmtree("here")
    assert main(["predict", "--classifier=saved", query, "--out=second.csv"]) == 0
    assert (tmp_path / "first.csv").read_bytes() == (tmp_path / "second.csv").read_bytes()
