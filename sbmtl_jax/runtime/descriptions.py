"""A model as JSON and named arrays, and its fingerprints."""

import dataclasses
import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from flax import traverse_util

from sbmtl_jax.errors import InputError
from sbmtl_jax.files import fingerprint
from sbmtl_jax.method.pipeline import Model, Pipeline
from sbmtl_jax.method.registry import built_in_parts


def describe(value: Any, advisory: bool = True) -> Any:
    """Turns a pipeline, or any part of one, into what JSON can hold. See `fields`."""
    if isinstance(value, tuple):
        return [describe(item, advisory) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    fields = {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if not field.metadata.get("later") or getattr(value, field.name) != field.default
        if advisory or not field.metadata.get("advisory")
    }
    if "parent" in fields:  # Flax's own fields.
        del fields["parent"], fields["name"]
    return {"type": type(value).__name__} | {n: describe(x, advisory) for n, x in fields.items()}


def build(description: Any, parts: Iterable[type] = ()) -> Any:
    """The inverse of `describe`. It makes only built-in types and those in `parts`."""
    if isinstance(description, list):
        return tuple(build(item, parts) for item in description)
    if not isinstance(description, dict):
        return description
    types = built_in_parts() | {part.__name__: part for part in parts}
    if description["type"] not in types:
        raise InputError(
            f"The model has a part of its own, {description['type']}; open it from Python with "
            f"load_model(path, parts=[{description['type']}])."
        )
    fields = {name: build(value, parts) for name, value in description.items() if name != "type"}
    return types[description["type"]](**fields)


def as_it_runs(pipeline: Pipeline) -> dict:
    """Equal for pipelines that give the same answers, whichever release stored them."""
    return describe(dataclasses.replace(pipeline, branches=pipeline.running_branches), False)


def flatten(tree: dict) -> dict[str, np.ndarray]:
    # safetensors writes the memory as it lies, so a transposed array must be copied first.
    flat = traverse_util.flatten_dict(tree, sep="/")
    return {name: np.asarray(x, order="C") for name, x in sorted(flat.items()) if x is not None}


def weights_fingerprint(tree: dict) -> str:
    digest = hashlib.sha256()
    for name, x in flatten(tree).items():
        digest.update(f"{name}{x.shape}{x.dtype}".encode())
        digest.update(x.data)
    return digest.hexdigest()[:16]


def model_fingerprint(model: Model) -> str:
    return fingerprint(as_it_runs(model.pipeline), weights_fingerprint(model.weights))
