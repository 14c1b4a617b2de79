import numpy as np
import pytest

from sbmtl_jax.config import SHIPPED_MODELS
from sbmtl_jax.errors import InputError
from sbmtl_jax.method.anyway.recipes import SHIPPED, anyway
from sbmtl_jax.method.edits import with_image_size
from sbmtl_jax.runtime import model_file
from tests import tiny


def test_a_model_comes_back_whole(tmp_path):
    model = tiny.paper_model()._replace(training={"grouping": "single"})
    kernel = np.arange(24, dtype=np.float32).reshape(3, 8).T  # safetensors alone would scramble it.
    weights = {**model.weights, "branches": {"episodic": {"kernel": kernel}}}
    loaded = model_file.load_model(tiny.saved(model._replace(weights=weights), tmp_path))
    assert (loaded.pipeline, loaded.training) == (model.pipeline, model.training)
    np.testing.assert_equal(loaded.weights, weights)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-100], "truncated"),
        (lambda content: b"", "truncated"),
        (lambda content: content[:-4] + b"\1\2\3\4", "checksum"),
        (lambda content: content.replace(b'version\\": 3', b'version\\": 9'), "newer"),
        (lambda content: content.replace(b"0.01", b"0.02"), "checksum"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(paper_file, tmp_path, damage, message):
    (tmp_path / "bad").write_bytes(damage(paper_file.read_bytes()))
    with pytest.raises(InputError, match=message):
        model_file.load_model(tmp_path / "bad")


@pytest.mark.parametrize("name", SHIPPED_MODELS)
def test_the_shipped_files_are_small_and_hold_todays_recipes(name):
    path = model_file.SHIPPED_FOLDER / f"{name}.safetensors"
    header, _ = model_file.read_file(path, "model")
    pipeline = model_file.build(header["pipeline"])
    assert path.stat().st_size < 10**6 and header["training"]["grouping"] == "single"
    sources, fine_tunes, size = SHIPPED[name]
    assert tuple(encoder.source for encoder in pipeline.encoders) == sources
    assert pipeline == with_image_size(anyway(pipeline.encoders, fine_tunes), size)


def test_a_pretrained_encoder_is_left_out_only_while_it_is_as_published(tmp_path, monkeypatch):
    monkeypatch.setenv("SBMTL_ENCODERS", str(tiny.ROOT / "tests/released/encoders"))
    model = model_file.load_model(tiny.ROOT / "tests/released/joint_model_2.safetensors")
    assert "vit" not in model_file.pack_model(model)[1]["encoders"]
    trained = model._replace(weights=tiny.shaken(model.weights))
    monkeypatch.delenv("SBMTL_ENCODERS")
    found = model_file.load_model(tiny.saved(trained, tmp_path)).weights["encoders"]["vit"]
    np.testing.assert_equal(found["params"], trained.weights["encoders"]["vit"]["params"])


def test_a_saved_model_names_the_revision_of_each_hub_encoder(hub, tmp_path):
    header = model_file.read_header(tiny.saved(model_file.load_model("fast"), tmp_path), "model")
    assert header["revisions"] == {"vit": "ed25f3a31f01632728cabb09d1542f84ab7b0056"}
