"""Versioned safetensors files that carry their configuration. Reading one runs no code from it."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from sbmtl_jax.config import SHIPPED_MODELS
from sbmtl_jax.data.episodes import fingerprint
from sbmtl_jax.errors import InputError
from sbmtl_jax.method.pipeline import Model, Pipeline
from sbmtl_jax.method.recipes import BUILT_IN_PARTS
from sbmtl_jax.nets import hub
from sbmtl_jax.runtime.files import replacing

FORMAT_VERSION = 2
SHIPPED_FOLDER = Path(__file__).parents[1] / "weights"


def describe(value: Any) -> Any:
    """Turns a pipeline, or any part of one, into what JSON can hold."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        if "parent" in names:  # Flax's own fields.
            names = [name for name in names if name not in ("parent", "name")]
        return {"type": type(value).__name__, **{n: describe(getattr(value, n)) for n in names}}
    return [describe(item) for item in value] if isinstance(value, tuple) else value


def build(description: Any, parts: Iterable[type] = ()) -> Any:
    """The inverse of `describe`. It makes only built-in types and those in `parts`."""
    if isinstance(description, list):
        return tuple(build(item, parts) for item in description)
    if not isinstance(description, dict):
        return description
    types = {part.__name__: part for part in (*BUILT_IN_PARTS, *parts)}
    if description["type"] not in types:
        raise InputError(
            f"The model has a part of its own, {description['type']}; open it from Python with "
            f"load_model(path, parts=[{description['type']}])."
        )
    fields = {name: build(value, parts) for name, value in description.items() if name != "type"}
    return types[description["type"]](**fields)


def _flatten(tree: dict) -> dict[str, np.ndarray]:
    # safetensors writes the memory as it lies, so a transposed array must be copied first.
    flat = traverse_util.flatten_dict(tree, sep="/")
    return {name: np.asarray(x, order="C") for name, x in sorted(flat.items())}


def weights_fingerprint(tree: dict) -> str:
    digest = hashlib.sha256()
    for name, x in _flatten(tree).items():
        digest.update(f"{name}{x.shape}{x.dtype}".encode())
        digest.update(x.data)
    return digest.hexdigest()[:16]


def model_fingerprint(model: Model) -> str:
    return fingerprint(describe(model.pipeline), weights_fingerprint(model.weights))


def write_file(path: Path, kind: str, header: dict, tree: dict) -> None:
    tensors = _flatten(tree)
    header = {
        "kind": kind,
        "version": FORMAT_VERSION,
        "checksum": weights_fingerprint(tree),
        **header,
    }
    with replacing(path) as temporary:
        temporary.touch()
        permissions = temporary.stat().st_mode  # safetensors would make the file private.
        safetensors.numpy.save_file(tensors, temporary, {"sbmtl": json.dumps(header)})
        temporary.chmod(permissions)


def read_header(path: Path, kind: str) -> dict:
    if not path.is_file():
        raise InputError(f"There is no {kind} file {path}; check the path.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})["sbmtl"])
    except (safetensors.SafetensorError, KeyError, ValueError):
        raise InputError(
            f"{path} is truncated or is not an sbmtl {kind} file; copy or make it again."
        ) from None
    if header["kind"] != kind:
        raise InputError(f"{path} is a {header['kind']} file; give it as --{header['kind']}.")
    if header["version"] > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer sbmtl; upgrade sbmtl-jax.")
    return header


def read_file(path: Path, kind: str) -> tuple[dict, dict]:
    header = read_header(path, kind)
    tree = traverse_util.unflatten_dict(safetensors.numpy.load_file(path), sep="/")
    if weights_fingerprint(tree) != header["checksum"]:
        raise InputError(f"{path} is damaged, as its checksum shows; copy or make it again.")
    return header, tree


def pack_model(model: Model) -> tuple[dict, dict]:
    """Returns a header and tensors. Pretrained encoders stay where they are, known by a digest."""
    encoders = model.weights["encoders"]
    pretrained = {
        e.name: weights_fingerprint(encoders[e.name]) for e in model.pipeline.encoders if e.source
    }
    header = {
        "pipeline": describe(model.pipeline),
        "training": model.training,
        "pretrained": pretrained,
    }
    own = {name: variables for name, variables in encoders.items() if name not in pretrained}
    return header, {**model.weights, "encoders": own}


def unpack_model(header: dict, weights: dict, parts: Iterable[type] = ()) -> Model:
    pipeline: Pipeline = build(header["pipeline"], parts)
    encoders = dict(weights.get("encoders", {}))
    for encoder in pipeline.encoders:
        if encoder.source:
            encoders[encoder.name] = hub.read_variables(encoder.source)
            if weights_fingerprint(encoders[encoder.name]) != header["pretrained"][encoder.name]:
                raise InputError(
                    f"The weights of {encoder.source} on this machine are not those that the model "
                    "was made with; download them again."
                )
    return Model(pipeline, {**weights, "encoders": encoders}, header["training"])


def save_model(model: Model, path: str | Path) -> None:
    write_file(Path(path).expanduser(), "model", *pack_model(model))


def load_model(name: str | os.PathLike, parts: Iterable[type] = ()) -> Model:
    """Opens `base`, `small`, `fast`, a model file, or the folder that `sbmtl train` wrote."""
    path = SHIPPED_FOLDER / f"{name}.safetensors" if name in SHIPPED_MODELS else Path(name)
    path = path.expanduser()
    if not path.exists():
        raise InputError(f"There is no model {name}; give {', '.join(SHIPPED_MODELS)} or a file.")
    header, weights = read_file(path / "model.safetensors" if path.is_dir() else path, "model")
    return unpack_model(header, weights, parts)
