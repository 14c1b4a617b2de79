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


def find_file(source: str, filename: str) -> Path:
    """Looks in a folder, under $SBMTL_ENCODERS, in the hub's cache and then on the hub."""
    folders = [Path(source).expanduser()]
    if "SBMTL_ENCODERS" in os.environ:
        folders.append(Path(os.environ["SBMTL_ENCODERS"]).expanduser() / source)
    for folder in folders:
        if (folder / filename).is_file():
            return folder / filename
    if folders[0].is_dir() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise InputError(
            f"The encoder {source} has no {filename}; give a hub name such as "
            "facebook/dinov2-small, or a folder with config.json and model.safetensors."
        )

    import huggingface_hub

    # The cache comes first, so that a run needs no network and its weights never change under it.
    cached = huggingface_hub.try_to_load_from_cache(source, filename)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(source, filename))
    except Exception as error:  # Its HTTP client's errors have no base in common with its own.
        raise InputError(
            f"The encoder {source} is not on this machine and could not be downloaded "
            f"({type(error).__name__}); check its name and the network, or put its config.json and "
            f"model.safetensors in FOLDER/{source} and set SBMTL_ENCODERS=FOLDER."
        ) from error


def read_architecture(source: str) -> ResNet | ViT:
    path = find_file(source, "config.json")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON; download it again.") from error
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


def read_variables(source: str) -> dict:
    """Returns the encoder's `params` and `statistics`, in the layout of our own modules."""
    net = read_architecture(source)
    path = find_file(source, "model.safetensors")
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
