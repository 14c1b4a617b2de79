"""Measures what `predict` says of a folder against the truth, as a person labels it in rounds.

python experiments/estimates.py --data=caltech101,dtd,pests,plankton
"""

import collections
from pathlib import Path

import numpy as np
from absl import app, flags
from common import report_errors
from labelling.made_copies import COPIES
from PIL import Image

from sbmtl_jax import FewShotClassifier, load_model
from sbmtl_jax.data.sources import open_images
from sbmtl_jax.evaluation.metrics import interval
from sbmtl_jax.reports.markdown import table

DATA = flags.DEFINE_list("data", None, "The data sets.", required=True)
MODEL = flags.DEFINE_string("model", "base", "The model.")
TRIALS = flags.DEFINE_integer("trials", 2, "For each set.")
CLASSES, IMAGES, ROUNDS, WRONG_SHARE = 8, 32, 4, 0.1


def trial(model, data, rng: np.random.Generator) -> dict[str, dict[str, float]]:
    """A folder of up to 8 classes, under each way of labelling it."""
    classes = rng.permutation(min(len(data.classes), 10))[:CLASSES]
    members = [rng.permutation(np.flatnonzero(data.labels == c)[:45])[:IMAGES] for c in classes]
    folder = [data.images[i] for i in np.concatenate(members)]
    truths = np.arange(len(classes)).repeat(list(map(len, members)))

    def first(count: int) -> list[int]:
        return [i for c in range(len(classes)) for i in np.flatnonzero(truths == c)[:count]]

    def measure(chosen: list[int], images=None, labels=None) -> tuple[dict, np.ndarray]:
        images = images or [folder[i] for i in chosen]
        labels = truths[chosen] if labels is None else labels
        classifier = FewShotClassifier(model).fit(images, labels)
        chances, rest = classifier.predict_proba(folder), np.setdiff1d(range(len(folder)), chosen)
        accuracy = 100 * np.mean(chances.argmax(axis=1)[rest] == truths[rest])
        expected = 100 * chances.max(axis=1)[rest].mean()
        alarms = {image["name"] for image in classifier.quality_["mislabelled"]}
        wrong = {str(folder[i]) for i, y in zip(chosen, labels, strict=True) if y != truths[i]}
        figures = {
            "accuracy": accuracy,
            "expected − accuracy": expected - accuracy,
            "its size": abs(expected - accuracy),
            "cross-validated − accuracy": classifier.quality_["balanced_accuracy"] - accuracy,
            "right labels doubted, %": 100 * len(alarms - wrong) / (len(chosen) - len(wrong)),
            "wrong labels found, %": 100 * len(alarms & wrong) / len(wrong) if wrong else np.nan,
        }
        return figures, rest[chances.max(axis=1)[rest].argsort()]

    rows = {f"{count} random a class": measure(first(count))[0] for count in (2, 5, 10)}
    chosen = first(2)
    for _ in range(ROUNDS):
        chosen += measure(chosen)[1][: len(classes)].tolist()
    rows[f"2, then {ROUNDS} rounds of the least sure"] = measure(chosen)[0]

    chosen = first(10)
    labels, spoilt = truths[chosen], rng.random(len(chosen)) < WRONG_SHARE
    labels[spoilt] = (labels[spoilt] + rng.integers(1, len(classes), spoilt.sum())) % len(classes)
    rows["10 random, a tenth wrong"] = measure(chosen, labels=labels)[0]

    chosen = np.repeat(first(4), 3).tolist()
    for kind in ("saved again", "moved 5%"):
        copies = [COPIES[kind](Image.open(folder[i]).convert("RGB"), rng) for i in chosen]
        rows[f"4 random, each thrice {kind}"] = measure(chosen, copies)[0]
    return rows


def main(_: list[str]) -> None:
    model, values = load_model(MODEL.value), collections.defaultdict(list)
    for spec in DATA.value:
        data = open_images(Path(spec))
        for seed in range(TRIALS.value):
            for row, figures in trial(model, data, np.random.default_rng(seed)).items():
                values[row].append(figures)

    def cell(trials: list[dict], column: str) -> str:
        found = [figures[column] for figures in trials if not np.isnan(figures[column])]
        return f"{np.mean(found):.1f} ± {interval(found):.1f}" if found else ""

    columns = list(next(iter(values.values()))[0])
    rows = [[row, *(cell(trials, column) for column in columns)] for row, trials in values.items()]
    print(table(["labels", *columns], rows))


if __name__ == "__main__":
    app.run(report_errors(main))
