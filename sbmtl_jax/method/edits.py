"""Pipelines made from other pipelines."""

import dataclasses
from collections.abc import Callable

from sbmtl_jax.method.parts import Branch, Encoder, Head
from sbmtl_jax.method.pipeline import Pipeline
from sbmtl_jax.method.softmax_sum import SoftmaxSum
from sbmtl_jax.types import Normalization


def each_branch(pipeline: Pipeline, change: Callable[[Branch], Branch]) -> Pipeline:
    return dataclasses.replace(pipeline, branches=tuple(map(change, pipeline.branches)))


def each_encoder(pipeline: Pipeline, change: Callable[[Encoder], Encoder]) -> Pipeline:
    return each_branch(
        pipeline, lambda b: dataclasses.replace(b, encoders=tuple(map(change, b.encoders)))
    )


def with_branches(pipeline: Pipeline, *names: str) -> Pipeline:
    """Keeps only the named branches, for an ablation."""
    kept = tuple(branch for branch in pipeline.branches if branch.name in names)
    return dataclasses.replace(pipeline, branches=kept)


def with_loop(pipeline: Pipeline, **changes: object) -> Pipeline:
    """Changes fields of every inner loop."""
    return each_branch(pipeline, lambda branch: branch.with_loop(**changes))


def with_inner_epochs(pipeline: Pipeline, epochs: int | None) -> Pipeline:
    """What `--inner_epochs` means: so many whole epochs, whatever the model's own cap."""
    if epochs is None:
        return pipeline
    return with_loop(pipeline, epochs=epochs, augmented_epochs=epochs, max_steps=None)


def with_image_size(pipeline: Pipeline, size: int | None) -> Pipeline:
    """What `--image_size` means: every encoder reads that size."""
    if size is None:
        return pipeline
    pipeline = each_encoder(pipeline, lambda e: dataclasses.replace(e, image_size=None))
    return dataclasses.replace(pipeline, image_size=size)


def with_precision(pipeline: Pipeline, precision: str) -> Pipeline:
    return each_encoder(pipeline, lambda e: dataclasses.replace(e, precision=precision))


def at_their_own_sizes(pipeline: Pipeline) -> Pipeline:
    """Frames as large as any encoder wants, which the others shrink."""
    size = max(encoder.image_size or pipeline.image_size for encoder in pipeline.encoders)

    def resized(encoder: Encoder) -> Encoder:
        own = encoder.image_size or pipeline.image_size
        return dataclasses.replace(encoder, image_size=None if own == size else own)

    return dataclasses.replace(each_encoder(pipeline, resized), image_size=size)


def trainable(encoder: Encoder) -> Encoder:
    """The same encoder, run to its end and trained as a whole."""
    return dataclasses.replace(encoder.whole(), frozen=False, pretraining=None)


def inductive(pipeline: Pipeline) -> Pipeline:
    """The same model, with no query's answer depending on another query."""
    statistics = Normalization.SUPPORT if pipeline.statistics.reads_queries else pipeline.statistics
    return dataclasses.replace(
        each_branch(pipeline, lambda branch: branch.inductive()),
        head=pipeline.head.clone(transductive=False),
        statistics=statistics,
    )


def on_final_features(
    pipeline: Pipeline, branch: type[Branch], name: str, head: Head | None = None
) -> Pipeline:
    """A model's encoders, frozen and whole, under one branch and no other weights."""
    encoders = tuple(dataclasses.replace(e.whole(), frozen=True) for e in pipeline.encoders)
    return dataclasses.replace(
        pipeline,
        branches=(branch(name=name, encoders=encoders),),
        head=head or SoftmaxSum(),
        statistics=Normalization.STORED,
    )
