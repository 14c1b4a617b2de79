"""Fits the chance that an image is of none of the classes, and tests the shipped constants.

python experiments/strangers.py --data=caltech101,dtd,omniglot,pests,plankton,scenes15
"""

import numpy as np
import subsets
from absl import app, flags
from common import report_errors
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from sbmtl_jax import FewShotClassifier, load_model
from sbmtl_jax.classifier.strangers import BIAS, SLOPE
from sbmtl_jax.method import edits
from sbmtl_jax.reports.markdown import table

DATA = flags.DEFINE_list("data", None, "Three or more data sets.", required=True)
KNOWN, IMAGES, SHOTS = 4, 30, (2, 4, 8)
# The shares of a folder that the chance is calibrated for.
SHARES = {"known": 0.97, "another class": 0.02, "another set": 0.01}


def trial(model, data, foreign, shots: int, rng: np.random.Generator) -> list[tuple]:
    """For each query: its kind, its standard unfamiliarity, its plain confidence, and if right."""

    def members(of, label: int) -> list:
        return [of.images[i] for i in rng.permutation(np.flatnonzero(of.labels == label)[:IMAGES])]

    *known, withheld = (members(data, c) for c in rng.permutation(len(data.classes[:6]))[:5])
    support = [x for images in known for x in images[:shots]]
    classifier = FewShotClassifier(model).fit(support, np.arange(KNOWN).repeat(shots))
    state = classifier.labeller_.state
    gain, classifier.labeller_.state = state.doubt[0], state._replace(doubt=None)
    queries = [("known", c, x) for c, images in enumerate(known) for x in images[shots:]]
    queries += [("another class", -1, x) for x in withheld]
    queries += [("another set", -1, x) for x in members(foreign, rng.integers(5))]
    answers = (answer for _, answer in classifier.stream([x for *_, x in queries]))
    return [
        (kind, (u - classifier.threshold_) * gain / SLOPE, chances.max(), chances.argmax() == truth)
        for (kind, truth, _), (chances, u, _) in zip(queries, answers, strict=True)
    ]


def fit(kinds: np.ndarray, z: np.ndarray) -> tuple[float, float]:
    weights = sum((kinds == kind) * x / np.mean(kinds == kind) for kind, x in SHARES.items())
    found = LogisticRegression().fit(z[:, None], kinds != "known", weights)
    return found.coef_.item(), found.intercept_.item()


def main(_: list[str]) -> None:
    model, rng = load_model("base"), np.random.default_rng(0)
    model = model._replace(pipeline=edits.with_branches(model.pipeline, "probe"))
    opened = [subsets.opened(spec) for spec in DATA.value]
    found = [
        row
        for i in range(len(opened))
        for n, shots in enumerate(SHOTS)
        for row in trial(model, opened[i], opened[i - 1 - n % (len(opened) - 1)], shots, rng)
    ]
    kinds, z, plain, right = map(np.array, zip(*found, strict=True))
    doubted = plain + expit(SLOPE * z + BIAS) * (1 / KNOWN - plain)
    rows = [
        [kind, f"{(at := kinds == kind).sum():,}", f"{100 * right[at].mean():.1f}"]
        + [f"{100 * np.mean(x[at]):.1f}" for x in (plain, doubted, plain > 0.95, doubted > 0.95)]
        for kind in SHARES
    ]
    header = ["images", "count", "right", "confidence before", "after", "over 0.95 before", "after"]
    print(table(header, rows))
    print("\nSLOPE, BIAS = {:.2f}, {:.2f}".format(*fit(kinds, z)))


if __name__ == "__main__":
    app.run(report_errors(main))
