"""The probe and the any-way GNN, with the shipped weights."""

import functools

import jax
import numpy as np
import pytest

from sbmtl_jax.method import edits
from sbmtl_jax.method import pipeline as steps
from sbmtl_jax.method.anyway.prior import Tuning
from sbmtl_jax.method.anyway.probe import Probe, _evening
from sbmtl_jax.types import Support
from tests import tiny
from tests.tiny import assert_close

KEY = jax.random.key(0)
SEEDS = pytest.mark.parametrize("seed", range(3))
LABELS = np.arange(10).repeat([1, 2, 3, 2, 5, 2, 2, 1, 3, 3])  # More classes than the shortlist.
QUERIES = 20


@jax.jit
def embed(frames):
    pipeline, weights, _ = tiny.anyway_model()
    return steps.embed(pipeline, weights, frames, steps.stored_statistics(pipeline, weights))[0]


@functools.partial(jax.jit, static_argnames=("transductive", "tuned"))
def predict(support, targets, queries, mask=None, transductive=True, tuned=True):
    pipeline, weights, _ = tiny.anyway_model()
    pipeline = pipeline if transductive else edits.inductive(pipeline)
    pipeline = pipeline if tuned else edits.with_branches(pipeline, "resnet_probe")
    state = steps.adapt(pipeline, weights, Support(support, targets), KEY)
    return jax.nn.softmax(steps.score(pipeline, weights, state, queries, mask))


def problem(seed):
    tiny.anyway_model()
    rng = np.random.default_rng(seed)
    support = embed(tiny.images(LABELS, seed, noise=80))
    queries = embed(tiny.images(rng.integers(10, size=QUERIES), seed + 100, noise=80))
    return rng, support, np.eye(10, dtype=np.float32)[LABELS], queries


def take(embedding, rows):
    return jax.tree.map(lambda x: np.asarray(x)[rows], embedding)


@SEEDS
def test_reordering_the_classes_permutes_the_output(seed):
    rng, support, targets, queries = problem(seed)
    order = rng.permutation(10)
    expected = predict(support, targets, queries)[:, order]
    assert_close(predict(support, targets[:, order], queries), expected, 2e-3)


@SEEDS
def test_reordering_the_queries_permutes_the_output(seed):
    rng, support, targets, queries = problem(seed)
    order = rng.permutation(QUERIES)
    expected = predict(support, targets, queries)[order]
    assert_close(predict(support, targets, take(queries, order)), expected, 1e-3)


@SEEDS
def test_the_order_of_the_support_set_changes_neither_probe_nor_gnn(seed):
    rng, support, targets, queries = problem(seed)
    order = rng.permutation(len(LABELS))
    expected = predict(support, targets, queries, tuned=False)
    assert_close(
        predict(take(support, order), targets[order], queries, tuned=False), expected, 1e-3
    )


@SEEDS
def test_padding_changes_nothing(seed):
    _, support, targets, queries = problem(seed)
    padded = predict(
        take(support, np.arange(32) % len(LABELS)),
        np.pad(targets, ((0, 32 - len(LABELS)), (0, 6))),
        take(queries, np.arange(32) % QUERIES),
        np.arange(32) < QUERIES,
    )
    assert_close(padded[:QUERIES, :10], predict(support, targets, queries), 2e-3)
    assert not padded[:, 10:].any()


@SEEDS
def test_only_a_transductive_answer_depends_on_the_other_queries(seed):
    _, support, targets, queries = problem(seed)
    others = take(queries, np.minimum(np.arange(QUERIES), 2))
    alone = predict(support, targets, queries, transductive=False)[:2]
    assert_close(predict(support, targets, others, transductive=False)[:2], alone)
    together = predict(support, targets, queries)[:2]
    assert np.abs(predict(support, targets, others)[:2] - together).max() > 1e-3
    lone = predict(support, targets, queries, np.arange(QUERIES) < 1, tuned=True)
    assert_close(lone[0], alone[0], 1e-3)


def probe():
    return Probe(name="probe", encoders=tiny.anyway_model().pipeline.encoders)


@pytest.mark.parametrize("copies", [1, 25])  # 25 is past the rows that weigh views and anchor.
def test_the_probe_is_weighted_ridge_with_leave_one_out_scores(copies):
    branch, labels = probe(), np.tile(LABELS, copies)
    support, targets = embed(tiny.images(labels, noise=80)), np.eye(10, dtype=np.float32)[labels]
    state = jax.jit(lambda: branch.adapt({}, Support(support, targets), KEY))()
    scores = jax.jit(branch.score)(state, support, None)

    gram, centred = np.float64(scores.graph.among_queries) + 1, targets - 0.1
    shots = targets.sum(axis=0)
    noise = branch.ridge * shots[labels] * np.mean(1 / shots)

    def solve(kept):
        return np.linalg.solve((gram + np.diag(noise))[kept][:, kept], centred[kept])

    def ridge(kept):
        return (gram[:, kept] @ solve(kept) + offset) * gain

    rows = np.arange(len(labels))
    offset, gain = _evening(solve(rows), targets, Tuning(None, None, None))
    assert_close(scores.queries, ridge(rows), 2e-3)
    assert_close(scores.support[:8], np.stack([ridge(rows != i)[i] for i in range(8)]), 2e-3)


@pytest.mark.parametrize("shots", [(20, 2), (20, 20, 20, 1), (30, 8, 3, 1)], ids=str)
def test_a_class_of_few_images_is_predicted_as_often_as_the_others(shots):
    branch, rng, ways = probe(), np.random.default_rng(0), len(shots)
    centres = 0.6 * rng.standard_normal((ways, sum(branch.encoders[0].view_sizes)), np.float32)

    def draw(labels):
        noise = rng.standard_normal(centres[labels].shape, np.float32)
        return {"resnet": {"views": centres[labels] + noise}}

    labels, asked = np.arange(ways).repeat(shots), np.arange(ways).repeat(50)
    support, queries = Support(draw(labels), np.eye(ways, dtype=np.float32)[labels]), draw(asked)
    scores = jax.jit(lambda: branch.score(branch.adapt({}, support, KEY), queries, None))()
    assert (scores.queries.argmax(axis=1) == asked).reshape(ways, -1).mean(axis=1).min() > 0.9


def test_the_view_that_separates_the_classes_gains_weight():
    branch, rng = probe(), np.random.default_rng(0)
    sizes, labels = branch.encoders[0].view_sizes, np.arange(4).repeat(6)
    views = [rng.standard_normal((24, size), np.float32) for size in sizes]
    views[1] += 2 * rng.standard_normal((4, sizes[1]), np.float32)[labels]
    support = Support({"resnet": {"views": np.hstack(views)}}, np.eye(4, dtype=np.float32)[labels])
    assert jax.jit(lambda: branch.adapt({}, support, KEY))().view_weights[1] > 0.9


def test_the_probe_stays_in_float32_when_other_products_are_bfloat16():
    _, support, targets, _ = problem(0)
    with jax.default_matmul_precision("BF16_BF16_F32"):
        text = (
            jax.jit(lambda s: probe().adapt({}, Support(s, targets), KEY)).lower(support).as_text()
        )
        assert "bf16" in jax.jit(lambda x: x @ x.T).lower(targets).as_text()
    assert "dot_general" in text and "bf16" not in text
