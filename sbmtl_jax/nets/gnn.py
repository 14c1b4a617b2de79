"""The paper's graph neural network (equations 3 and 4)."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn.initializers import Initializer

from sbmtl_jax.nets.cpu import CACHED_PAIRS, on_a_cpu
from sbmtl_jax.nets.layers import moments, standardize
from sbmtl_jax.nets.pairs import as_matrix, differences

_MOST_PAIRS = 2**18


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
        first, second = np.triu_indices(nodes.shape[1], 1)
        x = jnp.abs(differences(nodes))
        for i, factor in enumerate((2, 2, 1, 1)):
            # A bias before a normalisation, or before the softmax, would change nothing.
            x = nn.Dense(factor * self.width, use_bias=False, name=f"dense{i}")(x)
            x = nn.leaky_relu(SetNorm(name=f"norm{i}")(x, mask[first] & mask[second]))
        scores = nn.Dense(1, use_bias=False, name="score")(x)[..., 0]
        return as_matrix(scores, nodes.shape[1])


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


def classify_in_chunks(
    params: dict, support: Array, mask: Array, queries: Array, *, gnn: GNN, pairs: int
) -> Array:
    """`classify_queries`, for as many graphs at a time as have about `pairs` pairs of nodes.

    A gradient recomputes each chunk, so memory does not grow with the number of graphs.
    """
    graphs, size, features = queries.shape
    mask = jnp.pad(mask, (0, size), constant_values=True)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def run(queries: Array) -> Array:
        nodes = jnp.concatenate([jnp.tile(support, (len(queries), 1, 1)), queries], axis=1)
        return jnp.asarray(gnn.apply({"params": params}, nodes, mask))[:, len(support) :]

    if jax.export.is_symbolic_dim(graphs):
        return lax.map(run, queries[:, None])[:, 0]
    chunks = math.ceil(graphs / max(1, pairs // math.comb(len(mask), 2)))
    queries = jnp.pad(queries, ((0, -graphs % chunks), (0, 0), (0, 0)))
    logits = lax.map(run, queries.reshape(chunks, -1, size, features))
    return logits.reshape(-1, size, gnn.ways)[:graphs]


@on_a_cpu(functools.partial(classify_in_chunks, pairs=CACHED_PAIRS))
def classify_queries(
    params: dict, support: Array, mask: Array, queries: Array, *, gnn: GNN
) -> Array:
    """Joins the support nodes [S, F] to each group of queries [G, K, F]; returns [G, K, ways]."""
    return classify_in_chunks(params, support, mask, queries, gnn=gnn, pairs=_MOST_PAIRS)
