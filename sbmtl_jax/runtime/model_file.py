"""Versioned safetensors files that carry their configuration. Reading one runs no code from it."""

import dataclasses
import functools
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

from sbmtl_jax import outputs
from sbmtl_jax.config import SHIPPED_MODELS
from sbmtl_jax.errors import InputError
from sbmtl_jax.files import fingerprint, shareable
from sbmtl_jax.method.pipeline import Model, Pipeline
from sbmtl_jax.method.recipes import BUILT_IN_PARTS
from sbmtl_jax.nets import hub

FORMAT_VERSION = 3
SHIPPED_FOLDER = Path(__file__).parents[1] / "weights"
# The revision at which this process read a hub encoder, by its name and its weights' checksum.
_published: dict[tuple[str, str], str | None] = {}


def describe(value: Any) -> Any:
    """Turns a pipeline, or any part of one, into what JSON can hold."""
    if dataclasses.is_dataclass(value):
        # A later field is left out while at its default, so that older fingerprints still hold.
        names = [
            field.name
            for field in dataclasses.fields(value)
            if not field.metadata.get("later") or getattr(value, field.name) != field.default
        ]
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


def _checksum(header: dict, tree: dict) -> str:
    if header["version"] < 3:
        return weights_fingerprint(tree)
    return fingerprint({**header, "checksum": None}, weights_fingerprint(tree))


def is_intact(kind: str, path: Path) -> bool:
    try:
        return bool(read_file(path, kind))
    except InputError:
        return False


def write_file(path: Path, kind: str, header: dict, tree: dict) -> None:
    header = json.loads(json.dumps({"kind": kind, "version": FORMAT_VERSION, **header}))
    header["checksum"] = _checksum(header, tree)
    content = safetensors.numpy.save(_flatten(tree), {"sbmtl": json.dumps(header)})
    with outputs.output(path, functools.partial(is_intact, kind)) as temporary:
        temporary.write_bytes(content)


def read_header(path: Path, kind: str) -> dict:
    if not path.is_file():
        raise InputError(f"There is no {kind} file {path}; check the path.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})["sbmtl"])
        found, newer = header["kind"], header["version"] > FORMAT_VERSION
    except (safetensors.SafetensorError, KeyError, RecursionError, TypeError, ValueError):
        raise InputError(
            f"{path} is truncated or is not an sbmtl {kind} file; copy or make it again."
        ) from None
    if found != kind and found in ("model", "classifier"):
        raise InputError(f"{path} is a {found} file; give it as --{found}.")
    if newer:
        raise InputError(f"{path} was written by a newer sbmtl; upgrade sbmtl-jax.")
    return header


def read_file(path: Path, kind: str) -> tuple[dict, dict]:
    header = read_header(path, kind)
    tree = traverse_util.unflatten_dict(safetensors.numpy.load_file(path), sep="/")
    if _checksum(header, tree) != header.get("checksum"):
        raise InputError(f"{path} is damaged, as its checksum shows; copy or make it again.")
    return header, tree


def read_pretrained(source: str, revision: str | None = None) -> tuple[dict, str]:
    """Returns a pretrained encoder's variables, and their checksum."""
    revision = hub.find_revision(source, revision)
    variables = hub.read_variables(source, revision)
    checksum = weights_fingerprint(variables)
    if hub.is_hub_name(source):
        _published[source, checksum] = revision
    return variables, checksum


def pack_model(model: Model) -> tuple[dict, dict]:
    """Returns a header and tensors. An encoder is left out only if the hub has its very weights."""
    own, pretrained, revisions = dict(model.weights["encoders"]), {}, {}
    for encoder in model.pipeline.encoders:
        key = (encoder.source or "", weights_fingerprint(own[encoder.name]))
        if key in _published:
            del own[encoder.name]
            pretrained[encoder.name], revisions[encoder.name] = key[1], _published[key]
    header = {
        "pipeline": _without_folders(describe(model.pipeline)),
        "training": _without_folders(model.training),
        "pretrained": pretrained,
        "revisions": revisions,
    }
    return header, {**model.weights, "encoders": own}


def _without_folders(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _without_folders(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_folders(item, key) for item in value]
    return shareable(value) if isinstance(value, str) and key in ("source", "encoders") else value


def unpack_model(header: dict, weights: dict, parts: Iterable[type] = ()) -> Model:
    pipeline: Pipeline = build(header["pipeline"], tuple(parts))
    encoders = dict(weights.get("encoders", {}))
    for encoder in pipeline.encoders:
        if encoder.source and encoder.name in header["pretrained"]:
            revision = header.get("revisions", {}).get(encoder.name)
            encoders[encoder.name], checksum = read_pretrained(encoder.source, revision)
            if checksum != header["pretrained"][encoder.name]:
                raise InputError(
                    f"The weights of {encoder.source} on this machine are not those that the model "
                    "was made with; download them again or, if it trained them, run that training "
                    "command again."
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
