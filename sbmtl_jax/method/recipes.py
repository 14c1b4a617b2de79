"""Every method and shipped model, as a configuration of the one pipeline."""

import dataclasses
from collections.abc import Callable

from sbmtl_jax.errors import InputError
from sbmtl_jax.method.anyway.gnn import AnyWayGNN
from sbmtl_jax.method.anyway.probe import Probe
from sbmtl_jax.method.encoders import ResNetEncoder, ResNetViews, ViTViews
from sbmtl_jax.method.paper.fine_tune import Features, FineTune, Prototypes
from sbmtl_jax.method.paper.inner_loop import InnerLoop
from sbmtl_jax.method.paper.score_gnn import ScoreGNN, SoftmaxSum
from sbmtl_jax.method.parts import Branch, Encoder
from sbmtl_jax.method.pipeline import Pipeline
from sbmtl_jax.nets.resnet import ResNet
from sbmtl_jax.nets.vit import ViT

BUILT_IN_PARTS = (
    *(Pipeline, InnerLoop, ResNet, ResNetEncoder),
    *(FineTune, Prototypes, Features, ScoreGNN, SoftmaxSum),
    *(ViT, ResNetViews, ViTViews, Probe, AnyWayGNN),
)

# The paper's encoders A and B, named for their pre-training.
EPISODIC, SUPERVISED = "episodic", "supervised"
_PAPER_ZOOM = 1.15
_SHIPPED_LOOP = InnerLoop("adam", 0.005, batch_size=16, epochs=8, max_steps=12)
_BENCHMARK_LOOP = InnerLoop("benchmark", 0.01, batch_size=4, epochs=100, augmented_epochs=100)


def sbmtl(
    net: ResNet = ResNet(),
    adapted_blocks: int = 1,
    ways: int = 5,
    image_size: int = 224,
    loop: InnerLoop = InnerLoop(),
) -> Pipeline:
    """The paper's model: two fine-tuned encoders under the score GNN."""
    first = ResNetEncoder(name=EPISODIC, net=net, adapted_blocks=adapted_blocks)
    second = dataclasses.replace(first, name=SUPERVISED, frozen=True)
    branches = (
        FineTune(name=EPISODIC, encoders=(first,), loop=loop, learned_ways=ways),
        FineTune(name=SUPERVISED, encoders=(second,), loop=loop),
    )
    return Pipeline(branches, ScoreGNN(ways=ways), image_size, _PAPER_ZOOM, "episode")


def shipped(name: str, resnet: tuple[str, ResNet], vit: tuple[str, ViT] | None = None) -> Pipeline:
    """`fast`, `small` or `base`, on pretrained encoders given as (source, architecture)."""
    # `fast` has the same encoder as `small`, so that they share a cache.
    first = ResNetViews(
        name="resnet", source=resnet[0], net=resnet[1], adapted_blocks=1, frozen=True
    )
    probe = Probe(name="resnet_probe", encoders=(first,))
    if vit:
        second = ViTViews(name="vit", source=vit[0], net=vit[1], frozen=True)
        probe = Probe(name="joint_probe", encoders=(first, second), last_view_share=(0.2, 0.92))
    tuned = FineTune(name="tuned", encoders=(first,), loop=_SHIPPED_LOOP, statistics="support")
    branches: tuple[Branch, ...] = (probe,) if name == "fast" else (probe, tuned)
    return Pipeline(branches, AnyWayGNN())


def whole(encoder: Encoder) -> Encoder:
    """The same encoder, trainable and run to its end."""
    split: dict = {"adapted_blocks": 0} if isinstance(encoder, ResNetEncoder) else {}
    return dataclasses.replace(encoder, frozen=False, **split)


def protonet(encoder: Encoder, image_size: int = 224) -> Pipeline:
    branch = Prototypes(name="prototypes", encoders=(whole(encoder),))
    return Pipeline((branch,), SoftmaxSum(), image_size, _PAPER_ZOOM, "episode")


def feature_gnn(encoder: Encoder, ways: int, image_size: int) -> Pipeline:
    """What encoder A is pre-trained under."""
    branch = Features(name="features", encoders=(whole(encoder),))
    head = ScoreGNN(ways=ways, metric_features=128, width=96, normalize_scores=False)
    return Pipeline((branch,), head, image_size, _PAPER_ZOOM, "episode")


