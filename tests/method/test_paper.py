"""The paper's pipeline: its gradient, its batching, and an independent implementation."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

from sbmtl_jax.method import edits
from sbmtl_jax.method import pipeline as steps
from sbmtl_jax.method.paper.inner_loop import draw_batches
from sbmtl_jax.method.softmax_sum import SoftmaxSum
from sbmtl_jax.runtime import devices
from sbmtl_jax.training.losses import TrainingEpisode, cross_entropy, query_loss
from sbmtl_jax.types import Support
from tests import tiny
from tests.tiny import assert_close

KEY = jax.random.key(0)
LABELS, QUERY_LABELS = np.arange(3).repeat(2), np.array([2, 0, 1, 1, 0])
TARGETS = np.eye(3)[LABELS]


def episode(seed=0):
    support, queries = tiny.images(LABELS, seed), tiny.images(QUERY_LABELS, seed + 100)
    return 1.0 * support, TARGETS, 1.0 * queries


def predict(pipeline, weights, support, targets, queries):
    support, queries, _ = steps.embed_episode(pipeline, weights, support, queries)
    state = steps.adapt(pipeline, weights, Support(support, targets), KEY)
    return steps.score(pipeline, weights, state, queries)


@pytest.fixture
def exact():
    """The tiny model in float64, because Adam at 0.01 amplifies rounding."""
    pipeline, weights, _ = tiny.paper_model()
    with jax.enable_x64():
        yield pipeline, jax.tree.map(lambda x: x.astype(np.float64), weights)


@functools.partial(jax.jit, static_argnums=0)
def meta_gradient(pipeline, weights):
    rest = TrainingEpisode(TARGETS, QUERY_LABELS, None, None)

    def loss(weights):
        support, queries, _ = steps.embed_episode(pipeline, weights, *episode()[::2])
        return query_loss(pipeline, weights, support, queries, rest, KEY)[0]

    return jax.value_and_grad(loss)(weights)


def test_vmap_equals_a_loop_over_episodes(exact):
    pipeline, weights = exact
    episodes = [episode(seed)[:3] for seed in range(3)]
    one = jax.jit(functools.partial(predict, pipeline))
    batched = devices.over_episodes(predict, (pipeline,), "float32")(
        weights, *devices.stack(episodes)
    )
    assert_close(batched, np.stack([one(weights, *arrays) for arrays in episodes]), 1e-7)


def test_the_meta_gradient_is_the_query_gradient_at_the_adapted_weights(exact):
    pipeline, weights = exact

    @jax.jit
    def at_adapted_weights(weights):
        support, queries, _ = steps.embed_episode(pipeline, weights, *episode()[:3:2])
        state = steps.adapt(pipeline, weights, Support(support, TARGETS), KEY)

        def loss(params):
            tuned = state.branches["episodic"]._replace(params=params)
            changed = state._replace(branches=state.branches | {"episodic": tuned})
            logits = steps.score(pipeline, weights, changed, queries)
            return cross_entropy(logits, QUERY_LABELS)[0]

        return jax.grad(loss)(state.branches["episodic"].params)

    expected, (_, gradient) = at_adapted_weights(weights), meta_gradient(pipeline, weights)
    first = gradient["encoders"]["episodic"]["params"]
    assert_close(first["block1"], expected["blocks"]["block1"], 1e-7)
    assert_close(gradient["branches"]["episodic"], expected["classifier"], 1e-7)
    assert all(np.any(x) for x in jax.tree.leaves([first["stem"], first["block0"]]))
    assert not any(np.any(x) for x in jax.tree.leaves(gradient["encoders"]["supervised"]))


def test_the_second_order_gradient_equals_finite_differences(exact):
    pipeline, weights = exact
    pipeline = edits.with_branches(pipeline, "episodic")
    pipeline = dataclasses.replace(pipeline, head=SoftmaxSum())
    first = edits.with_loop(pipeline, epochs=2)
    second = edits.with_loop(first, second_order=True)
    direction = tiny.shaken(optax.tree.zeros_like(weights))

    def slope(pipeline):
        return float(optax.tree.vdot(meta_gradient(pipeline, weights)[1], direction))

    above, below = (
        meta_gradient(second, optax.tree.add_scale(weights, step, direction))[0]
        for step in (1e-8, -1e-8)
    )
    assert slope(second) == pytest.approx(float(above - below) / 2e-8, rel=1e-4)
    assert slope(first) != pytest.approx(slope(second), rel=1e-2)


def test_an_episode_and_its_meta_gradient_agree_with_pytorch(exact):
    torch = pytest.importorskip("torch")
    from performance import pytorch_episodes
    from performance import pytorch_networks as networks

    pipeline, weights = exact
    support, _, queries = episode()[:3]
    images = networks.normalize(torch.tensor(np.concatenate([support, queries])))
    batches = torch.tensor(np.array(draw_batches(pipeline.branches[0].loop, TARGETS, KEY))).long()
    theirs, labels = networks.trainable_copy(networks.to_torch(weights)), torch.tensor(LABELS)

    expected = pytorch_episodes.tuned_episode(theirs, images, labels, batches).numpy()
    logits = jax.jit(functools.partial(predict, pipeline))(weights, support, TARGETS, queries)
    assert_close(logits, expected, 1e-5)

    frozen = networks.to_torch(weights)
    batched = pytorch_episodes.batched_episodes(
        frozen, images.expand(2, *images.shape), labels, batches
    )
    assert_close(batched[1].numpy(), expected, 1e-5)

    pytorch_episodes.meta_loss(
        theirs, images, labels, torch.tensor(QUERY_LABELS), batches
    ).backward()
    gradient = networks.to_torch(meta_gradient(pipeline, weights)[1])
    assert_close(
        jax.tree.map(lambda x: x.numpy(), gradient),
        jax.tree.map(lambda x: (0 * x.detach() if x.grad is None else x.grad).numpy(), theirs),
        1e-4,
    )


def test_an_inductive_answer_depends_on_no_other_query():
    pipeline, weights, _ = tiny.paper_model()
    support, targets, queries = map(np.float32, episode()[:3])
    others = np.concatenate([queries[:1], 255 - queries[1:]])

    def change(pipeline):
        run = functools.partial(
            jax.jit(predict, static_argnums=0), pipeline, weights, support, targets
        )
        return np.abs(run(others)[0] - run(queries)[0]).max()

    assert change(edits.inductive(pipeline)) < 1e-6 < 1e-3 < change(pipeline)


def test_the_batched_inner_loop_has_no_convolution_and_no_host_callback():
    pipeline, weights, _ = tiny.paper_model()
    maps = np.zeros((4, 6, 14, 14, 4), np.float32)
    support = Support(
        {e.name: {"maps": maps} for e in pipeline.encoders}, np.float32([TARGETS] * 4)
    )

    def lowered(pipeline):
        adapt = jax.jit(jax.vmap(lambda support: steps.adapt(pipeline, weights, support, KEY)))
        return adapt.trace(support).lower(lowering_platforms=("cuda",)).as_text()

    text = lowered(pipeline)
    assert "stablehlo.while" in text and "dot_general" in text
    assert "stablehlo.convolution" not in text and "callback" not in text
