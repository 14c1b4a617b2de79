"""The paper's graph neural network (equations 3 and 4)."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn.initializers import Initializer

from sbmtl_jax.nets.layers import moments, standardize


class SetNorm(nn.Module):
    """Normalises x [..., N, F] with the statistics of the rows that mask [N] keeps."""

    @nn.compact
    def __call__(self, x: Array, mask: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return standardize(x, *moments(x, mask), scale, bias)


class EdgeScores(nn.Module):
    """Equation 4: MLP(|Sᵢ − Sⱼ|), from nodes [G, N, F] to [G, N, N]. Each pair is scored once."""

    width: int

    @nn.compact
    def __call__(self, nodes: Array, mask: Array) -> Array:
        count = nodes.shape[1]
        first, second = np.triu_indices(count, 1)
        x = jnp.abs(nodes[:, first] - nodes[:, second])
        for i, factor in enumerate((2, 2, 1, 1)):
            # A bias before a normalisation, or before the softmax, would change nothing.
            x = nn.Dense(factor * self.width, use_bias=False, name=f"dense{i}")(x)
            x = nn.leaky_relu(SetNorm(name=f"norm{i}")(x, mask[first] & mask[second]))
        scores = nn.Dense(1, use_bias=False, name="score")(x)[..., 0]
        pair = np.zeros((count, count), np.int32)
        pair[first, second] = pair[second, first] = np.arange(len(first))
        return scores[:, pair]


def adjacency(edge_scores: Array, mask: Array) -> Array:
    """A softmax over each node's edges to the other nodes."""
    return nn.softmax(edge_scores, where=mask & ~jnp.eye(len(mask), dtype=bool))


class GraphConv(nn.Module):
    """Equation 3 before its nonlinearity, with the identity and the adjacency as operators."""

    features: int
    width: int
    use_bias: bool
    kernel_init: Initializer = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, nodes: Array, mask: Array) -> Array:
        messages = adjacency(EdgeScores(self.width, name="edges")(nodes, mask), mask) @ nodes
        dense = nn.Dense(self.features, self.use_bias, kernel_init=self.kernel_init, name="dense")
        return dense(jnp.concatenate([nodes, messages], axis=-1))


def _voting(first_label: int) -> Initializer:
    """An output layer that starts by counting the neighbours' labels.

    From a random one the edges get no gradient until labels are read, and labels none until the
    edges mean something, so training stays at chance for hundreds of episodes.
    """

    def init(key: Array, shape: Any, dtype: Any = jnp.float32, out_sharding: Any = None) -> Array:
        votes = jnp.eye(shape[0], shape[1], -(shape[0] // 2 + first_label), dtype)
        return 4 * votes + 0.1 * nn.initializers.lecun_normal()(key, shape, dtype)

    return init


class GNN(nn.Module):
    """From independent graphs [G, N, F] to each node's logits [G, N, ways].

    A node's last `ways` features are its label. mask [N] is false for nodes that are padding.
    """

    ways: int
    width: int = 32
    layers: int = 2

    @nn.compact
    def __call__(self, nodes: Array, mask: Array) -> Array:
        voting = _voting(nodes.shape[-1] - self.ways)
        for i in range(self.layers):
            new = GraphConv(self.width // 2, self.width, False, name=f"conv{i}")(nodes, mask)
            new = nn.leaky_relu(SetNorm(name=f"norm{i}")(new, mask))
            nodes = jnp.concatenate([nodes, new], axis=-1)
        return GraphConv(self.ways, self.width, True, voting, name="output")(nodes, mask)


def classify_queries(gnn: GNN, support: Array, mask: Array, queries: Array, chunk: int) -> Array:
    """Joins the support nodes [S, F] to each group of queries [G, K, F]; returns [G, K, ways].

    The graphs run `chunk` at a time and a gradient recomputes each chunk, so memory does not grow
    with G. `gnn` must be bound, as it is inside another module or `nn.apply`.
    """
    graphs, size, features = queries.shape
    chunks = -(-graphs // chunk)
    chunk = -(-graphs // chunks)
    queries = jnp.pad(queries, ((0, chunks * chunk - graphs), (0, 0), (0, 0)))
    mask = jnp.pad(mask, (0, size), constant_values=True)

    def run(gnn: GNN, _: None, queries: Array) -> tuple[None, Array]:
        nodes = jnp.concatenate([jnp.tile(support, (chunk, 1, 1)), queries], axis=1)
        return None, gnn(nodes, mask)[:, len(support) :]

    over_chunks = nn.scan(
        nn.remat(run, prevent_cse=False), variable_broadcast="params", split_rngs={"params": False}
    )
    _, logits = over_chunks(gnn, None, queries.reshape(chunks, chunk, size, features))
    return logits.reshape(-1, size, gnn.ways)[:graphs]
