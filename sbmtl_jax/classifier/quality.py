"""How good to expect a classifier to be: cross-validation on its labelled images."""

import collections
import warnings

import numpy as np

from sbmtl_jax.classifier.answer import Answer
from sbmtl_jax.classifier.labeller import Labeller
from sbmtl_jax.classifier.strangers import Familiarity
from sbmtl_jax.classifier.support import MANY_IMAGES, SupportSet
from sbmtl_jax.evaluation import metrics
from sbmtl_jax.files import shareable
from sbmtl_jax.method.embeddings import without
from sbmtl_jax.progress import progress
from sbmtl_jax.types import TURNED

_FOLDS, _FOLDS_OF_MANY = 5, 3
# If a tenth of the labels go to a random other class, a label is more likely wrong than right once
# another class is 9 times as probable for each class that it could have come from. Past 8 classes,
# a person's slips stay among a few.
_ODDS_FOR_EACH_RIVAL, _MOST_RIVALS = 9, 7


def folds(labels: np.ndarray, groups: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns (kept, held out) rows. No group is on both sides, and a held-out class is kept."""
    from sklearn.model_selection import StratifiedGroupKFold  # Slow, and `predict` needs none.

    groups_by_class = np.bincount(np.unique(np.stack([labels, groups]), axis=1)[0])
    most = _FOLDS_OF_MANY if len(labels) > MANY_IMAGES else _FOLDS
    count = min(most, int(groups_by_class.max()))
    if count < 2:
        return []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # That a class is smaller than the folds.
        splits = list(StratifiedGroupKFold(count).split(labels, labels, groups))
    splits = [(kept, held[np.isin(labels[held], labels[kept])]) for kept, held in splits]
    return [(kept, held) for kept, held in splits if len(held) and len(set(labels[kept])) > 1]


def learn(support: SupportSet) -> tuple[Labeller, dict, float | None]:
    """Also returns the quality report, and the unfamiliarity past which an image is flagged."""
    (quality, familiarity), labeller = _cross_validate(support), support.adapt()
    if familiarity and support.model.pipeline.head.doubts_strangers:
        labeller.state = labeller.state._replace(doubt=familiarity.doubt)
    return labeller, quality, familiarity.threshold if familiarity else None


def _cross_validate(support: SupportSet) -> tuple[dict, Familiarity | None]:
    splits = folds(support.labels, support.groups)
    answers: dict[int, Answer] = {}
    with progress("cross-validating", len(splits)) as advance:
        for kept, held in splits:
            found = support.adapt(kept).answer(without(support.embedding(held), TURNED))
            answers.update(zip(support.rows[held].tolist(), found, strict=True))
            advance(1)
    values = [answer.unfamiliarity for answer in answers.values()]
    return _report(support, answers, len(splits)), Familiarity.of(values) if values else None


def _report(support: SupportSet, answers: dict[int, Answer], fold_count: int) -> dict:
    data, names = support.examples, support.classes
    truths = data.labels[list(answers)]
    guesses = np.array([answer.probabilities.argmax() for answer in answers.values()], int)
    report = metrics.by_class(truths, guesses, names)
    for row, images in zip(report["classes"], np.bincount(data.labels[support.rows]), strict=True):
        row["images"] = int(images)  # With those that no fold could hold out.
    odds = _ODDS_FOR_EACH_RIVAL * min(len(names) - 1, _MOST_RIVALS)
    mislabelled: list[dict] = [
        {
            "name": data.names[index],
            "label": names[truth],
            "suggested": names[guess],
            "confidence": float(answer.probabilities[guess]),
        }
        for (index, answer), truth, guess in zip(answers.items(), truths, guesses, strict=True)
        if answer.probabilities[guess] > max(0.5, odds * answer.probabilities[truth])
    ]
    return {
        **report,
        "folds": fold_count,
        "mislabelled": sorted(mislabelled, key=lambda image: -image["confidence"]),
        "conflicts": [
            {
                "names": [data.names[i] for i in alike],
                "labels": [names[data.labels[i]] for i in alike],
            }
            for alike in support.conflicts
        ],
        "near_copies": _near_copies(support),
    }


def _near_copies(support: SupportSet) -> list[list[str]]:
    """The names in each set of near copies, the largest set first."""
    sets = collections.defaultdict(list)
    for index, number in sorted(zip(support.rows.tolist(), support.copies.tolist(), strict=True)):
        sets[number].append(index)
    exact = [sorted(alike) for alike in support.conflicts]
    near = [alike for alike in sets.values() if len(alike) > 1 and alike not in exact]
    return [
        [support.examples.names[i] for i in alike] for alike in sorted(near, key=len, reverse=True)
    ]


def with_shareable_names(quality: dict) -> dict:
    """The report as it may be saved: an image is known by its file name and its folder's."""

    def short(names: list[str]) -> list[str]:
        return [shareable(name, parts=2) for name in names]

    return quality | {
        "mislabelled": [x | {"name": short([x["name"]])[0]} for x in quality["mislabelled"]],
        "conflicts": [x | {"names": short(x["names"])} for x in quality["conflicts"]],
        "near_copies": list(map(short, quality["near_copies"])),
    }
