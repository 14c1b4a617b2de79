"""Both pages, with awkward names, as headless Chromium lays them out."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from sbmtl_jax.reports.evaluation_page import write_evaluation_page
from sbmtl_jax.reports.prediction_page import PredictionPage

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")

MARKUP = '"><u>{{7*7}}</u> & é猫'
CLASSES = [MARKUP, "long" * 60, *(f"class {i}" for i in range(36))]
# The pages have no script, so one in a parent page measures them, in frames of each width.
MEASURE = """<script>onload = () => {
  const found = [...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument, images = [...page.images];
    return {
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      images: images.length,
      broken: images.filter(image => !image.naturalWidth).length,
      foreign: page.querySelectorAll("u, script, link, img:not([src^='data:'])").length,
      text: page.body.innerText,
      background: frame.contentWindow.getComputedStyle(page.body).backgroundColor,
    };
  });
  document.body.textContent = JSON.stringify(found);
}</script>"""


def measure(folder, pages):
    frames = [
        f'<iframe src="{page}" style="width:{width}px;color-scheme:{scheme}"></iframe>'
        for page in pages
        for width, scheme in ((340, "dark"), (1200, "light"))
    ]
    (folder / "frames.html").write_text(f"<!doctype html>{MEASURE}<body>{''.join(frames)}")
    command = [
        *(CHROMIUM, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
        *(f"--user-data-dir={folder / 'profile'}", "--allow-file-access-from-files"),
        *("--dump-dom", (folder / "frames.html").as_uri()),
    ]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120)
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom.stdout, re.S)[1]))


def test_pages_fit_a_phone_show_names_as_text_and_follow_the_theme(
    tmp_path, make_results, data, photo
):
    names = {"name": MARKUP, "label": CLASSES[1], "confidence": 0.5}
    results = make_results(
        name=MARKUP,
        label=MARKUP,
        model=CLASSES[1],
        classes=CLASSES,
        confusion=[[i, j, 1 + 50 * (i == j)] for i in range(38) for j in range(38)],
        mistakes=[names | {"image": 0, "predicted": MARKUP}],
    )
    write_evaluation_page(tmp_path / "evaluation.html", results, data)
    quality = {
        "balanced_accuracy": 50.0,
        "folds": 2,
        "classes": [{"name": n, "images": 2, "recall": 50.0, "precision": None} for n in CLASSES],
        "mislabelled": [names | {"suggested": MARKUP}],
        "conflicts": [{"names": CLASSES, "labels": CLASSES}],
        "near_copies": [CLASSES],
    }
    for file, classes in (("few", CLASSES[:3]), ("many", [*CLASSES, *map(str, range(250))])):
        page = PredictionPage(classes, MARKUP, transductive=False)
        for label in classes[:-1]:
            page.add(photo, label, label, 0.5, 1.0, True)
        page.add_unreadable(MARKUP, MARKUP)
        page.write(tmp_path / f"{file}.html", quality)

    found = measure(tmp_path, ["evaluation.html", "few.html", "many.html"])
    for page in found:
        assert (page["overflow"], page["broken"], page["foreign"]) == (0, 0, 0)
        assert page["images"] and MARKUP in page["text"]
    assert found[0]["background"] != found[1]["background"]
