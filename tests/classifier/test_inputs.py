"""What Python programs pass, deep images, and copies."""

import io
import itertools
import multiprocessing

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.base import clone

from sbmtl_jax import FewShotClassifier, InputError
from tests import tiny

LABELS = np.arange(3).repeat(4)
SUPPORT, QUERIES = tiny.images(LABELS), tiny.images(LABELS, 1)


@pytest.fixture(scope="module")
def fitted(anyway_file):
    return FewShotClassifier(anyway_file).fit(SUPPORT, LABELS)


def refilled(images):
    buffer = np.empty_like(images[0])
    for image in images:
        buffer[:] = image
        yield buffer


@pytest.mark.parametrize(
    "convert",
    [refilled, jnp.asarray, lambda x: x.transpose(0, 3, 1, 2) / 255],
    ids=["one buffer", "jax", "channels first"],
)
def test_every_form_of_the_images_gives_the_same_answers(fitted, convert):
    found = clone(fitted).fit(convert(SUPPORT), LABELS).predict_proba(convert(QUERIES))
    np.testing.assert_array_equal(found, fitted.predict_proba(QUERIES))


def test_a_column_of_paths_and_a_column_of_labels(fitted, tmp_path):
    table = pd.DataFrame({"path": [str(tmp_path / f"{i}.png") for i in range(12)], "y": LABELS})
    for path, image in zip(table.path, SUPPORT, strict=True):
        Image.fromarray(image).save(path)
    table = table.sample(frac=1, random_state=0)
    found = clone(fitted).fit(table[["path"]], table[["y"]]).predict_proba(QUERIES)
    np.testing.assert_array_equal(found, fitted.predict_proba(QUERIES))


def test_one_channel_first_image_is_not_three(fitted):
    with pytest.raises(InputError, match=r"give \[X\] for one"):
        fitted.predict(QUERIES[0].transpose(2, 0, 1))
    assert fitted.predict([QUERIES[0].transpose(2, 0, 1)]).tolist() == [0]


def test_a_stream_with_no_end_is_answered_as_it_comes(fitted):
    answers = itertools.islice(fitted.stream(itertools.cycle(QUERIES)), 12)
    assert [answer.probabilities.argmax() for _, answer in answers] == LABELS.tolist()


def test_labelled_images_are_known_again(fitted):
    assert [a.label is not None for _, a in fitted.stream([SUPPORT[3], QUERIES[3]])] == [
        True,
        False,
    ]


def thermal(labels, seed):
    noise = np.random.default_rng(seed).normal(0, 2, (len(labels), 16, 16))
    return list(np.float32(290 + 20 * labels[:, None, None] + noise))


def test_the_window_of_the_labelled_images_is_saved_and_serves_every_query(fitted, tmp_path):
    labels = np.arange(2).repeat(6)
    classifier = clone(fitted).fit(thermal(labels, 0), labels)
    classifier.save(tmp_path / "saved")
    loaded, queries = FewShotClassifier.load(tmp_path / "saved"), thermal(labels, 1)
    assert classifier.quality_["balanced_accuracy"] == 100 and loaded.levels_ == classifier.levels_
    assert [loaded.predict([query])[0] for query in queries] == labels.tolist()


def test_a_classifier_of_8_bit_images_scales_each_deep_query_alone(fitted):
    deep = [QUERIES[0] * np.uint16(257), QUERIES[5] / 255]
    np.testing.assert_array_equal(fitted.predict_proba(deep), fitted.predict_proba(QUERIES[[0, 5]]))


def saved_again(picture, quality):
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "JPEG", quality=quality)
    return file.getvalue()


@pytest.mark.parametrize(
    "copy",
    [lambda x, i: saved_again(x, 95 - 15 * i), lambda x, i: x[i : 60 + i, i : 60 + i]],
    ids=["saved again", "video frames"],
)
def test_near_copies_stay_in_one_fold(hub, copy):
    coarse = np.random.default_rng(0).integers(256, size=(24, 8, 8, 3), dtype=np.uint8)
    pictures = [np.asarray(Image.fromarray(x).resize((64, 64))) for x in coarse]
    images = [copy(picture, i) for picture in pictures[:16] for i in range(3)]
    classifier = FewShotClassifier("fast").fit(images, np.arange(2).repeat(24))
    expected = [[f"X[{3 * picture + i}]" for i in range(3)] for picture in range(16)]
    assert sorted(classifier.quality_["near_copies"]) == sorted(expected)
    assert classifier.quality_["balanced_accuracy"] < 75
    assert classifier.is_unfamiliar([copy(x, 0) for x in pictures[16:]]).mean() < 0.5


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_is_refused_and_does_not_hang(fitted):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def work():
        try:
            sender.send(str(fitted.predict(QUERIES)))
        except InputError as error:
            sender.send(str(error))

    context.Process(target=work, daemon=True).start()
    assert receiver.poll(60) and "spawn" in receiver.recv()
