import pickle

import numpy as np
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

from sbmtl_jax import FewShotClassifier, InputError
from sbmtl_jax.classifier import support
from sbmtl_jax.classifier.examples import Examples
from sbmtl_jax.classifier.quality import folds
from sbmtl_jax.data.frames import Frames, digest
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.method import edits
from sbmtl_jax.runtime.devices import Compiled
from tests import tiny

LABELS = np.arange(3).repeat([7, 5, 4])
SUPPORT = tiny.images(LABELS)
QUERY_LABELS = np.arange(100) % 3
QUERIES = tiny.images(QUERY_LABELS, 1, noise=50)


@pytest.fixture(scope="module")
def fitted(anyway_file):
    return FewShotClassifier(anyway_file).fit(SUPPORT, LABELS)


def test_it_learns_and_keeps_the_type_of_the_labels(fitted):
    predicted = fitted.predict(QUERIES)
    assert predicted.dtype.kind == "i" and np.mean(predicted == QUERY_LABELS) > 0.9
    np.testing.assert_allclose(fitted.predict_proba(QUERIES).sum(axis=1), 1)
    assert fitted.predict_proba([]).shape == (0, 3)


def test_paths_pillow_images_and_arrays_give_the_same_answer(fitted, tmp_path):
    image = Image.fromarray(QUERIES[0])
    image.save(tmp_path / "a.png")
    rows = fitted.predict_proba([QUERIES[0], image, tmp_path / "a.png", str(tmp_path / "a.png")])
    assert (rows == rows[0]).all()


def test_names_and_order_of_classes_and_images_change_nothing(fitted):
    order = np.random.default_rng(0).permutation(len(LABELS))
    names = np.array(["zebra", "007", "é, x"])
    renamed = clone(fitted).fit(SUPPORT[order], names[LABELS[order]])
    assert list(renamed.classes_) == ["007", "zebra", "é, x"]
    np.testing.assert_allclose(
        renamed.predict_proba(QUERIES)[:, [1, 0, 2]], fitted.predict_proba(QUERIES), atol=1e-12
    )
    assert renamed.threshold_ == fitted.threshold_


def test_an_image_gets_the_same_answer_alone_as_in_a_folder(fitted):
    tiny.assert_close(
        fitted.predict_proba(QUERIES[37:38]), fitted.predict_proba(QUERIES)[37:38], 1e-6
    )


def test_transductive_answers_depend_on_the_set_and_not_on_its_order(fitted):
    together = pickle.loads(pickle.dumps(fitted)).set_params(transductive=True)
    order = np.random.default_rng(0).integers(100, size=50).tolist() + list(range(99, -1, -1))
    expected = together.predict_proba(QUERIES)
    np.testing.assert_array_equal(together.predict_proba(QUERIES[order]), expected[order])
    assert np.abs(expected - fitted.predict_proba(QUERIES)).max() > 0.01


def test_a_saved_classifier_predicts_the_same(fitted, tmp_path):
    fitted.save(tmp_path / "saved")
    loaded = FewShotClassifier.load(tmp_path / "saved")
    np.testing.assert_array_equal(loaded.predict_proba(QUERIES), fitted.predict_proba(QUERIES))
    np.testing.assert_array_equal(loaded.classes_, fitted.classes_)
    assert (loaded.quality_, loaded.threshold_) == (fitted.quality_, fitted.threshold_)


def test_cross_val_score_works_and_new_sizes_need_no_new_compilation(fitted):
    fitted.predict(QUERIES)
    before, labels = Compiled.count, np.arange(5).repeat(6)
    assert cross_val_score(fitted, tiny.images(labels), labels, cv=3).mean() > 0.8
    assert Compiled.count == before


def test_quality_finds_a_wrong_label_and_an_image_in_two_classes(fitted):
    labels = np.arange(3).repeat(9)
    images = tiny.images(labels, noise=15)
    labels[0] = 1
    quality = clone(fitted).fit([*images, images[20]], [*labels, 0]).quality_
    assert "X[0]" in [image["name"] for image in quality["mislabelled"]]
    assert {image["name"] for image in quality["mislabelled"]} <= {"X[0]", "X[27]"}
    assert quality["conflicts"] == [{"names": ["X[27]", "X[20]"], "labels": ["0", "2"]}]
    assert quality["classes"][1]["recall"] == 90 and 85 < quality["balanced_accuracy"] < 100


