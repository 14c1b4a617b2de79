"""The full tables behind docs/accuracy.md, from what accuracy.py measured."""

import collections
import contextlib
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from paired import cells, gains

from sbmtl_jax.reports.markdown import table

MIXES = {
    "balanced": {},
    "alpha2": {"query_mix": "dirichlet"},
    "alpha03": {"query_mix": "dirichlet", "dirichlet_alpha": 0.3},
    "one_class": {"query_mix": "one_class"},
    "single": {"query_mix": "single"},
}
TARGETS = ("eurosat", "cropdisease", "isic", "chestx")
_MODELS = ("large", "base", "small", "fast")
_BASELINES = {
    "large.logistic": "logistic regression on DINOv2-base and SigLIP 2",
    "base.logistic": "logistic regression on DINOv2-small",
}
_PREFACE = """# Accuracy of the shipped models

Written by `experiments/accuracy.py`. Percent, with 95% intervals. On subsets and with pretrained
encoders, so not the paper's protocol: [the method](../../../docs/accuracy.md) gives the episodes,
data and encoders."""
Row = Callable[[], list[str]]


def read(folder: Path, *parts: str) -> dict[str, dict]:
    """For each set, its rows by "shots.mix.row"."""
    sets = collections.defaultdict(dict)
    for part in parts:
        for path in sorted(folder.glob(f"{part}.*.json")):
            sets[path.name.split(".")[1]] |= json.loads(path.read_bytes())
    return dict(sorted(sets.items()))


def accuracies(sets: dict, key: str) -> list[np.ndarray]:
    return [np.array(rows[key]["accuracies"]) for rows in sets.values()]


def _table(sets: dict, rows: dict[str, Row]) -> str:
    lines = []
    for title, row in rows.items():
        with contextlib.suppress(KeyError):  # It was not measured on every set.
            lines.append([title, *row()])
    return table(["", *sets, "mean"], lines)


def _of(sets: dict, key: str) -> Row:
    return lambda: cells(accuracies(sets, key))


def _gain(sets: dict, at: str, better: str, worse: str) -> Row:
    return lambda: cells(gains(accuracies(sets, at + better), accuracies(sets, at + worse)), "+")


def _calibration(sets: dict, key: str) -> Row:
    def row() -> list[str]:
        errors = [rows[key]["calibration_error"] for rows in sets.values()]
        return [f"{x:.3f}" for x in (*errors, np.mean(errors))]

    return row


def _for_users(sets: dict, shots: int) -> str:
    at, titles = f"{shots}.balanced.", {f"{name}.inductive": f"`{name}`" for name in _MODELS}
    pairs = {
        "`large` − the first regression": ("large.inductive", "large.logistic"),
        "`base` − the first regression": ("base.inductive", "large.logistic"),
        "the hand-set probe − the second": ("hand_set", "base.logistic"),
        "then the learned prior": ("upright", "hand_set"),
        "then turned copies": ("base.probe" if shots > 5 else "base.inductive", "upright"),
        "then adapters": ("base.inductive", "base.probe"),
        "adapters in `large`": ("large.inductive", "large.probe"),
    }
    rows = {title: _of(sets, at + row) for row, title in (titles | _BASELINES).items()}
    rows |= {title: _gain(sets, at, *pair) for title, pair in pairs.items()}
    rows |= {f"{x}, calibration error": _calibration(sets, at + row) for row, x in titles.items()}
    return _table(sets, rows)


def by_cell(sets: dict) -> dict:
    """For each set and number of shots, its rows."""
    found = collections.defaultdict(dict)
    for name, rows in sets.items():
        for key in sorted(rows, key=lambda key: int(key.split(".")[0])):
            shots, _, row = key.split(".", 2)
            found[f"{name}, {shots}"][row] = rows[key]
    return found


def tables(folder: Path) -> str:
    sections = {}
    if sets := read(folder, "users", "ablation"):
        for shots in (1, 2, 5, 20):
            sections[f"Up to 10 classes, inductive, {shots}-shot"] = _for_users(sets, shots)
    if sets := by_cell(read(folder, "benchmark")):
        modes = ("transductive", "inductive")
        rows = {f"`{m}`, {mode}": _of(sets, f"{m}.{mode}") for m in _MODELS for mode in modes}
        sections["The benchmark's cells: 5 classes, by set and shots"] = _table(sets, rows)
    if sets := read(folder, "mixes"):
        rows = {
            f"{shots}-shot, {mix}": _gain(sets, f"{shots}.{mix}.base.", "transductive", "inductive")
            for shots in (1, 5)
            for mix in MIXES
        }
        sections["The GNN's gain in `base` by query mix: 5 classes"] = _table(sets, rows)
    return "\n\n".join([_PREFACE, *(f"## {title}\n\n{x}" for title, x in sections.items())])
