"""Fits the weights that tell near copies from distinct images, and tests them on held-out sets.

python experiments/near_copies.py --data=caltech101,dtd,omniglot,pests,plankton,scenes15

Give sets that have few near copies of their own. The copies are made here.
"""

from pathlib import Path

import numpy as np
from absl import app, flags
from common import report_errors
from labelling.made_copies import COPIES
from PIL import Image
from sklearn.linear_model import LogisticRegression

from sbmtl_jax import load_model
from sbmtl_jax.data.frames import Frames
from sbmtl_jax.data.near_copies import BIAS, WEIGHTS, Likeness
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.data.sources import open_images
from sbmtl_jax.reports.markdown import table
from sbmtl_jax.runtime.cache import Embedder

DATA = flags.DEFINE_list("data", None, "Three or more data sets.", required=True)
CLASSES, IMAGES, COPIED, TRIALS = 4, 20, 4, 48
# The share of distinct images that may be taken for a copy of a neighbour.
FALSE_ALARMS = 0.01
# Distinct images that look alike: tiny ones, and faint ones whose class is their brightness.
LOOKALIKES = {
    "tiny": lambda x, label: x.resize((10, 10), Image.Resampling.BOX),
    "faint": lambda x, label: x.point(lambda level: level // 12 + 70 * label),
}


def describe(embedders, images):
    """Each model's features of the images, and their thumbnails."""
    data = ImageSet(images, np.zeros(len(images), int), ("",), [""] * len(images))
    features = []
    for embedder in embedders:
        frames = Frames(data, embedder.pipeline.frame_size)
        chunks = embedder.embed_many(frames, range(len(images)))
        features.append(np.vstack([np.hstack([x["views"] for x in c.values()]) for c in chunks]))
    return features, np.stack(list(frames.thumbnails.values()))


def pairs(embedders, data, rng):
    """Yields the terms of copies, and of distinct images and their nearest distinct neighbours."""
    chosen = [rng.permutation(np.flatnonzero(data.labels == c))[:IMAGES] for c in range(CLASSES)]
    originals = [Image.open(data.images[i]).convert("RGB") for i in np.concatenate(chosen)]
    rows = np.arange(CLASSES * IMAGES).reshape(CLASSES, IMAGES)
    images, sources, added = list(originals), rows.ravel().tolist(), {}
    for kind, make in (COPIES | LOOKALIKES).items():
        for row in (rows[:, :COPIED] if kind in COPIES else rows).ravel():
            added[kind, row] = len(images)
            images.append(make(originals[row], rng if kind in COPIES else row // IMAGES))
            sources.append(row)
    features, thumbnails = describe(embedders, images)
    for kind in [*COPIES, *LOOKALIKES] * TRIALS:
        part = rows[rng.permutation(CLASSES)[: rng.integers(2, CLASSES + 1)]]
        part = part[:, : rng.choice([1, 2, 4, 10, IMAGES])].ravel()
        made = [added[kind, row] for row in part if (kind, row) in added]
        kept = np.array([*part, *made] if kind in COPIES else made)
        source = np.array(sources)[kept]
        likeness = Likeness(features[rng.integers(2)][kept], thumbnails[kept], source // IMAGES)
        for i, neighbours in likeness.neighbours(rng.permutation(len(kept))[:8]):
            for j in np.flatnonzero(source == source[i]):
                if j != i:
                    yield kind, likeness.terms(i, j)
            distinct = next(j for j in neighbours if source[j] != source[i])
            yield (
                "distinct" + (f", {kind}" if kind in LOOKALIKES else ""),
                likeness.terms(i, distinct),
            )


def fit(terms, copies):
    weights = LogisticRegression().fit(terms, copies).coef_[0]
    return weights, np.quantile(terms[~copies] @ weights, 1 - FALSE_ALARMS)


def main(_: list[str]) -> None:
    embedders = [Embedder(load_model(name)) for name in ("base", "fast")]
    found = [
        (Path(spec).name, kind, terms)
        for spec in DATA.value
        for kind, terms in pairs(embedders, open_images(spec), np.random.default_rng(0))
    ]
    sets, kinds, terms = map(np.array, zip(*found, strict=True))
    copies, flagged = np.isin(kinds, list(COPIES)), np.zeros(len(kinds), bool)
    for name in np.unique(sets):
        weights, bias = fit(terms[sets != name], copies[sets != name])
        flagged[sets == name] = terms[sets == name] @ weights > bias
    both = (flagged, terms @ WEIGHTS > BIAS)
    rows = [
        [kind, (kinds == kind).sum(), *(f"{100 * x[kinds == kind].mean():.1f}" for x in both)]
        for kind in np.unique(kinds)
    ]
    print(table(["pair", "pairs", "% taken for copies: held out", "by the shipped weights"], rows))
    weights, bias = fit(terms, copies)
    print(f"\nWEIGHTS, BIAS = {tuple(weights.round(3).tolist())}, {bias:.2f}")


if __name__ == "__main__":
    app.run(report_errors(main))
