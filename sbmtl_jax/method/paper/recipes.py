"""The paper's model, what it is pre-trained under, and the methods that its weights also serve."""

import dataclasses

from jax import Array

from sbmtl_jax.errors import InputError
from sbmtl_jax.method.edits import trainable
from sbmtl_jax.method.encoders import ResNetEncoder
from sbmtl_jax.method.paper.fine_tune import FineTune
from sbmtl_jax.method.paper.inner_loop import InnerLoop
from sbmtl_jax.method.paper.score_gnn import ScoreGNN
from sbmtl_jax.method.parts import Branch, Encoder, Head
from sbmtl_jax.method.pipeline import Pipeline
from sbmtl_jax.method.softmax_sum import SoftmaxSum
from sbmtl_jax.nets.resnet import ResNet
from sbmtl_jax.types import Embedding, Normalization, Scores, Support, Weights

_ZOOM = 1.15
_BENCHMARK_LOOP = InnerLoop("benchmark", 0.01, batch_size=4, epochs=100, augmented_epochs=100)


def on_the_benchmark(branches: tuple[Branch, ...], head: Head, image_size: int) -> Pipeline:
    """With the benchmark's centre crop, and the statistics that it allows."""
    return Pipeline(branches, head, image_size, _ZOOM, Normalization.EPISODE)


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
    encoders = [encoder for encoder in as_trained(pipeline).encoders if encoder.frozen]
    branches = tuple(FineTune(name=e.name, encoders=(e,), loop=_BENCHMARK_LOOP) for e in encoders)
    if not branches:
        raise InputError("This --method needs a model with a frozen encoder.")
    return dataclasses.replace(
        pipeline, branches=branches, head=SoftmaxSum(), statistics=Normalization.SUPPORT
    )


def transft(pipeline: Pipeline) -> Pipeline:
    return dataclasses.replace(ft_last1(pipeline), statistics=Normalization.QUERIES)
