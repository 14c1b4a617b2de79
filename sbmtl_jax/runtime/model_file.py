"""Versioned safetensors files that carry their configuration. Reading one runs no code from it."""

import functools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
from flax import traverse_util

from sbmtl_jax import outputs
from sbmtl_jax.config import SHIPPED_MODELS
from sbmtl_jax.errors import InputError
from sbmtl_jax.files import fingerprint, shareable
from sbmtl_jax.method.pipeline import Model, Pipeline
from sbmtl_jax.runtime import migrations
from sbmtl_jax.runtime.descriptions import build, describe, flatten, weights_fingerprint
from sbmtl_jax.runtime.encoders import PUBLISHED, Sources, read_pretrained, with_encoders

FORMAT_VERSION = 3
SHIPPED_FOLDER = Path(__file__).parents[1] / "weights"


def _checksum(header: dict, tree: dict) -> str:
    if header["version"] < 3:
        return weights_fingerprint(tree)
    return fingerprint({**header, "checksum": None}, weights_fingerprint(tree))


def is_intact(kind: str, path: Path) -> bool:
    try:
        return bool(read_file(path, kind))
    except InputError:
        return False


def is_ours(path: Path) -> bool:
    """Whether it is a file that sbmtl wrote, or the folder of one."""
    try:
        with safetensors.safe_open(_file_in(path), "numpy") as file:
            return "sbmtl" in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


def _file_in(path: Path) -> Path:
    path = path.expanduser()
    return path / "model.safetensors" if path.is_dir() else path


def write_file(path: Path, kind: str, header: dict, tree: dict) -> None:
    header = json.loads(json.dumps({"kind": kind, "version": FORMAT_VERSION, **header}))
    header["checksum"] = _checksum(header, tree)
    content = safetensors.numpy.save(flatten(tree), {"sbmtl": json.dumps(header)})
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
    try:
        migrations.upgrade(header, tree)
    except (KeyError, TypeError):  # Their checksum leaves out the header.
        raise InputError(f"{path} has a damaged header; copy or make it again.") from None
    return header, tree


def pack_model(model: Model) -> tuple[dict, dict]:
    """Returns a header and tensors. An encoder is left out only if the hub has its very weights."""
    own, pretrained, revisions = dict(model.weights["encoders"]), {}, {}
    for encoder in model.pipeline.encoders:
        key = (encoder.source or "", weights_fingerprint(own[encoder.name]))
        if key in PUBLISHED:
            del own[encoder.name]
            pretrained[encoder.name], revisions[encoder.name] = key[1], PUBLISHED[key]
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
            read = read_pretrained(encoder.source, header["revisions"].get(encoder.name))
            encoders[encoder.name] = read.variables
            if read.checksum != header["pretrained"][encoder.name]:
                raise InputError(
                    f"The weights of {encoder.source} on this machine are not those that the model "
                    "was made with; download them again or, if it trained them, run that training "
                    "command again."
                )
    return Model(pipeline, {**weights, "encoders": encoders}, header["training"])


def save_model(model: Model, path: str | Path) -> None:
    write_file(Path(path).expanduser(), "model", *pack_model(model))


def load_model(
    name: str | os.PathLike, parts: Iterable[type] = (), encoders: Sources | None = None
) -> Model:
    """Opens a shipped model by its name, a model file, or the folder that `sbmtl train` wrote.

    Args:
        parts: your own classes, if the model has any.
        encoders: hub names, folders or safetensors files, in place of the model's own.
    """
    path = SHIPPED_FOLDER / f"{name}.safetensors" if name in SHIPPED_MODELS else Path(name)
    path = path.expanduser()
    if not path.exists():
        raise InputError(f"There is no model {name}; give {', '.join(SHIPPED_MODELS)} or a file.")
    header, weights = read_file(_file_in(path), "model")
    if encoders is None:
        return unpack_model(header, weights, parts)
    pipeline = build(header["pipeline"], tuple(parts))
    return with_encoders(Model(pipeline, weights, header["training"]), encoders)
