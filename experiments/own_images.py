"""Measures FewShotClassifier on the folders that users bring: lopsided ones, and new classes.

python experiments/own_images.py --data=eurosat,cropdisease,isic,flowers
"""

from pathlib import Path

import numpy as np
from absl import app, flags
from common import report_errors
from sklearn.metrics import roc_auc_score

from sbmtl_jax import FewShotClassifier, load_model
from sbmtl_jax.data.sources import open_images
from sbmtl_jax.evaluation.metrics import interval
from sbmtl_jax.reports.markdown import table

DATA = flags.DEFINE_list("data", None, "Two or more data sets.", required=True)
MODEL = flags.DEFINE_string("model", "base", "The model.")
TRIALS = flags.DEFINE_integer("trials", 6, "For each set.")
KNOWN, SHOTS, QUERIES, MOST = 4, 8, 60, 300


def trial(model, data, foreign, rng: np.random.Generator) -> dict[str, float]:
    """Labels four classes and withholds a fifth. All figures are in percent."""
    *known, withheld = (
        [data.images[i] for i in rng.permutation(np.flatnonzero(data.labels == c))]
        for c in rng.choice(len(data.classes), KNOWN + 1, replace=False)
    )
    queries = [x for images in known for x in images[SHOTS : SHOTS + QUERIES]]
    labels = np.arange(KNOWN).repeat(QUERIES)

    def fit(shots: list[int]) -> FewShotClassifier:
        parts = [images[:n] for images, n in zip(known, shots, strict=True)]
        y = np.arange(KNOWN).repeat(list(map(len, parts)))
        return FewShotClassifier(model).fit([x for part in parts for x in part], y)

    even, lopsided = fit([SHOTS] * KNOWN), fit([MOST] + [SHOTS] * (KNOWN - 1))
    single, lone = fit([1] * KNOWN), fit([1] + [SHOTS] * (KNOWN - 1))
    answers = [answer for _, answer in even.stream(queries + withheld[:QUERIES])]
    flagged = np.array([even.past_threshold(answer) for answer in answers])
    is_new = np.arange(len(answers)) >= len(queries)
    right = np.array([answer.probabilities.argmax() for answer in answers])[~is_new] == labels
    strangers = [foreign.images[i] for i in rng.choice(len(foreign), QUERIES, replace=False)]
    strangers_flagged = even.is_unfamiliar(strangers).mean()
    small = labels > 0
    even.set_params(transductive=True)

    def recall(classifier: FewShotClassifier, rows: np.ndarray) -> float:
        return classifier.score([queries[i] for i in np.arange(len(labels))[rows]], labels[rows])

    def gain(rows: np.ndarray) -> float:
        return recall(even, rows) - right[rows].mean()

    def folder(main: int, strays: int) -> np.ndarray:
        return np.append(
            np.flatnonzero(labels == main),
            rng.choice(np.flatnonzero(labels != main), strays, replace=False),
        )

    figures = {
        "accuracy": right.mean(),
        "estimate − accuracy": even.quality_["balanced_accuracy"] / 100 - right.mean(),
        "withheld class flagged": flagged[is_new].mean(),
        "another set's images flagged": strangers_flagged,
        "known classes flagged": flagged[~is_new].mean(),
        "AUROC": roc_auc_score(is_new, [answer.unfamiliarity for answer in answers]),
        "recall of 8 beside 300, less beside 8": recall(lopsided, small) - right[small].mean(),
        "recall of 1 beside 8, less beside 1": recall(lone, ~small) - recall(single, ~small),
        "transductive gain, one class": np.mean([gain(folder(c, 0)) for c in range(KNOWN)]),
        "transductive gain, 90% one class": np.mean([gain(folder(c, 7)) for c in range(KNOWN)]),
    }
    return {name: 100 * value for name, value in figures.items()}


def main(_: list[str]) -> None:
    model, columns = load_model(MODEL.value), {}
    sets = [open_images(spec) for spec in DATA.value]
    for spec, data, foreign in zip(DATA.value, sets, [*sets[1:], sets[0]], strict=True):
        rngs = map(np.random.default_rng, range(TRIALS.value))
        trials = [trial(model, data, foreign, rng) for rng in rngs]
        values = {name: [found[name] for found in trials] for name in trials[0]}
        columns[Path(spec).name] = [
            f"{np.mean(x):.1f} ± {interval(x):.1f}" for x in values.values()
        ]
    print(table(["", *columns], list(zip(values, *columns.values(), strict=True))))


if __name__ == "__main__":
    app.run(report_errors(main))