def with_fine_tuning(pipeline: Pipeline, statistics: str | None = None, **loop: object) -> Pipeline:
    """Changes the statistics, or fields of the inner loop, in every fine-tuned branch."""
    branches = tuple(
        dataclasses.replace(
            branch,
            loop=dataclasses.replace(branch.loop, **loop),  # type: ignore[arg-type]
            statistics=statistics or branch.statistics,
        )
        if isinstance(branch, FineTune)
        else branch
        for branch in pipeline.branches
    )
    return dataclasses.replace(pipeline, branches=branches)


def with_inner_epochs(pipeline: Pipeline, epochs: int | None) -> Pipeline:
    """What `--inner_epochs` means: so many whole epochs, whatever the model's own cap."""
    if epochs is None:
        return pipeline
    return with_fine_tuning(pipeline, epochs=epochs, augmented_epochs=epochs, max_steps=None)


def fine_tunes(pipeline: Pipeline) -> bool:
    return any(isinstance(branch, FineTune) for branch in pipeline.branches)


def with_encoders(pipeline: Pipeline, change: Callable[[Encoder], Encoder]) -> Pipeline:
    changed = {encoder.name: change(encoder) for encoder in pipeline.encoders}
    branches = tuple(
        dataclasses.replace(branch, encoders=tuple(changed[e.name] for e in branch.encoders))
        for branch in pipeline.branches
    )
    return dataclasses.replace(pipeline, branches=branches)


def with_statistics(pipeline: Pipeline, statistics: str) -> Pipeline:
    """Sets what the trunks and the adapted blocks normalise with."""
    adapted = "support" if statistics == "stored" else statistics
    return dataclasses.replace(with_fine_tuning(pipeline, adapted), statistics=statistics)


def with_branches(pipeline: Pipeline, *names: str) -> Pipeline:
    """Keeps only the named branches, for an ablation."""
    return dataclasses.replace(
        pipeline, branches=tuple(b for b in pipeline.branches if b.name in names)
    )


def with_dropped_views(pipeline: Pipeline) -> Pipeline:
    branches = tuple(
        dataclasses.replace(branch, drop_views=True) if isinstance(branch, Probe) else branch
        for branch in pipeline.branches
    )
    return dataclasses.replace(pipeline, branches=branches)


def inductive(pipeline: Pipeline) -> Pipeline:
    """The same model, with no query's answer depending on another query."""
    if pipeline.statistics in ("episode", "queries"):
        pipeline = with_statistics(pipeline, "support")
    branches = tuple(branch.inductive() for branch in pipeline.branches)
    head = pipeline.head.clone(transductive=False)
    return dataclasses.replace(pipeline, branches=branches, head=head)


def as_method(pipeline: Pipeline, method: str) -> Pipeline:
    """Rearranges a trained model as one of the paper's methods."""
    if method == "protonet":
        if not isinstance(pipeline.branches[0], Prototypes):
            raise InputError("--method=protonet needs a model from sbmtl train --method=protonet.")
        return pipeline
    if not isinstance(pipeline.head, ScoreGNN):
        raise InputError(f"--method={method} needs a model from sbmtl train --method=sbmtl.")
    if method == "sbmtl":
        return pipeline
    if method == "linear_mtl":
        return dataclasses.replace(pipeline, head=SoftmaxSum())
    encoder = pipeline.branches[-1].encoders[0]
    assert isinstance(encoder, ResNetEncoder)
    branch = FineTune(name=SUPERVISED, encoders=(encoder,), loop=_BENCHMARK_LOOP)
    pipeline = dataclasses.replace(pipeline, branches=(branch,), head=SoftmaxSum())
    return with_statistics(pipeline, "queries" if method == "transft" else "support")


def check_head(pipeline: Pipeline, ways: int, grouping: str) -> None:
    """Refuses episodes that the head cannot take."""
    if pipeline.head.fixed_ways not in (None, ways):
        raise InputError(
            f"This model's GNN takes exactly {pipeline.head.fixed_ways} classes, not {ways}; "
            "use a shipped model, or train one with --ways to match."
        )
    if grouping != "single" and not isinstance(pipeline.head, ScoreGNN):
        raise InputError(f"--grouping={grouping} applies only to the paper's GNN; drop it.")
