"""The invariances of the paper's GNN, as seeded properties."""

import functools
import math

import jax
import numpy as np
import pytest

from sbmtl_jax.nets.gnn import GNN, EdgeScores, adjacency, classify_in_chunks
from tests.tiny import assert_close, shaken

SUPPORT, QUERIES, FEATURES = 6, 7, 5
NET, ALL = GNN(ways=3, width=4), np.ones(SUPPORT, bool)
pytestmark = pytest.mark.parametrize("seed", range(5))


@functools.partial(jax.jit, static_argnames="chunk")
def classify(variables, support, queries, mask=ALL, chunk=QUERIES):
    pairs = chunk * math.comb(len(support) + 1, 2)
    arrays = (variables["params"], support, mask, queries[:, None])
    return classify_in_chunks(*arrays, gnn=NET, pairs=pairs)[:, 0]


@functools.cache
def fresh():
    return jax.jit(NET.init)(jax.random.key(0), np.zeros((1, SUPPORT, FEATURES)), ALL)


def problem(seed):
    rng = np.random.default_rng(seed)
    nodes = rng.standard_normal((SUPPORT + QUERIES, FEATURES), np.float32)
    return rng, shaken(fresh(), seed), nodes[:SUPPORT], nodes[SUPPORT:]


def test_the_order_of_the_support_set_changes_nothing(seed):
    rng, variables, support, queries = problem(seed)
    expected = classify(variables, support, queries)
    assert_close(classify(variables, rng.permutation(support), queries), expected, 1e-4)
    assert not np.allclose(classify(variables, support[::-1] + 1, queries), expected, atol=1e-3)


def test_the_order_of_the_queries_permutes_the_output(seed):
    rng, variables, support, queries = problem(seed)
    order = rng.permutation(QUERIES)
    expected = classify(variables, support, queries)[order]
    assert_close(classify(variables, support, queries[order]), expected)


def test_a_query_does_not_depend_on_the_other_graphs(seed):
    rng, variables, support, queries = problem(seed)
    others = np.concatenate([queries[:1], 5 * rng.standard_normal(queries[1:].shape, np.float32)])
    before, after = classify(variables, support, queries), classify(variables, support, others)
    assert_close(after[0], before[0])
    assert not np.allclose(after[1:], before[1:], atol=1e-3)


def test_padded_support_nodes_change_nothing(seed):
    _, variables, support, queries = problem(seed)
    padded = classify(variables, support, queries, np.arange(SUPPORT) < 4)
    assert_close(padded, classify(variables, support[:4], queries, ALL[:4]), 1e-4)


@jax.jit
def edges(variables, nodes):
    params = {"params": variables["params"]["conv0"]["edges"]}
    scores = EdgeScores(NET.width).apply(params, nodes[None], ALL)
    return scores[0], adjacency(scores, ALL)[0]


def test_edge_scores_are_symmetric_and_follow_their_nodes(seed):
    rng, variables, support, _ = problem(seed)
    scores, order = edges(variables, support)[0], rng.permutation(SUPPORT)
    np.testing.assert_array_equal(scores, scores.T)
    # Reordering swaps the two ends of some pairs, so this holds only if the MLP is symmetric.
    moved, apart = edges(variables, support[order])[0], ~np.eye(SUPPORT, dtype=bool)
    assert_close(moved[apart], scores[order][:, order][apart], 1e-4)


def test_adjacency_rows_sum_to_one_with_no_self_edge(seed):
    _, variables, support, _ = problem(seed)
    weights = np.asarray(edges(variables, support)[1])
    np.testing.assert_allclose(weights.sum(axis=1), 1, rtol=1e-5)
    np.testing.assert_array_equal(weights > 0, ~np.eye(SUPPORT, dtype=bool))


@functools.partial(jax.jit, static_argnums=0)
def value_and_gradient(chunked, variables, support, queries):
    def total(variables):
        if chunked:
            logits = classify(variables, support, queries, chunk=3)
        else:
            graphs = jax.vmap(lambda query: jax.numpy.vstack([support, query]))(queries)
            logits = NET.apply(variables, graphs, np.ones(SUPPORT + 1, bool))[:, -1]
        return (logits**2).sum(), logits

    return jax.grad(total, has_aux=True)(variables)


def test_chunked_equals_whole_in_value_and_gradient(seed):
    _, *inputs = problem(seed)
    for chunked, whole in zip(
        value_and_gradient(True, *inputs), value_and_gradient(False, *inputs), strict=True
    ):
        assert_close(chunked, whole, 1e-3)
