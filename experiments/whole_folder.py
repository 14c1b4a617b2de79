"""What `--transductive` gains from relating a whole folder, against parts of 80 images.

python experiments/whole_folder.py --data=omniglot,plankton,eurosat
"""

import collections
import math
from pathlib import Path

import numpy as np
from absl import app, flags
from common import report_errors
from paired import estimate

from sbmtl_jax import FewShotClassifier, load_model, open_images
from sbmtl_jax.reports.markdown import table

DATA = flags.DEFINE_list("data", None, "The data sets.", required=True)
MODEL = flags.DEFINE_string("model", "base", "The model.")
CLASSES = flags.DEFINE_integer("classes", 30, "At most, of each set.")
IMAGES = flags.DEFINE_integer("images_per_class", 20, "At most.")
TRIALS = flags.DEFINE_integer("trials", 4, "For each set, number of shots and mix.")


def trial(model, data, shots: int, skew: int, rng: np.random.Generator) -> list[float]:
    """The accuracy alone, and the gains in parts and as a whole."""
    classes = rng.permutation(min(CLASSES.value, len(data.classes)))
    members = [rng.permutation(np.flatnonzero(data.labels == c)[: IMAGES.value]) for c in classes]
    sizes = np.geomspace(IMAGES.value - shots, (IMAGES.value - shots) / skew, len(classes)).round()
    support = np.concatenate([x[:shots] for x in members])
    parts = [x[shots:][: int(n)] for x, n in zip(members, sizes, strict=True)]
    queries = rng.permutation(np.concatenate(parts))
    classifier = FewShotClassifier(model).fit(
        [data.images[i] for i in support], data.labels[support]
    )

    def accuracy(count: int, transductive: bool) -> float:
        classifier.set_params(transductive=transductive)
        parts = ([data.images[i] for i in part] for part in np.array_split(queries, count))
        return 100 * np.mean(
            np.concatenate([*map(classifier.predict, parts)]) == data.labels[queries]
        )

    alone = accuracy(1, False)
    return [alone, accuracy(math.ceil(len(queries) / 80), True) - alone, accuracy(1, True) - alone]


def main(_: list[str]) -> None:
    model, rng, found = (
        load_model(MODEL.value),
        np.random.default_rng(0),
        collections.defaultdict(list),
    )
    for spec in DATA.value:
        data = open_images(spec)
        for shots, skew in ((1, 1), (1, 8), (3, 1), (3, 8)):
            trials = np.array([trial(model, data, shots, skew, rng) for _ in range(TRIALS.value)])
            found[shots, f"{skew} to 1"].append(trials)
            print(Path(spec).name, shots, skew, trials.mean(axis=0).round(1), flush=True)
    rows = [
        [*key, *(estimate([x[:, i] for x in sets], "+" if i else "") for i in range(3))]
        for key, sets in found.items()
    ]
    print(table(["shots", "class sizes", "alone", "gain in parts", "gain as a whole"], rows))


if __name__ == "__main__":
    app.run(report_errors(main))
