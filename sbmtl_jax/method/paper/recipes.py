"""The paper's model, what it is pre-trained under, and the methods that its weights also serve."""

import dataclasses
from collections.abc import Sequence

from jax import Array

from sbmtl_jax.errors import InputError
from sbmtl_jax.method.edits import at_their_own_sizes, trainable
from sbmtl_jax.method.encoders import ResNetEncoder
from sbmtl_jax.method.paper.fine_tune import FineTune
from sbmtl_jax.method.paper.inner_loop import BENCHMARK_LOOP, InnerLoop
from sbmtl_jax.method.paper.score_gnn import ScoreGNN
from sbmtl_jax.method.parts import Branch, Encoder, Head
from sbmtl_jax.method.pipeline import Pipeline
from sbmtl_jax.method.softmax_sum import SoftmaxSum
from sbmtl_jax.nets.resnet import ResNet
from sbmtl_jax.types import Embedding, Normalization, Scores, Support, Weights

_ZOOM = 1.15


def on_the_benchmark(branches: tuple[Branch, ...], head: Head, image_size: int) -> Pipeline:
    """With the benchmark's centre crop, and the statistics that it allows."""
    return Pipeline(branches, head, image_size, _ZOOM, Normalization.EPISODE)


# Pretrained blocks move at this share of the outer rate. experiments/meta_transfer.py chose it.
_PRETRAINED_SHARE = 0.01


def sbmtl(
    net: ResNet = ResNet(),
    adapted_blocks: int = 1,
    ways: int = 5,
    image_size: int = 224,
    loop: InnerLoop = InnerLoop(),
) -> Pipeline:
    """Two fine-tuned encoders, A and B, under the score GNN."""
    a, b = (
        ResNetEncoder(name=stage, pretraining=stage, net=net, adapted_blocks=adapted_blocks)
        for stage in ("episodic", "supervised")
    )
    branches = (
        FineTune(name=a.name, encoders=(a,), loop=loop, learned_ways=ways),
        FineTune(name=b.name, encoders=(dataclasses.replace(b, frozen=True),), loop=loop),
    )
    return on_the_benchmark(branches, ScoreGNN(ways=ways), image_size)


def from_pretrained(
    encoders: Sequence[Encoder], blocks: int, ways: int, loop: InnerLoop
) -> Pipeline:
    """SB-MTL on frozen trunks. The first encoder is A and the rest are B; one alone is both."""
    first, *rest = (encoder.split(blocks) for encoder in encoders)
    a = FineTune(name="learned", encoders=(first,), loop=loop, offset_unit=_PRETRAINED_SHARE)
    others = (FineTune(name=e.name, encoders=(e,), loop=loop) for e in rest or [first])
    return at_their_own_sizes(Pipeline((a, *others), ScoreGNN(ways=ways)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Features(Branch):
    """Hands the head features in place of scores."""

    independent = True

    def adapt(self, weights: Weights, support: Support, key: Array) -> dict:
        return {"features": self.views(support.embedding)}

    def score(self, state: dict, queries: Embedding, query_mask: Array) -> Scores:
        return Scores(state["features"], self.views(queries))


def feature_gnn(encoder: Encoder, ways: int, image_size: int) -> Pipeline:
    """What encoder A is pre-trained under."""
    branch = Features(name="features", encoders=(trainable(encoder),))
    head = ScoreGNN(ways=ways, metric_features=128, width=96, normalize_scores=False)
    return on_the_benchmark((branch,), head, image_size)


def as_trained(pipeline: Pipeline) -> Pipeline:
    if not (pipeline.head.takes_groups and pipeline.fine_tunes):
        raise InputError("This --method needs a model from sbmtl train --method=sbmtl.")
    return pipeline


def linear_mtl(pipeline: Pipeline) -> Pipeline:
    return dataclasses.replace(as_trained(pipeline), head=SoftmaxSum())


def ft_last1(pipeline: Pipeline) -> Pipeline:
    """Encoder B alone, which is the one that meta-training leaves as it was."""
    fixed = (b for b in as_trained(pipeline).branches if not b.learns)
    encoders = [encoder for branch in fixed for encoder in branch.encoders if encoder.frozen]
    branches = tuple(FineTune(name=e.name, encoders=(e,), loop=BENCHMARK_LOOP) for e in encoders)
    if not branches:
        raise InputError("This --method needs a model with a frozen encoder.")
    return dataclasses.replace(
        pipeline, branches=branches, head=SoftmaxSum(), statistics=Normalization.SUPPORT
    )


def transft(pipeline: Pipeline) -> Pipeline:
    return dataclasses.replace(ft_last1(pipeline), statistics=Normalization.QUERIES)