def test_a_withheld_class_is_flagged_and_known_ones_seldom_are(fitted):
    assert fitted.is_unfamiliar(tiny.images(range(10, 40))).mean() > 0.7
    assert fitted.is_unfamiliar(tiny.images(QUERY_LABELS, 2)).mean() < 0.2


def test_an_image_far_out_in_a_classs_own_direction_is_unfamiliar(fitted):
    labeller = fitted.labeller_
    near = labeller.embedder([digest(SUPPORT[0])], lambda _: SUPPORT[:1])
    mean = np.asarray(labeller.state.branches["resnet_probe"].mean)
    far = {"resnet": {**near["resnet"], "views": mean + 4 * (near["resnet"]["views"] - mean)}}
    flags = [fitted.past_threshold(labeller.answer(x)[0]) for x in (near, far)]
    assert flags == [False, True]


def test_folds_of_many_images_learn_from_their_kept_rows_alone(fitted, monkeypatch):
    labels = np.arange(40) % 4
    data = ImageSet(list(tiny.images(labels, noise=60)), labels, tuple("abcd"), list("x" * 40))
    model = fitted.labeller_.model
    probe_alone = model._replace(pipeline=edits.with_branches(model.pipeline, "resnet_probe"))
    embedder = fitted.labeller_.embedder
    examples = Examples.of(Frames(data, tiny.SIZE), embedder)
    rows = support.SupportSet(probe_alone, embedder, examples, data.classes, 0)

    def probabilities():
        answers = rows.adapt(np.arange(12, 40)).answer(rows.embedding(np.arange(12)))
        return np.array([answer.probabilities for answer in answers])

    padded = probabilities()
    monkeypatch.setattr(support, "MANY_IMAGES", 10)
    tiny.assert_close(probabilities(), padded, 1e-3)


def test_one_shot_works_and_claims_no_quality(fitted):
    one = clone(fitted).fit(SUPPORT[[0, 7, 12]], [0, 1, 2])
    assert one.score(QUERIES, QUERY_LABELS) > 0.7
    assert one.quality_["balanced_accuracy"] is None and not one.is_unfamiliar(QUERIES).any()


@pytest.mark.parametrize("seed", range(5))
def test_no_group_is_on_both_sides_of_a_fold(seed):
    rng = np.random.default_rng(seed)
    labels, groups = rng.integers(4, size=60), rng.integers(15, size=60)
    splits = folds(labels, groups)
    assert sorted(np.concatenate([held for _, held in splits])) == list(range(60))
    assert not any(set(groups[kept]) & set(groups[held]) for kept, held in splits)


def test_groups_keep_copies_of_one_subject_from_flattering_the_estimate(fitted, monkeypatch):
    monkeypatch.setattr(support.Likeness, "are_copies", lambda *_: False)
    subjects = np.arange(10).repeat(3)
    images, labels = tiny.images(subjects, noise=5), subjects % 2
    assert clone(fitted).fit(images, labels).quality_["balanced_accuracy"] > 95
    assert clone(fitted).fit(images, labels, groups=subjects).quality_["balanced_accuracy"] < 85


def test_the_papers_model_labels_each_image_alone_unless_trained_on_label_groups():
    model = tiny.paper_model()
    classifier = FewShotClassifier(model, transductive=True).fit(SUPPORT, LABELS)
    tiny.assert_close(classifier.predict_proba(QUERIES[:1]), classifier.predict_proba(QUERIES)[:1])
    with pytest.raises(InputError, match="by_label"):
        FewShotClassifier(model._replace(training={"grouping": "by_label"})).fit(SUPPORT, LABELS)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (SUPPORT, LABELS[:3], "16 images and y has 3"),
        (SUPPORT, 0 * LABELS, "only one class"),
        (SUPPORT[:2], ["a", None], "none missing"),
        (SUPPORT[:2], [1.0, np.nan], "none missing"),
        (SUPPORT[0], LABELS, r"give \[X\]"),
        ([SUPPORT[0], b"junk"], [0, 1], r"Cannot read X\[1\]"),
        (["missing"] * 1001, range(1001), "1,001 classes and the limit is 1,000"),
        (["missing"] * 10_002, [0, 1] * 5001, "10,002 labelled images"),
    ],
)
def test_bad_input_names_its_cause(fitted, images, labels, message):
    with pytest.raises(InputError, match=message):
        clone(fitted).fit(images, labels)


def test_predicting_before_fitting_is_refused():
    with pytest.raises(NotFittedError):
        FewShotClassifier().predict(QUERIES)
