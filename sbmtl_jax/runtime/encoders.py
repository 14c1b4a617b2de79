"""Encoders from hub names, folders, files and trained models."""

import collections
import dataclasses
import importlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import safetensors

from sbmtl_jax.errors import InputError
from sbmtl_jax.method import encoders as classes
from sbmtl_jax.method.anyway.recipes import anyway
from sbmtl_jax.method.parts import Encoder
from sbmtl_jax.method.pipeline import Model
from sbmtl_jax.method.registry import FAMILIES
from sbmtl_jax.nets import hub
from sbmtl_jax.nets.pretrained import Loaded, Pretrained
from sbmtl_jax.runtime.descriptions import weights_fingerprint

Sources = str | os.PathLike | Sequence[str | os.PathLike]
# The revision at which this process read a hub encoder, by its name and its weights' checksum.
PUBLISHED: dict[tuple[str, str], str | None] = {}


class Read(NamedTuple):
    """A pretrained network as its files give it, with the class of encoder that suits it."""

    files: Pretrained
    kind: type
    loaded: Loaded
    variables: dict
    checksum: str


def read_pretrained(source: str, revision: str | None = None) -> Read:
    try:
        pretrained = Pretrained(source, revision)
        kind, loaded = _read(pretrained)
    except InputError:
        raise
    except (IndexError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"The encoder {source} is damaged or incomplete ({error}); download or save it again."
        ) from error
    except ValueError as error:
        raise InputError(f"The encoder {source} cannot be loaded: {error}.") from error
    variables = {"params": loaded.params, "statistics": loaded.statistics}
    variables = jax.tree.map(np.ascontiguousarray, variables)
    checksum = weights_fingerprint(variables)
    if hub.is_hub_name(source):
        PUBLISHED[source, checksum] = pretrained.revision
    return Read(pretrained, kind, loaded._replace(params={}, statistics={}), variables, checksum)


def _read(pretrained: Pretrained) -> tuple[type, Loaded]:
    for family, kind in FAMILIES.items():
        if loaded := importlib.import_module(f"sbmtl_jax.nets.{family}").read(pretrained):
            return getattr(classes, kind), loaded
    what = f"its kind, {pretrained.kind}, is" if pretrained.kind else "its tensors are"
    raise ValueError(f"{what} of none of the families {', '.join(FAMILIES)}")


def load_encoders(sources: Sources) -> tuple[tuple[Encoder, ...], dict]:
    """Returns frozen encoders, each named for its network, and their variables by name."""
    return _load(sources)[:2]


def _load(sources: Sources) -> tuple[tuple[Encoder, ...], dict, float]:
    """Also returns the zoom: that of trained models, if all the sources agree on it."""
    given = [sources] if isinstance(sources, str | os.PathLike) else sources
    listed = [os.fspath(source) for source in given]
    if not listed or not all(listed) or len(set(listed)) < len(listed):
        raise InputError("--encoders has a blank or a repeat; name each encoder once.")
    encoders, variables, zooms, seen = [], {}, set(), collections.Counter[str]()
    for source in listed:
        model = _trained_model(source)
        zooms.add(model.pipeline.zoom if model else 1.0)
        for encoder, own in _trained_encoders(model) if model else [_pretrained_encoder(source)]:
            family = type(getattr(encoder, "net", encoder)).__name__.lower()
            encoders.append(dataclasses.replace(encoder, name=f"{family}{seen[family] or ''}"))
            variables[encoders[-1].name] = own
            seen[family] += 1
    return tuple(encoders), variables, zooms.pop() if len(zooms) == 1 else 1.0


def _trained_model(source: str) -> Model | None:
    from sbmtl_jax.runtime import model_file  # It imports this module.

    return model_file.load_model(Path(source)) if model_file.is_ours(Path(source)) else None


def _trained_encoders(model: Model) -> Iterator[tuple[Encoder, dict]]:
    """Less any that is still as it was drawn, because its stage never ran."""
    record, stages = model.training, set[str]()
    while record:
        stages, record = stages | set(record.get("stages", ())), record.get("earlier", {})
    for encoder in model.pipeline.encoders:
        trainers = {encoder.pretraining, *(() if encoder.frozen else ("meta",))}
        if not (stages and encoder.pretraining) or stages & trainers:
            size = encoder.image_size or model.pipeline.image_size
            fixed = dataclasses.replace(
                encoder.whole(), frozen=True, pretraining=None, image_size=size
            )
            yield fixed, model.weights["encoders"][encoder.name]


def _pretrained_encoder(source: str) -> tuple[Encoder, dict]:
    read = read_pretrained(source)
    loaded = read.files.with_its_pixels(read.loaded)
    encoder = read.kind(
        name="",
        source=source,
        frozen=True,
        net=loaded.net,
        pixel_mean=loaded.mean,
        pixel_deviation=loaded.deviation,
        image_size=loaded.image_size,
    )
    expected = jax.eval_shape(encoder.init, jax.random.key(0))
    if jax.tree.map(np.shape, expected) != jax.tree.map(np.shape, read.variables):
        raise InputError(
            f"The encoder {source} cannot be loaded: its tensors do not fit a plain "
            f"{type(loaded.net).__name__} of RGB images."
        )
    return encoder, read.variables


def with_encoders(model: Model, sources: Sources) -> Model:
    """The model's own weights, as they are, over other encoders."""
    if not model.pipeline.head.fits_any_encoders:
        raise InputError("This --model works only on its own encoders; drop it or --encoders.")
    encoders, variables, zoom = _load(sources)
    own, branches = model.weights.get("branches", {}), {b.name: b for b in model.pipeline.branches}
    prior = getattr(branches.get("probe"), "prior", None)
    # A prior knows only the kind of encoder that it was trained on.
    if {e.knows_objects for e in encoders} - {e.knows_objects for e in model.pipeline.encoders}:
        prior = None
    pipeline = anyway(encoders, model.pipeline.reads_frames(), prior)
    pipeline = dataclasses.replace(pipeline, head=model.pipeline.head, zoom=zoom)
    kept = {b.name: own[b.name] for b in pipeline.branches if prior}
    weights = {"encoders": variables, "branches": kept, "head": model.weights["head"]}
    return Model(pipeline, weights, model.training)
