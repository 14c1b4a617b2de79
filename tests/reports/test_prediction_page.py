import pickle
import re

import pytest

from sbmtl_jax.data.images.levels import Levels
from sbmtl_jax.reports import pages
from sbmtl_jax.reports.prediction_page import PredictionPage

QUALITY = {
    "balanced_accuracy": 87.5,
    "folds": 4,
    "classes": [
        {"name": "cat", "images": 4, "recall": 100.0, "precision": 80.0},
        {"name": "elk", "images": 1, "recall": None, "precision": None},
        {"name": "emu", "images": 1, "recall": None, "precision": None},
        {"name": "dog", "images": 4, "recall": 75.0, "precision": 100.0},
    ],
    "mislabelled": [{"name": "dog/7.jpg", "label": "dog", "suggested": "cat", "confidence": 0.9}],
    "conflicts": [{"names": ["cat/1.jpg", "dog/1.jpg"], "labels": ["cat", "dog"]}],
    "near_copies": [["cat/2.jpg", "cat/2 copy.jpg"]],
}


@pytest.fixture
def written(tmp_path):
    def write(page, quality=None):
        page.write(tmp_path / "page.html", quality)
        return (tmp_path / "page.html").read_text(encoding="utf-8")

    return write


def filled(photo, order):
    page = PredictionPage(["cat", "dog", "elk"], "small", transductive=False)
    for i in order:
        page.add(photo, f"{i}.jpg", "dog" if i % 4 else "cat", i / 100, i % 50, i % 50 == 49)
    return page


def test_the_least_sure_and_the_most_unfamiliar_come_first(photo, written):
    text = written(filled(photo, range(100)))
    names = re.findall(r"<small>(\d+)\.jpg", text)
    assert names[:24] == [str(i) for i in range(24)]
    assert names[24:28] == ["99", "49", "98", "48"]
    assert len(names) == 24 + 24 + 8 + 8
    for part in ("100 images labelled", "75 images", "25 images", "1 class with no image"):
        assert part in text
    assert "<b>2</b><span>unlike anything labelled" in text


def test_the_order_of_the_images_does_not_matter(photo, written):
    assert written(filled(photo, range(100))) == written(filled(photo, reversed(range(100))))


def test_shows_quality_with_the_weakest_class_first(photo, written):
    text = written(filled(photo, []), QUALITY)
    assert re.findall(r"<tr><td>(\w+)</td>", text) == ["dog", "cat", "elk", "emu"]
    for part in ("87.5%", "4-fold", "dog/7.jpg", "cat/1.jpg · dog/1.jpg", "cat/2 copy.jpg"):
        assert part in text
    assert "too few" in written(filled(photo, []), QUALITY | {"balanced_accuracy": None})


def test_files_that_are_unreadable_or_gone_do_not_fail_the_page(photo, written):
    page = filled(photo, [1])
    photo.unlink()
    for i in range(150):
        page.add_unreadable(f"bad\udcff{i}.jpg", "it is damaged")
    text = written(page)
    for part in ("no preview", "150 unreadable files", "it is damaged", "And 50 more"):
        assert part in text


@pytest.mark.parametrize("count", [30, 1000])
def test_stays_small_and_decodes_only_what_it_shows(tmp_path, photo, written, monkeypatch, count):
    encoded = {
        size: pages.thumbnails([photo], Levels(), size)[0] for size in (48, pages.THUMBNAIL_SIZE)
    }
    decoded = []
    monkeypatch.setattr(pages, "_thumbnail", lambda p, size, _: decoded.append(p) or encoded[size])
    classes = [f"a class with quite a long name, number {i}" for i in range(count)]
    page = PredictionPage(classes, "small", transductive=True)
    for i in range(100_000):
        page.add(f"folder/{i}.jpg", f"folder/{i}.jpg", classes[i % count], i % 997 / 997, i, False)
    kept = [top._heap for top in (page._least_sure, page._most_unfamiliar, *page._samples.values())]
    assert len(pickle.dumps(kept)) < 1_000_000
    rows = [QUALITY["classes"][0] | {"name": name} for name in classes]
    text = written(page, QUALITY | {"classes": rows, "mislabelled": QUALITY["mislabelled"] * 9000})
    assert len(text.encode()) < 2_000_000
    assert len(decoded) <= text.count("<img") == 48 + max(count, 240)
