"""A researcher's own parts are held to the same promises as those built in."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sbmtl_jax import FewShotClassifier, InputError, load_model
from sbmtl_jax.config import EpisodeConfig, EvaluateConfig
from sbmtl_jax.data.sources import open_images
from sbmtl_jax.evaluation.evaluate import evaluate
from sbmtl_jax.method import edits
from sbmtl_jax.method import pipeline as steps
from sbmtl_jax.method.baselines.protonet import Prototypes
from sbmtl_jax.method.parts import Encoder
from sbmtl_jax.method.softmax_sum import SoftmaxSum
from sbmtl_jax.types import Normalization, Support
from tests import tiny

LABELS = np.arange(3).repeat(2)
SUPPORT, QUERIES = tiny.images(LABELS), tiny.images(LABELS, 1)
CONFIG = EvaluateConfig(episode=EpisodeConfig(3, 2, 4), episodes=2)
GAIN = 0.05


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pixels(Encoder):
    def init(self, key):
        return {"params": {"scale": jnp.ones(())}}

    def embed(self, params, statistics, images):
        return {"views": GAIN * params["scale"] * images.reshape(len(images), -1)}, {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Centred(Prototypes):
    def score(self, state, queries, query_mask):
        return super().score(state, jax.tree.map(lambda x: x - x.mean(axis=0), queries), query_mask)


def own_model(branch=Prototypes):
    pipeline = steps.Pipeline(
        (branch(name="only", encoders=(Pixels(name="pixels"),)),), SoftmaxSum(), tiny.SIZE
    )
    return steps.Model(pipeline, steps.init_weights(pipeline, 3, jax.random.key(0)), {})


def fine_tuned_under_stored_statistics():
    model = tiny.paper_model()
    pipeline = edits.each_branch(model.pipeline, lambda branch: branch.under(Normalization.EPISODE))
    return model._replace(pipeline=dataclasses.replace(pipeline, statistics="stored"))


@pytest.mark.parametrize("make", [lambda: own_model(Centred), fine_tuned_under_stored_statistics])
def test_an_inductive_model_never_reads_the_other_queries(make):
    model = make()

    def change_from_other_queries(pipeline):
        @jax.jit
        def first(queries):
            labelled, asked, _ = steps.embed_episode(pipeline, model.weights, SUPPORT, queries)
            support = Support(labelled, jnp.eye(3)[LABELS])
            state = steps.adapt(pipeline, model.weights, support, jax.random.key(0))
            return steps.score(pipeline, model.weights, state, asked)[0]

        return np.abs(first(QUERIES) - first(QUERIES[[0] * 6])).max()

    assert change_from_other_queries(model.pipeline) > 1e-2
    assert change_from_other_queries(edits.inductive(model.pipeline)) < 1e-6


def test_a_classifier_gives_an_own_branch_one_image_at_a_time():
    classifier = FewShotClassifier(own_model(Centred)).fit(SUPPORT, LABELS)
    alone, in_company = classifier.predict_proba(QUERIES[:1]), classifier.predict_proba(QUERIES)
    np.testing.assert_allclose(alone, in_company[:1], atol=1e-6)


def test_edited_code_gets_no_old_features_or_results(folder, tmp_path, monkeypatch):
    def confidence():
        return FewShotClassifier(own_model()).fit(SUPPORT, LABELS).predict_proba(QUERIES).max()

    before = confidence()
    evaluate(CONFIG, open_images(folder), own_model(), tmp_path)
    monkeypatch.setitem(globals(), "GAIN", 0)
    assert before > 0.6 and confidence() == pytest.approx(1 / 3)
    with pytest.raises(InputError, match="whose code is"):
        evaluate(CONFIG, open_images(folder), own_model(), tmp_path)


def test_a_file_never_chooses_the_code_for_a_part(tmp_path):
    path = tiny.saved(own_model(), tmp_path)
    with pytest.raises(InputError, match=r"parts=\[Pixels\]"):
        load_model(path)
    assert load_model(path, parts=[Pixels]).pipeline == own_model().pipeline
