"""Adds to an embedding what some branches read beside its features, or takes that away."""

from typing import Any

from sbmtl_jax.types import FRAMES, TURNED, Embedding


def with_frames(embedding: Embedding, frames: Any) -> Embedding:
    return embedding | {FRAMES: {"pixels": frames}}


def with_turned(embedding: Embedding, turned: Embedding) -> Embedding:
    """A support set's embedding, with the views of its turned copies, [S, K, F]."""
    return {
        name: outputs | ({TURNED: turned[name]["views"]} if "views" in outputs else {})
        for name, outputs in embedding.items()
    }


def without(embedding: Embedding, *dropped: str) -> Embedding:
    """Less the encoders and the outputs of these names."""
    return {
        name: {kind: x for kind, x in outputs.items() if kind not in dropped}
        for name, outputs in embedding.items()
        if name not in dropped
    }
