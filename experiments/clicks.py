"""A simulated person labels folders from nothing, through the engine of `sbmtl label`.

python experiments/clicks.py --data=grocery,sketches,spectrograms,eurosat,flowers
"""

import collections
from pathlib import Path

import numpy as np
import subsets
from absl import app, flags
from common import report_errors
from paired import estimate
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from sbmtl_jax import FewShotClassifier
from sbmtl_jax.classifier.audit import Audit
from sbmtl_jax.data.images.levels import Levels
from sbmtl_jax.labelling.catalogue import Catalogue
from sbmtl_jax.labelling.folder_map import FolderMap
from sbmtl_jax.labelling.guesses import Guesser
from sbmtl_jax.labelling.ledger import Mark
from sbmtl_jax.labelling.standing import Standing
from sbmtl_jax.reports.markdown import table

DATA = flags.DEFINE_list("data", None, "The data sets.", required=True)
TRIALS = flags.DEFINE_integer("trials", 6, "Folders of each kind from each set.")
CLASSES, IMAGES, LABELS_A_CLASS, AUDITED, AUDITS = 10, 40, 3, 70, 20


class Folder:
    def __init__(self, model, data, sizes: np.ndarray, rng: np.random.Generator) -> None:
        classes = rng.permutation(len(sizes))
        members = (rng.permutation(np.flatnonzero(data.labels == c)[:IMAGES]) for c in classes)
        images = rng.permutation([i for x, n in zip(members, sizes, strict=True) for i in x[:n]])
        self.catalogue, self.ways = Catalogue(model, Levels()), len(sizes)
        rows = list(self.catalogue.read(data.images[i] for i in images))
        self.paths = {row: data.images[i] for row, i in zip(rows, images, strict=True)}
        self.truths = np.zeros(len(self.catalogue), int)
        self.truths[rows], self.smallest = data.labels[images], classes[-1]
        self.map = FolderMap(self.catalogue)

    def suggested(self):
        """Yields rows one at a time, each after the last one's label."""
        marks, present = {}, np.ones(len(self.map), bool)
        while rows := Standing(self.map, present, marks).suggestions(1, []):
            marks[rows[0]] = Mark(str(self.truths[rows[0]]))
            yield rows[0]

    def guess(self, rows: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Whether each other image is right, and its confidence."""
        labels, others = {x: str(self.truths[x]) for x in rows}, self.others(rows)
        guesses = Guesser(self.catalogue)(labels, self.paths, len(self.map))
        right = np.array(guesses.classes, int)[guesses.best] == self.truths
        return right[others], guesses.confidence[others]

    def others(self, rows: list[int]) -> np.ndarray:
        return np.setdiff1d(range(len(self.map)), rows)

    def by_margin(self) -> np.ndarray:
        """The rival: a random round, and then rounds of the smallest margins."""
        (encoder,), rows = self.catalogue.model.pipeline.encoders, list(range(self.ways))
        x = 20 * normalize(encoder.final(self.catalogue.embedding(self.others([]))[encoder.name]))
        while True:
            others = self.others(rows)
            if len(set(self.truths[rows])) < 2:
                rows.append(others[0])
                continue
            regression = LogisticRegression(max_iter=500).fit(x[rows], self.truths[rows])
            if not (left := min(self.ways, LABELS_A_CLASS * self.ways - len(rows))):
                return regression.predict(x[others]) == self.truths[others]
            second, best = np.sort(regression.predict_proba(x[others]))[:, -2:].T
            rows += others[np.argsort(best - second)[:left]].tolist()


def errors(folder: Folder, audits: dict, rng: np.random.Generator) -> dict[str, float]:
    count, suggested = LABELS_A_CLASS * folder.ways, folder.suggested()
    right, confidence = folder.guess([next(suggested) for _ in range(count)])
    for _ in range(AUDITS if len(right) > 1.5 * AUDITED else 0):
        checked, rest = np.split(rng.permutation(len(right)), [AUDITED])
        audit = Audit(confidence[checked], right[checked], confidence[rest])
        low, high = audit.errors()
        audits["the interval holds"].append(low <= (~right[rest]).sum() <= high)
        for precision in (0.8, 0.9):
            kept = right[rest][audit.others >= audit.threshold(precision)]
            audits[f"{precision}: images accepted"].append(len(kept) / len(rest))
            audits[f"{precision}: kept to"].append(not len(kept) or kept.mean() >= precision)
            if len(kept):
                audits[f"{precision}: kept to, if any passed"].append(kept.mean() >= precision)
    found = {"ours": right, "random": folder.guess(list(range(count)))[0]}
    found["regression"] = folder.by_margin()
    audits["expected − true share of errors"].append(right.mean() - confidence.mean())
    return {name: 100 * (~x).sum() / len(folder.map) for name, x in found.items()}


def labels_until_the_rare_class(folder: Folder) -> dict[str, float]:
    rare = folder.truths == folder.smallest
    found = next(n for n, row in enumerate(folder.suggested(), 1) if rare[row])
    return {"ours": found, "random": (len(rare) + 1) / (rare.sum() + 1)}


def main(_: list[str]) -> None:
    model, rng = FewShotClassifier().chosen_model(), np.random.default_rng(0)
    found = collections.defaultdict(lambda: collections.defaultdict(list))
    audits = collections.defaultdict(list)
    for spec in DATA.value:
        data = subsets.opened(spec)
        ways = min(CLASSES, len(data.classes))
        kinds = {
            "balanced, % wrong": np.full(ways, 32),
            "8 to 1, % wrong": np.geomspace(IMAGES, IMAGES / 8, ways).round().astype(int),
            "labels until 2%": np.r_[[IMAGES] * (ways - 1), round(IMAGES * (ways - 1) / 49)],
        }
        for kind, sizes in [*kinds.items()] * TRIALS.value:
            folder = Folder(model, data, sizes, rng)
            rare = kind.startswith("labels")
            figures = labels_until_the_rare_class(folder) if rare else errors(folder, audits, rng)
            for method, figure in figures.items():
                found[kind, method][Path(spec).name].append(figure)
    rows = []
    for (kind, method), by_set in found.items():
        values, ours = list(map(np.array, by_set.values())), [*found[kind, "ours"].values()]
        ratio = "" if method == "ours" else f"{np.mean(ours) / np.mean(values):.2f}"
        rows.append([kind, method, *(f"{x.mean():.1f}" for x in values), estimate(values), ratio])
    print(table(["folders", "method", *by_set, "mean", "ours ÷ it"], rows), end="\n\n")
    rows = [[name, len(x), f"{100 * np.mean(x):.1f}"] for name, x in sorted(audits.items())]
    print(table([f"audits of {AUDITED}", "trials", "%"], rows))


if __name__ == "__main__":
    app.run(report_errors(main))
