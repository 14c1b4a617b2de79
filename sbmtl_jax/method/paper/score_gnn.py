"""The paper's heads: the score GNN and the sum of softmaxes."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from sbmtl_jax.method.parts import Head, hide_absent_classes, support_mask
from sbmtl_jax.nets.gnn import GNN, SetNorm, classify_queries
from sbmtl_jax.types import Evidence

# Pairs of nodes in a chunk of graphs: what fits a CPU's cache, and what fills an accelerator.
_CPU_PAIRS, _ACCELERATOR_PAIRS = 2**12, 2**18


class SoftmaxSum(Head):
    """Linear MTL: the mean of the branches' probabilities."""

    independent = True

    def __call__(self, evidence: Evidence) -> Array:
        logits = jnp.stack([scores.queries for scores in evidence.scores.values()])
        log_probabilities = nn.log_softmax(hide_absent_classes(logits, evidence.targets))
        return jax.nn.logsumexp(log_probabilities, axis=0) - math.log(len(logits))


class ScoreGNN(Head):
    """The shared metric layer (equation 2), the nodes (equation 5) and the GNN.

    Attributes:
        metric_features: the output of the metric layer, for each branch.
        normalize_scores: whether each branch's scores are normalised before the metric layer.
    """

    ways: int = 5
    metric_features: int = 32
    width: int = 32
    normalize_scores: bool = True
    independent = True

    @property
    def fixed_ways(self) -> int:
        return self.ways

    @nn.compact
    def __call__(self, evidence: Evidence) -> Array:
        targets, mask = evidence.targets, support_mask(evidence.targets)
        measured = jnp.concatenate([mask, evidence.query_mask & self.transductive])
        metric = nn.Dense(self.metric_features, use_bias=False, name="metric")
        metric_norm = SetNorm(name="metric_norm")
        columns = []
        for name, scores in sorted(evidence.scores.items()):
            x = jnp.concatenate([scores.support, scores.queries])
            if self.normalize_scores:
                x = SetNorm(name=f"{name}_norm")(x, measured)
            columns.append(metric_norm(metric(x), measured))
        count = len(evidence.query_mask)
        labels = jnp.pad(targets, ((0, count), (0, 0)), constant_values=1 / self.ways)
        support, queries = jnp.split(jnp.concatenate([*columns, labels], axis=1), [len(targets)])

        groups = jnp.arange(count)[:, None] if evidence.groups is None else evidence.groups
        budget = _CPU_PAIRS if jax.default_backend() == "cpu" else _ACCELERATOR_PAIRS
        chunk = max(1, budget // math.comb(len(support) + groups.shape[1], 2))
        gnn = GNN(self.ways, self.width, name="gnn")
        logits = classify_queries(gnn, support, mask, queries[groups], chunk)
        return logits.reshape(count, self.ways)[jnp.argsort(groups.ravel())]
