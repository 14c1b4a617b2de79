"""The paper's head."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from sbmtl_jax.method.parts import Head, support_mask
from sbmtl_jax.nets.gnn import GNN, SetNorm, classify_queries
from sbmtl_jax.types import Evidence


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
    assumes_balance = True  # Its metric layer normalises with the queries.
    takes_groups = True
    most_support = 250  # It scores every pair of them again for each query.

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
        (count,) = evidence.query_mask.shape
        labels = jnp.pad(targets, ((0, count), (0, 0)), constant_values=1 / self.ways)
        support, queries = jnp.split(jnp.concatenate([*columns, labels], axis=1), [len(targets)])

        gnn = GNN(self.ways, self.width, parent=None)
        if self.is_initializing():
            fresh = gnn.init(self.make_rng("params"), support[None], mask)["params"]
            self.put_variable("params", "gnn", fresh)
        params: dict = self.get_variable("params", "gnn")
        if (groups := evidence.groups) is None:
            return classify_queries(params, support, mask, queries[:, None], gnn=gnn)[:, 0]
        logits = classify_queries(params, support, mask, queries[groups], gnn=gnn)
        return logits.reshape(count, self.ways)[jnp.argsort(groups.ravel())]
