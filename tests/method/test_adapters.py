"""The adapters' inner loop: when it runs, what it learns, and what the head is told."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import ship

from sbmtl_jax import (
    EpisodeConfig,
    EvaluateConfig,
    FewShotClassifier,
    Model,
    Support,
    TrainConfig,
    evaluate,
    export_onnx,
    open_images,
    train,
)
from sbmtl_jax.data.turns import MIRROR
from sbmtl_jax.method import edits
from sbmtl_jax.method import pipeline as steps
from sbmtl_jax.method.anyway.prior import LearnedPrior
from sbmtl_jax.method.anyway.recipes import anyway
from sbmtl_jax.method.anyway.trust import blend
from sbmtl_jax.method.embeddings import with_frames
from sbmtl_jax.method.encoders import ViTViews
from sbmtl_jax.nets.transformer import ViT
from sbmtl_jax.training.stages import fresh_weights
from sbmtl_jax.types import Advice, Scores
from tests import tiny

KEY = jax.random.key(0)
LABELS = np.tile(np.arange(3), 10)
IMAGES, ASKED = tiny.images(LABELS, noise=600), tiny.images(LABELS, 1, noise=600)
TARGETS, UPRIGHT = np.eye(3, dtype=np.float32)[LABELS], np.eye(8, dtype=np.float32)[0]


@functools.cache
def model():
    net = ViT(12, depth=2, heads=2, hidden=8, patch=4, grid=4)
    encoder = ViTViews(name="vit", net=net, frozen=True)
    pipeline = anyway([encoder], True, LearnedPrior(turns=(MIRROR,), width=8))
    probe, tuned = edits.with_loop(pipeline, learning_rate=0.03, max_steps=40).branches
    branches = (probe, dataclasses.replace(tuned, blocks=1, rank=4, zoom=0.75))
    pipeline = dataclasses.replace(pipeline, branches=branches, image_size=tiny.SIZE)
    return Model(pipeline, fresh_weights(pipeline, 3, 0, {}), {})


@jax.jit
def scores(images, targets, advised):
    (_, branch), weights = model().pipeline.branches, model().weights
    support = Support(with_frames({}, images), targets, advice=Advice(advised, UPRIGHT))
    state = branch.with_weights(branch.adapt(weights, support, KEY), weights)
    return branch.score(state, with_frames({}, IMAGES), np.ones(len(IMAGES), bool))[:2]


def test_honest_scores_do_not_depend_on_the_labels_that_were_held_back():
    model()
    honest, afterwards = map(np.asarray, scores(IMAGES, TARGETS, -TARGETS))
    held = np.flatnonzero(honest.any(axis=1))
    assert held.tolist() == [12, 13, 14, 27, 28, 29]
    swapped = TARGETS[[*range(27), 28, 29, 27]]
    same, changed = scores(IMAGES, swapped, -swapped)
    np.testing.assert_array_equal(same, honest)
    assert np.abs(changed - afterwards).max() > 1e-4  # They joined the last rounds.
    assert (afterwards.argmax(axis=1) == LABELS).mean() > 0.6


def test_a_group_is_held_back_whole_but_never_a_whole_class():
    def held(groups):
        early = model().pipeline.branches[1]._early(Support({}, TARGETS, groups=groups))
        return np.flatnonzero(~early.any(axis=1)).tolist()

    assert held(np.arange(30) % 15) == [12, 13, 14, 27, 28, 29]
    assert held(np.where(np.arange(30) == 15, 12, np.arange(30))) == [12, 13, 14, 15, 28, 29]
    assert held(np.where(LABELS == 1, 1, np.arange(30))) == [12, 14, 27, 29]
    spanning = np.where((LABELS == 1) & (np.arange(30) > 12), 12, np.arange(30))
    assert set(held(spanning)) >= {12, 13, 28}
    last = np.eye(2, dtype=np.float32)[[0] * 5 + [1] * 2]
    support = Support({}, last, groups=np.array([0, 1, 2, 3, 4, 4, 4]))
    assert model().pipeline.branches[1]._early(support).sum(axis=0).tolist() == [4, 2]


def test_padding_changes_nothing_and_right_advice_or_few_shots_skip_it():
    model()
    expected, padded = scores(IMAGES, TARGETS, -TARGETS), np.pad(TARGETS, ((0, 5), (0, 2)))
    honest, found = scores(IMAGES[np.arange(35) % 30], padded, -padded)
    tiny.assert_close((honest[:30, :3], found[:, :3]), expected, 1e-3)
    few = TARGETS * (np.arange(30) < 27)[:, None]
    for targets, advised in ((TARGETS, TARGETS), (few, -few)):
        assert not any(np.any(x) for x in scores(IMAGES, targets, advised))


def test_a_fit_in_rounds_is_the_pure_function_and_is_stored_without_images(tmp_path, caplog):
    fitted = FewShotClassifier(model(), precision="float32").fit(IMAGES, LABELS)
    expected = fitted.predict_proba(ASKED)
    alone = model()._replace(pipeline=edits.with_branches(model().pipeline, "probe"))
    untuned = FewShotClassifier(alone, precision="float32").fit(IMAGES, LABELS)
    assert np.abs(untuned.predict_proba(ASKED) - expected).max() > 0.02

    order = np.lexsort(fitted.examples_.digests.T[::-1])
    pipeline, weights = edits.inductive(model().pipeline), model().weights

    @jax.jit
    def pure(images, targets):
        support, queries, _ = steps.embed_episode(pipeline, weights, images, ASKED)
        state = steps.adapt(pipeline, weights, Support(support, targets), KEY)
        state = state._replace(doubt=fitted.labeller_.state.doubt)  # From cross-validation.
        return steps.classify(pipeline, weights, state, None, embedding=queries).probabilities

    tiny.assert_close(pure(IMAGES[order], TARGETS[order]), expected.astype(np.float32), 1e-3)

    fitted.save(tmp_path / "saved")
    assert IMAGES[0].tobytes() not in (tmp_path / "saved").read_bytes()
    loaded = FewShotClassifier.load(tmp_path / "saved")
    np.testing.assert_array_equal(loaded.predict_proba(ASKED), expected)
    assert loaded.partial_fit(ASKED[:2], LABELS[:2]).labeller_.state.branches["tuned"] == {}
    assert "not fine-tuned" in caplog.text
    assert fitted.partial_fit(ASKED[:2], LABELS[:2]).labeller_.state.branches["tuned"]

    runtime = pytest.importorskip("onnxruntime")
    export_onnx(fitted, tmp_path / "a.onnx")
    (exported,) = runtime.InferenceSession(tmp_path / "a.onnx").run(None, {"images": ASKED})
    np.testing.assert_allclose(exported, fitted.predict_proba(ASKED), atol=1e-4)


def test_the_rates_stage_trains_the_rates_and_the_trust_alone(tmp_path):
    data = open_images(tiny.write_classes(tmp_path / "data", 3, 24, noise=600))
    config = TrainConfig(
        episode=EpisodeConfig(3, 12, 4), stages=("rates",), rates_steps=3, validation_episodes=0
    )
    trained = train(config, data, tmp_path / "run", model=model())
    after, before = ({**m.weights["branches"], **m.weights["head"]} for m in (trained, model()))
    moved = jax.tree.map(lambda x, y: bool((x != y).any()), after, before)
    assert all(jax.tree.leaves([moved.pop("tuned"), moved.pop("trust")]))
    assert not any(jax.tree.leaves(moved))

    def logits(name, pipeline):
        config = EvaluateConfig(
            episode=EpisodeConfig(3, 12, 4), episodes=2, episodes_at_once=2, save_logits=True
        )
        evaluate(
            config, data, trained._replace(pipeline=edits.inductive(pipeline)), tmp_path / name
        )
        return np.load(tmp_path / name / "logits.npz")["logits"]

    probe = edits.with_branches(trained.pipeline, "probe")
    assert np.abs(logits("a", trained.pipeline) - logits("b", probe)).max() > 0.05


def test_the_trust_that_is_fitted_to_stored_scores_lowers_the_loss_on_new_images(tmp_path):
    def loss(model):
        fitted = FewShotClassifier(model, precision="float32").fit(IMAGES, LABELS)
        return -np.log(fitted.predict_proba(ASKED)[TARGETS > 0]).mean()

    data = open_images(tiny.write_classes(tmp_path / "data", 3, 24, noise=600))
    config = TrainConfig(episode=EpisodeConfig(3, 12, 4), validation_episodes=0)
    assert loss(ship.with_trust(model(), config, data, 6)) < loss(model())


@pytest.mark.parametrize("better", ["probe", "tuned"])
def test_the_trust_goes_to_the_branch_that_was_right_on_the_labels_held_back(better):
    right, wrong = (x - 1 / 3 for x in (TARGETS, np.roll(TARGETS, 1, axis=1)))
    held = (np.arange(len(LABELS)) < 12)[:, None]
    probe, tuned = (right, wrong) if better == "probe" else (wrong, right)
    found = blend(np.zeros(2), Scores(probe, probe), Scores(tuned * held, tuned), TARGETS, 3.0)
    assert (found.argmax(axis=1) == LABELS).all()
    skipped = blend(np.zeros(2), Scores(probe, probe), Scores(0 * tuned, 0 * tuned), TARGETS, 3.0)
    np.testing.assert_array_equal(skipped, probe)
