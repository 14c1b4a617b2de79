"""The one function from frames to probabilities, under JAX's transformations."""

import functools

import chex
import jax
import numpy as np
import pytest

import sbmtl_jax
from sbmtl_jax import FewShotClassifier, Support, adapt, classify
from sbmtl_jax.data.images.loading import load_image
from sbmtl_jax.method import edits
from tests import tiny

LABELS = np.arange(3).repeat(3)
SUPPORT, QUERIES = tiny.images(LABELS), tiny.images(LABELS, 1, noise=90)


@functools.cache
def fitted(make):
    classifier = FewShotClassifier(make(), precision="float32").fit(SUPPORT, LABELS)
    (pipeline, weights, _), state = classifier.labeller_.model, classifier.labeller_.state

    def probabilities(frames):
        answers = classify(edits.inductive(pipeline), weights, state, frames)
        return answers.probabilities[:, classifier.labeller_.columns]

    return probabilities, classifier.predict_proba(QUERIES)


class ClassifyTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_it_is_what_predict_gives(self):
        probabilities, expected = fitted(tiny.anyway_model)
        chex.assert_trees_all_close(self.variant(probabilities)(QUERIES), expected, atol=1e-4)


@pytest.mark.parametrize("make", [tiny.anyway_model, tiny.paper_model])
def test_it_exports_for_any_batch_size_and_platform(make):
    probabilities, expected = fitted(make)
    shape = jax.export.symbolic_shape(
        "n, 18, 18, 3" if make is tiny.paper_model else "n, 16, 16, 3"
    )
    export = jax.export.export(jax.jit(probabilities), platforms=("cpu", "cuda", "tpu"))
    exported = jax.export.deserialize(export(jax.ShapeDtypeStruct(shape, np.uint8)).serialize())
    frames = np.stack([load_image(image, shape[1]) for image in QUERIES])
    for count in (1, 4):
        chex.assert_trees_all_close(exported.call(frames[:count]), expected[:count], atol=1e-4)


def test_forward_and_reverse_derivatives_agree():
    probabilities, _ = fitted(tiny.anyway_model)
    frames, direction = np.float32(QUERIES), tiny.normal(0, *QUERIES.shape)

    def first_class(frames):
        return probabilities(frames)[:, 0].sum()

    _, forward = jax.jit(lambda: jax.jvp(first_class, (frames,), (direction,)))()
    tiny.assert_close(forward, np.vdot(jax.jit(jax.grad(first_class))(frames), direction), 1e-3)


def test_shapes_are_checked_at_the_borders():
    pipeline, weights, _ = tiny.anyway_model()
    support = Support({"resnet": {"views": np.zeros((5, 7))}}, np.eye(3))
    with pytest.raises(AssertionError, match="shape_prefix"):
        adapt(pipeline, weights, support, jax.random.key(0))


def test_every_name_at_the_top_level_is_there_and_in_the_manual():
    manual = (tiny.ROOT / "docs/python.md").read_text(encoding="utf-8")
    assert all(getattr(sbmtl_jax, name) and f"`{name}" in manual for name in sbmtl_jax.__all__)
