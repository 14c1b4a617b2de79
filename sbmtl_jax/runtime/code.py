"""Fingerprints of code, so that what was stored under one version never serves another."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sbmtl_jax.config import EpisodeConfig
from sbmtl_jax.method import pipeline as steps
from sbmtl_jax.method.pipeline import Model, Pipeline
from sbmtl_jax.method.registry import built_in_parts
from sbmtl_jax.runtime import devices
from sbmtl_jax.types import Evidence, Support, Weights

_last_seen: dict[Hashable, str] = {}


@functools.cache
def of_built_in_parts() -> str:
    """Of their source, which a new release or an edit in a clone may change."""
    package = Path(__file__).parents[1]
    sources = sorted([*package.glob("nets/**/*.py"), *package.glob("method/**/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


def of_own_parts(function: Callable, static: tuple, *arguments: Any) -> str | None:
    """Of the program that `function(*static, *arguments)` traces to; None if all is built in.

    Unlike a class's source, the program holds every helper and constant that the class uses.
    """
    if not _has_own_parts(static):
        return None
    program = jax.jit(functools.partial(function, *static)).lower(*arguments).as_text()
    found = hashlib.sha256(program.encode()).hexdigest()[:16]
    # A notebook can change a class in place, which leaves its parts equal to the old ones.
    if _last_seen.setdefault(static, found) != found:
        _last_seen[static] = found
        devices.forget_programs()
    return found


def of_model(model: Model, episode: EpisodeConfig, augmented: bool = False) -> str | None:
    """`of_own_parts`, for a whole episode."""
    size = model.pipeline.frame_size
    support, queries = (
        jax.ShapeDtypeStruct((episode.most_ways * count, size, size, 3), np.uint8)
        for count in (episode.most_shots, episode.queries)
    )
    targets = np.eye(episode.most_ways, dtype=np.float32).repeat(episode.most_shots, axis=0)
    return of_own_parts(
        _episode, (model.pipeline, augmented), model.weights, support, targets, queries
    )


def _episode(
    pipeline: Pipeline,
    augmented: bool,
    weights: Weights,
    support: jax.Array,
    targets: jax.Array,
    queries: jax.Array,
) -> tuple:
    labelled, asked, _ = steps.embed_episode(pipeline, weights, support, queries)
    embedded = Support(labelled, targets, labelled if augmented else None)
    state = steps.adapt(pipeline, weights, embedded, jax.random.key(0))
    state = steps.with_weights(pipeline, weights, state)
    mask = jax.numpy.ones(len(queries), bool)
    evidence = Evidence(steps.score_branches(pipeline, state, asked, mask), targets, mask)
    return evidence, steps.decide(pipeline.head, weights.get("head", {}), evidence)


def _has_own_parts(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_has_own_parts, value))
    if not dataclasses.is_dataclass(value):
        return False
    fields = (getattr(value, f.name) for f in dataclasses.fields(value) if f.name != "parent")
    return type(value) not in built_in_parts().values() or any(map(_has_own_parts, fields))
