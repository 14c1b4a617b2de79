"""Pretrained encoders against PyTorch models that others wrote."""

import json
import re

import jax
import numpy as np
import pytest
import safetensors.numpy

from sbmtl_jax.config import TrainConfig
from sbmtl_jax.errors import InputError
from sbmtl_jax.method.pipeline import preprocess
from sbmtl_jax.nets import hub as loader
from sbmtl_jax.nets.resnet import Trunk
from sbmtl_jax.runtime.devices import Compiled
from sbmtl_jax.training.train import make_pipeline
from tests import tiny

IMAGES = np.random.default_rng(0).standard_normal((2, 224, 224, 3), np.float32)
TIMM_TO_TRANSFORMERS = [
    (r"^conv1", "embedder.embedder.convolution"),
    (r"^bn1", "embedder.embedder.normalization"),
    (r"^layer(\d)\.", lambda m: f"encoder.stages.{int(m[1]) - 1}.layers."),
    (r"\.conv(\d)", lambda m: f".layer.{int(m[1]) - 1}.convolution"),
    (r"\.bn(\d)", lambda m: f".layer.{int(m[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def transformers(torch):
    return pytest.importorskip("transformers")


def relative_error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_resnets_match_pytorch(hub, torch, transformers, name):
    net, state = loader.read_architecture(name), {}
    for key, x in safetensors.numpy.load_file(loader.find_file(name, "model.safetensors")).items():
        for pattern, replacement in TIMM_TO_TRANSFORMERS:
            key = re.sub(pattern, replacement, key)
        state |= {} if key.startswith("fc") else {key: torch.tensor(x)}
    wide = "50" in name
    config = transformers.ResNetConfig(
        depths=[3, 4, 6, 3] if wide else [2, 2, 2, 2],
        hidden_sizes=[(256 if wide else 64) * 2**stage for stage in range(4)],
        layer_type="bottleneck" if wide else "basic",
    )
    theirs = transformers.ResNetModel(config).eval()
    theirs.load_state_dict(state)
    with torch.no_grad():
        stages = theirs(torch.tensor(IMAGES).permute(0, 3, 1, 2), output_hidden_states=True)
    maps = Compiled(Trunk(net, len(net.places)).apply)(loader.read_variables(name), IMAGES)
    for index, expected in zip(np.cumsum([0, *net.depths]), stages.hidden_states, strict=True):
        assert relative_error(maps[index], expected.permute(0, 2, 3, 1).numpy()) < 1e-4


def assert_vit_matches(torch, theirs, source):
    with torch.no_grad():
        states = theirs(torch.tensor(IMAGES).permute(0, 3, 1, 2), output_hidden_states=True)
        expected = [theirs.layernorm(x).numpy() for x in states.hidden_states[1:-1]]
    variables = {"params": loader.read_variables(source)["params"]}
    ours = jax.jit(loader.read_architecture(source).apply)(variables, IMAGES)
    for tokens, reference in zip(ours, [*expected, states.last_hidden_state.numpy()], strict=True):
        assert relative_error(tokens, reference) < 1e-4


def test_dinov2_matches_pytorch(hub, torch, transformers):
    name = "facebook/dinov2-small"
    folder = loader.find_file(name, "config.json").parent
    assert_vit_matches(torch, transformers.Dinov2Model.from_pretrained(folder), name)


def test_a_dinov2_of_another_size_loads_from_a_folder(torch, transformers, tmp_path):
    config = transformers.Dinov2Config(
        hidden_size=24, num_hidden_layers=2, num_attention_heads=3, image_size=70, patch_size=14
    )
    theirs = transformers.Dinov2Model(config).eval()
    theirs.save_pretrained(tmp_path)
    assert_vit_matches(torch, theirs, str(tmp_path))


def test_no_network_and_no_copy_is_one_clear_sentence(tmp_path):
    process = tiny.start(
        "evaluate", "--data=digits", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path)
    )
    _, errors = tiny.finish(process, status=2)
    assert "timm/resnet18.a1_in1k is not on this machine" in errors and "Traceback" not in errors


def test_an_unknown_family_is_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "convnext_tiny"}))
    with pytest.raises(InputError, match="of a kind that cannot be loaded"):
        loader.read_architecture(str(tmp_path))


def test_an_encoders_own_pixel_mean_and_deviation_are_used(tmp_path):
    stated = {"mean": [0.5] * 3, "std": [0.25] * 3}
    config = {"architecture": "resnet18", "pretrained_cfg": stated}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (encoder,) = make_pipeline(TrainConfig(method="fast", encoders=(str(tmp_path),))).encoders
    assert (preprocess(encoder, np.full((1, 2, 2, 3), 255), 2) == 2).all()
