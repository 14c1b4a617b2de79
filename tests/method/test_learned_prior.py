"""The probe under a learned prior, with turned copies of the support set."""

import dataclasses
import functools

import jax
import numpy as np
from PIL import Image

from sbmtl_jax import (
    EpisodeConfig,
    EvaluateConfig,
    FewShotClassifier,
    Model,
    Support,
    TrainConfig,
    evaluate,
    load_model,
    open_images,
    train,
)
from sbmtl_jax.data.frames import Frames
from sbmtl_jax.data.turns import MIRROR, QUARTER, TURNS, turn
from sbmtl_jax.method import edits
from sbmtl_jax.method import pipeline as steps
from sbmtl_jax.method.anyway.prior import LearnedPrior
from sbmtl_jax.method.anyway.recipes import anyway
from sbmtl_jax.method.anyway.view_weights import leading
from sbmtl_jax.runtime.descriptions import build
from sbmtl_jax.runtime.model_file import SHIPPED_FOLDER, read_file
from tests import tiny
from tests.tiny import assert_close

KEY = jax.random.key(0)
LABELS = np.arange(4).repeat([1, 2, 3, 3])
TARGETS = np.eye(4, dtype=np.float32)[LABELS]


@functools.cache
def model():
    old, weights, _ = tiny.anyway_model()
    pipeline = anyway(old.encoders, False, LearnedPrior(turns=(QUARTER, MIRROR), width=8))
    (probe,) = pipeline.branches
    own = {probe.name: tiny.shaken(jax.jit(probe.init)(KEY))}
    pipeline = dataclasses.replace(pipeline, head=old.head, image_size=tiny.SIZE)
    return Model(pipeline, weights | {"branches": own}, {})


@jax.jit
def scores(support, targets, queries, groups=None):
    pipeline, weights, _ = model()
    support, queries, _ = steps.embed_episode(pipeline, weights, support, queries)
    state = steps.adapt(pipeline, weights, Support(support, targets, groups=groups), KEY)
    (found,) = steps.score_branches(pipeline, state, queries, np.ones(4, bool)).values()
    return found.support, found.queries


def test_a_turn_of_a_turned_image_is_the_image_of_its_index(folder):
    frames = Frames(open_images(folder), tiny.SIZE)
    every = frames.turned(5, range(TURNS))
    assert (
        len(set(map(frames.digest, every))) == len({x.tobytes() for x in frames.load(every)}) == 8
    )
    for k in range(TURNS):
        twice = frames.load(frames.turned(every, [k]).ravel())
        np.testing.assert_array_equal(twice, turn(frames.load(every), k))


def test_neither_order_nor_padding_nor_groups_of_one_change_the_scores():
    model()
    support, queries = tiny.images(LABELS, noise=80), tiny.images(range(4), 1)
    expected = scores(support, TARGETS, queries)
    rows, columns = np.random.default_rng(0).permutation(12), np.array([2, 4, 0, 3, 1])
    padded = np.pad(TARGETS, ((0, 3), (0, 1)))[rows][:, columns]
    held_out, found = scores(support[rows % 9], padded, queries, np.arange(12))
    back = np.argsort(columns)[:4]
    assert_close((held_out[np.argsort(rows)[:9]][:, back], found[:, back]), expected, 2e-3)


def test_a_classifier_learns_from_turned_copies_and_keeps_them(tmp_path):
    images, asked = tiny.images(LABELS, noise=80), tiny.images(range(4), 1)
    whole = FewShotClassifier(model(), precision="float32").fit(images, LABELS)
    FewShotClassifier(model(), precision="float32").fit(images[:5], LABELS[:5]).save(tmp_path / "a")
    grown = FewShotClassifier.load(tmp_path / "a").partial_fit(images[5:], LABELS[5:])
    assert_close(grown.predict_proba(asked), whole.predict_proba(asked), 1e-3)
    turned = whole.examples_.embedding["resnet"]["turned"]
    mirrored = whole.transform(images[:, :, ::-1])
    assert_close(np.square(turned[:, 1, -mirrored.shape[1] :]), mirrored, 1e-3)


def test_meta_training_learns_to_use_turns_where_images_lie_any_way_up(tmp_path):
    data = tiny.write_classes(tmp_path / "data", count=16)
    for i, path in enumerate(sorted(data.glob("*/*"))):
        Image.fromarray(turn(np.array(Image.open(path)), i % 2 * QUARTER)).save(path)
    config = TrainConfig(
        episode=EpisodeConfig(4, 2, 4),
        stages=("meta",),
        meta_steps=60,
        learning_rate=0.01,
        validation_episodes=0,
    )
    trained = train(config, open_images(data), tmp_path / "run", model=model().pipeline)
    assert load_model(tmp_path / "run").pipeline == model().pipeline
    assert trained.weights["branches"]["probe"]["trust"]["Dense_1"]["kernel"].any()
    without = edits.each_branch(trained.pipeline, lambda b: dataclasses.replace(b, prior=None))
    config = EvaluateConfig(episode=EpisodeConfig(4, 1, 8), episodes=30, transductive=False)
    learned, hand_set = (
        evaluate(config, open_images(data), trained._replace(pipeline=p), tmp_path / str(i))
        for i, p in enumerate((trained.pipeline, without))
    )
    assert learned["accuracy"] > hand_set["accuracy"] + 3


def test_signs_are_shifted_in_training_alone():
    pipeline, weights, _ = model()
    (probe,), images = pipeline.branches, tiny.images(LABELS, noise=80)

    @functools.partial(jax.jit, static_argnums=0)
    def view_weights(branch, keys):
        support = Support(steps.embed_episode(pipeline, weights, images, images)[0], TARGETS)
        return jax.lax.map(lambda key: branch.adapt(weights, support, key).view_weights, keys)

    keys = jax.random.split(KEY)
    np.testing.assert_array_equal(*view_weights(probe, keys))
    assert np.abs(np.subtract(*view_weights(probe.for_varied_tasks(), keys))).max() > 1e-3


def test_final_features_with_little_spread_keep_their_weight_beside_another_encoders():
    header, weights = read_file(SHIPPED_FOLDER / "large.safetensors", "model")
    probe = build(header["pipeline"], ()).branches[0]
    sizes = {e.name: sum(e.view_sizes) for e in probe.encoders}
    embedding = {
        name: {"views": tiny.normal(i, 4, size) + 2 * i}
        for i, (name, size) in enumerate(sizes.items())
    }
    state = jax.jit(probe.adapt)(weights, Support(embedding, np.eye(4, dtype=np.float32)), KEY)
    first, second = state.view_weights[leading(probe.encoders)]
    assert first == second > 0.01
