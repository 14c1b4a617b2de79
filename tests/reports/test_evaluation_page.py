import re

import numpy as np
import pytest

from sbmtl_jax.reports.evaluation_page import write_evaluation_page


@pytest.fixture
def page(tmp_path, make_results, data):
    def write(*arguments, **changes):
        write_evaluation_page(tmp_path / "page.html", make_results(*arguments, **changes), data)
        return (tmp_path / "page.html").read_text(encoding="utf-8")

    return write


def test_shows_the_interval_the_matrix_and_the_mistakes(page):
    mistake = {"name": "a/1.png", "label": "a", "predicted": "b", "confidence": 0.75}
    text = page(
        confusion=[[0, 0, 3], [0, 1, 1], [1, 1, 4]],
        mistakes=[mistake | {"image": 0}, mistake | {"image": 1}],
    )
    assert "80.00% ± 11.32" in text
    assert re.findall(r'class="(hit|miss)"[^>]*>(\d+)', text) == [
        *[("hit", "75"), ("miss", "25"), ("hit", "100")]
    ]
    assert text.count("taken for b, 75%") == 2
    assert (text.count("<img"), text.count("no preview")) == (1, 1)
    assert "reads query labels" not in text


def test_marks_a_run_that_reads_query_labels(page):
    assert "This run reads query labels" in page(reads_query_labels=True)


@pytest.mark.parametrize(
    "accuracies", [[100.0], [0.0, 0.0], [50.0], [0.0, 100.0], list(np.arange(30, 76) / 0.75)]
)
def test_the_histogram_holds_every_episode(page, accuracies):
    text = page(accuracies, psi0=None, psi1=None, seconds_per_episode=None)
    bars = re.findall(r'width:([\d.]+)%;height:[\d.]+%" title="(\d+) episode', text)
    assert sum(int(count) for _, count in bars) == len(accuracies)
    assert all(float(width) > 0 for width, _ in bars)


def test_a_thousand_classes_show_the_most_confused(page):
    confusion = [[i, (i + j) % 1000, 1] for i in range(1000) for j in range(30)] + [[700, 7, 99]]
    text = page(classes=[f"class{i}" for i in range(1000)], confusion=confusion)
    rows = re.findall(r'scope="row" title="(\w+)"', text)
    assert len(rows) == 20 and {"class7", "class700"} <= set(rows)
    assert len(text) < 50_000
