"""Pretrained ResNets (timm) and DINOv2s (transformers), from the Hugging Face hub or a folder."""

import json
import os
import re
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from sbmtl_jax.errors import InputError
from sbmtl_jax.nets.resnet import ResNet
from sbmtl_jax.nets.vit import ViT

Tensors = dict[str, np.ndarray]

_RESNETS = {
    "resnet18": ResNet((2, 2, 2, 2)),
    "resnet34": ResNet((3, 4, 6, 3)),
    "resnet50": ResNet((3, 4, 6, 3), bottleneck=True),
    "resnet101": ResNet((3, 4, 23, 3), bottleneck=True),
    "resnet152": ResNet((3, 8, 36, 3), bottleneck=True),
}
# For the shipped models, and for files older than format 3, which name no revision.
_REVISIONS = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
}


def is_hub_name(source: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not Path(source).is_dir()


def _local_folder(source: str) -> Path | None:
    if not is_hub_name(source):
        return Path(source).expanduser()
    if "SBMTL_ENCODERS" in os.environ:
        folder = Path(os.environ["SBMTL_ENCODERS"]).expanduser() / source
        return folder if (folder / "model.safetensors").is_file() else None
    return None


def find_file(source: str, filename: str, revision: str | None = None) -> Path:
    """Looks in a folder, under $SBMTL_ENCODERS, in the hub's cache and then on the hub."""
    if path := _find_if_any(source, filename, revision):
        return path
    raise InputError(
        f"The encoder {source} has no {filename}; give a hub name such as "
        "facebook/dinov2-small, or a folder with config.json and model.safetensors."
    )


def _find_if_any(source: str, filename: str, revision: str | None) -> Path | None:
    if folder := _local_folder(source):
        return folder / filename if (folder / filename).is_file() else None

    import huggingface_hub

    revision = revision or _REVISIONS.get(source)
    # The cache comes first, so that a run needs no network and its weights never change under it.
    cached = huggingface_hub.try_to_load_from_cache(source, filename, revision=revision)
    if cached is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(huggingface_hub.hf_hub_download(source, filename, revision=revision))
    except huggingface_hub.errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # Its HTTP client's errors have no base in common with its own.
        raise InputError(
            f"The encoder {source} is not on this machine and could not be downloaded "
            f"({type(error).__name__}); check its name and the network, or put its files in "
            f"FOLDER/{source} and set SBMTL_ENCODERS=FOLDER."
        ) from error


def find_revision(source: str, revision: str | None = None) -> str | None:
    """The hub's commit that `source` stands for, if it has one that is known."""
    revision = revision or _REVISIONS.get(source)
    if revision or _local_folder(source):
        return revision
    return find_file(source, "config.json").parent.name  # The cache names a snapshot by it.


def _read_json(path: Path) -> dict:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is not valid JSON; download it again.") from error


def read_normalization(source: str) -> dict:
    """The `pixel_mean` and `pixel_deviation` that an encoder states, on a scale of 0 to 1."""
    revision = find_revision(source)
    config = _read_json(find_file(source, "config.json", revision))
    if "architecture" in config:
        stated = config.get("pretrained_cfg", config)
        mean, deviation = stated.get("mean"), stated.get("std")
    else:
        path = _find_if_any(source, "preprocessor_config.json", revision)
        stated = _read_json(path) if path else {}
        mean, deviation = stated.get("image_mean"), stated.get("image_std")
        if not stated.get("do_normalize", True):
            mean, deviation = 0, 1
    return {
        name: tuple(np.broadcast_to(value, 3).astype(float).tolist())
        for name, value in (("pixel_mean", mean), ("pixel_deviation", deviation))
        if value is not None
    }


def read_architecture(source: str, revision: str | None = None) -> ResNet | ViT:
    config = _read_json(find_file(source, "config.json", revision))
    if config.get("architecture") in _RESNETS:
        return _RESNETS[config["architecture"]]
    if config.get("model_type") == "dinov2" and not config.get("use_swiglu_ffn"):
        return ViT(
            width=config["hidden_size"],
            depth=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            hidden=config["hidden_size"] * config["mlp_ratio"],
            patch=config["patch_size"],
            grid=config["image_size"] // config["patch_size"],
        )
    raise InputError(
        f"The encoder {source} is of a kind that cannot be loaded; use one of timm's "
        f"{', '.join(_RESNETS)}, or DINOv2 small, base or large."
    )


def read_variables(source: str, revision: str | None = None) -> dict:
    """Returns the encoder's `params` and `statistics`, in the layout of our own modules."""
    net = read_architecture(source, revision)
    path = find_file(source, "model.safetensors", revision)
    try:
        tensors = safetensors.numpy.load_file(path)
        tensors = {name: x.astype(np.float32, copy=False) for name, x in tensors.items()}
        return _resnet(net, tensors) if isinstance(net, ResNet) else _vit(net, tensors)
    except (safetensors.SafetensorError, KeyError) as error:
        raise InputError(
            f"{path} is damaged or does not match its config.json; delete it and download it again."
        ) from error


def _resnet(net: ResNet, tensors: Tensors) -> dict:
    params: dict = {}
    statistics: dict = {}

    def layer(conv: str, norm: str) -> tuple[dict, dict]:
        kernel = tensors[f"{conv}.weight"].transpose(2, 3, 1, 0)
        moments = {
            "mean": tensors[f"{norm}.running_mean"],
            "variance": tensors[f"{norm}.running_var"],
        }
        return {"kernel": kernel, "norm": _affine(tensors, norm)}, {"norm": moments}

    params["stem"], statistics["stem"] = layer("conv1", "bn1")
    for index, (stage, position) in enumerate(net.places):
        at = f"layer{stage + 1}.{position}"
        layers = {
            f"conv{i}": layer(f"{at}.conv{i}", f"{at}.bn{i}")
            for i in range(1, 4 if net.bottleneck else 3)
        }
        if f"{at}.downsample.0.weight" in tensors:
            layers["shortcut"] = layer(f"{at}.downsample.0", f"{at}.downsample.1")
        params[f"block{index}"] = {name: pair[0] for name, pair in layers.items()}
        statistics[f"block{index}"] = {name: pair[1] for name, pair in layers.items()}
    return {"params": params, "statistics": statistics}


def _vit(net: ViT, tensors: Tensors) -> dict:
    def dense(name: str) -> dict:
        return {"kernel": tensors[f"{name}.weight"].T, "bias": tensors[f"{name}.bias"]}

    projection = "embeddings.patch_embeddings.projection"
    positions = tensors["embeddings.position_embeddings"][0]
    params = {
        "patches": {
            "kernel": tensors[f"{projection}.weight"].transpose(2, 3, 1, 0).reshape(-1, net.width),
            "bias": tensors[f"{projection}.bias"],
        },
        "class_token": tensors["embeddings.cls_token"][0, 0] + positions[0],
        "positions": positions[1:].reshape(net.grid, net.grid, net.width),
        "norm": _affine(tensors, "layernorm"),
    }
    for index in range(net.depth):
        at = f"encoder.layer.{index}"
        params[f"block{index}"] = {
            **{n: dense(f"{at}.attention.attention.{n}") for n in ("query", "key", "value")},
            **{n: dense(f"{at}.mlp.{n}") for n in ("fc1", "fc2")},
            **{n: _affine(tensors, f"{at}.{n}") for n in ("norm1", "norm2")},
            **{f"gain{i}": tensors[f"{at}.layer_scale{i}.lambda1"] for i in (1, 2)},
            "output": dense(f"{at}.attention.output.dense"),
        }
    return {"params": params, "statistics": {}}


def _affine(tensors: Tensors, name: str) -> dict:
    return {"scale": tensors[f"{name}.weight"], "bias": tensors[f"{name}.bias"]}
