"""Every family of encoders against the PyTorch class that others wrote for it."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest

from sbmtl_jax import InputError, load_encoders
from sbmtl_jax.method.pipeline import preprocess
from sbmtl_jax.nets.hub import find_file
from sbmtl_jax.runtime.devices import Compiled
from tests import tiny

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from safetensors.torch import load_file, save_file  # noqa: E402

TRANSFORMER = {
    **{"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 3},
    **{"intermediate_size": 40, "image_size": 48, "patch_size": 8},
}
SMALL = {
    "dinov2": ("Dinov2Model", TRANSFORMER),
    "registers": ("Dinov2WithRegistersModel", TRANSFORMER),
    "vit": ("ViTForImageClassification", TRANSFORMER),
    "siglip": ("SiglipVisionModel", TRANSFORMER),
    "clip tower": ("CLIPVisionModel", TRANSFORMER),
    "clip": ("CLIPModel", {"vision_config": TRANSFORMER, "text_config": TRANSFORMER}),
    "convnext": ("ConvNextModel", {"depths": [1, 2, 1, 1], "hidden_sizes": [4, 6, 8, 10]}),
    "resnet-10": (
        "ResNetModel",
        {
            "depths": [1] * 4,
            "hidden_sizes": [4, 8, 8, 12],
            "embedding_size": 6,
            "layer_type": "basic",
        },
    ),
}


def small(name):
    kind, settings = getattr(transformers, SMALL[name][0]), SMALL[name][1]
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).eval()
    with torch.no_grad():  # Zeros and ones would hide a tensor that is misread.
        for x in model.state_dict().values():
            x += (0.2 * torch.rand_like(x) - 0.1) if x.is_floating_point() else 0
    return model


def their_features(model, images):
    pixels, kind = torch.tensor(images).permute(0, 3, 1, 2), model.config.model_type
    options = {"interpolate_pos_encoding": True} if re.match("vit|siglip|clip", kind) else {}
    with torch.no_grad():
        if kind == "clip":
            return model.visual_projection(model.vision_model(pixels, **options).pooler_output)
        outputs = (model.vit if hasattr(model, "vit") else model)(pixels, **options)
    return outputs.last_hidden_state[:, 0] if kind == "vit" else outputs.pooler_output.flatten(1)


def our_features(source, images):
    (encoder,), variables = load_encoders(source)

    def final(params, statistics, images):
        outputs, _ = encoder.embed(params, statistics, images)
        assert outputs["views"].shape[1] == sum(encoder.view_sizes)
        return encoder.final(outputs)

    return Compiled(final)(*variables[encoder.name].values(), images)


def assert_matches(source, model, side):
    images = tiny.normal(0, 2, side, side, 3)
    tiny.assert_close(our_features(source, images), np.asarray(their_features(model, images)), 1e-4)


@pytest.mark.parametrize("name", SMALL)
def test_a_small_model_of_each_class_at_another_size(name, tmp_path):
    model = small(name)
    model.save_pretrained(tmp_path)
    assert_matches(tmp_path, model, 32)


@pytest.mark.parametrize("name", SMALL)
def test_a_users_own_checkpoint_under_a_prefix(name, tmp_path):
    model = small(name)
    model.config.save_pretrained(tmp_path)
    tensors = {f"module.{key}": x.bfloat16() for key, x in model.state_dict().items()}
    save_file(tensors, tmp_path / "epoch 9.safetensors")
    assert_matches(tmp_path / "epoch 9.safetensors", model.bfloat16().float(), 48)


def downloaded(name):
    try:
        return find_file(name, "model.safetensors")
    except InputError:
        pytest.skip(f"{name} cannot be downloaded")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("facebook/dinov2-small", "Dinov2Model"),
        ("facebook/dinov2-with-registers-small", "Dinov2WithRegistersModel"),
        ("google/vit-base-patch16-224", "ViTModel"),
        ("google/siglip2-base-patch16-224", "SiglipVisionModel"),
        ("microsoft/resnet-50", "ResNetModel"),
    ],
)
def test_published_models(hub, real_data, name, kind):
    downloaded(name)
    find_file(name, "config.json")
    model = getattr(transformers, kind).from_pretrained(downloaded(name).parent)
    assert_matches(name, model.eval(), 224)


TIMM_TO_TRANSFORMERS = [
    (r"^conv1", "embedder.embedder.convolution"),
    (r"^bn1", "embedder.embedder.normalization"),
    (r"^layer(\d)\.", lambda m: f"encoder.stages.{int(m[1]) - 1}.layers."),
    (r"\.conv(\d)", lambda m: f".layer.{int(m[1]) - 1}.convolution"),
    (r"\.bn(\d)", lambda m: f".layer.{int(m[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
]


def test_timms_resnet_by_name_and_as_one_file_with_no_config(hub, tmp_path):
    name = "timm/resnet18.a1_in1k"
    tensors, state = load_file(downloaded(name)), {}
    for key, x in tensors.items():
        for pattern, replacement in TIMM_TO_TRANSFORMERS:
            key = re.sub(pattern, replacement, key)
        state |= {} if key.startswith("fc") else {key: x}
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    model = transformers.ResNetModel(transformers.ResNetConfig(**sizes)).eval()
    model.load_state_dict(state)
    assert_matches(name, model, 224)

    save_file(tensors, tmp_path / "mine.safetensors")
    ((mine,), ours), ((published,), theirs) = map(load_encoders, (tmp_path, name))
    assert dataclasses.replace(mine, source=name) == published
    np.testing.assert_equal(ours, theirs)


def test_every_depth_of_a_transformer(tmp_path):
    model, images = small("registers"), tiny.normal(0, 2, 48, 48, 3)
    model.save_pretrained(tmp_path)
    (encoder,), variables = load_encoders(tmp_path)
    taps = jax.jit(encoder.net.apply)({"params": variables["vit"]["params"]}, images)
    with torch.no_grad():
        x = model.embeddings(torch.tensor(images).permute(0, 3, 1, 2))
        for tap, block in zip(taps, model.encoder.layer, strict=True):
            tokens = model.layernorm(x := block(x)).numpy()
            tiny.assert_close(tuple(tap), (tokens[:, 5:].reshape(2, 6, 6, -1), tokens[:, 0]), 1e-4)


def test_an_encoder_owns_its_pixel_statistics_and_its_size(tmp_path):
    small("siglip").save_pretrained(tmp_path)
    stated = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "size": {"height": 16, "width": 16}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stated))
    (encoder,), _ = load_encoders(tmp_path)
    found = preprocess(encoder, np.full((1, 32, 32, 3), 255), 32)
    tiny.assert_close(found, np.full((1, 16, 16, 3), 2))


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (lambda x: x | {"encoder.stages.0.layers.0.se.weight": torch.ones(1)}, {}, "a layer that"),
        (lambda x: dict(list(x.items())[:-4]), {}, "damaged or incomplete"),
        (lambda x: x | {next(iter(x)): torch.ones(6, 1, 7, 7)}, {}, "of RGB images"),
        (lambda x: x | {f"teacher.{k}": v.clone() for k, v in x.items()}, {}, "several networks"),
        (lambda x: x, {"architecture": "resnetblur18"}, "its kind, resnetblur18, is of none"),
        (lambda x: x, {"model_type": "resnet", "hidden_act": "silu"}, "sets hidden_act to silu"),
        (lambda x: {"weight": torch.ones(1)}, {}, "its tensors are of none of the families"),
    ],
)
def test_what_would_give_wrong_features_is_refused(tmp_path, change, config, message):
    save_file(change(dict(small("resnet-10").state_dict())), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        load_encoders(tmp_path)
