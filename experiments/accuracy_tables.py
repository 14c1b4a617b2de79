"""The full tables behind docs/accuracy.md, from what accuracy.py measured."""

import collections
import contextlib
import itertools
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from paired import estimate, gains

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
BASELINES = {
    "large.logistic": "logistic regression on DINOv2-base and SigLIP 2",
    "base.logistic": "logistic regression on DINOv2-small",
}
_PREFACE = """# Accuracy of the shipped models

Written by `experiments/accuracy.py`. Percent, with 95% intervals. On subsets and with pretrained
encoders, so not the paper's protocol: [the method](../../../docs/accuracy.md) gives the episodes,
data and encoders."""
Row = Callable[[dict], str]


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
    """A cell that was not measured is blank. The mean is over the sets that every row has."""
    lines: dict[str, dict] = collections.defaultdict(dict)
    for (title, row), name in itertools.product(rows.items(), sets):
        with contextlib.suppress(KeyError):
            lines[title][name] = row({name: sets[name]})
    common = {name: x for name, x in sets.items() if all(name in line for line in lines.values())}
    return table(
        ["", *sets, f"mean of {len(common)}"],
        [[x, *(line.get(name, "") for name in sets), rows[x](common)] for x, line in lines.items()],
    )


def _of(key: str) -> Row:
    return lambda sets: estimate(accuracies(sets, key))


def _gain(at: str, *pair: str) -> Row:
    return lambda sets: estimate(gains(*(accuracies(sets, at + row) for row in pair)), "+")


def _calibration(key: str) -> Row:
    return lambda sets: f"{np.mean([rows[key]['calibration_error'] for rows in sets.values()]):.3f}"


def _for_users(sets: dict, shots: int) -> str:
    at, titles = f"{shots}.balanced.", {f"{name}.inductive": f"`{name}`" for name in _MODELS}
    pairs = {
        "`large` − the first regression": ("large.inductive", "large.logistic"),
        "`base` − the first regression": ("base.inductive", "large.logistic"),
    }
    for name in ("large", "base"):
        tuned = any(f"{at}{name}.probe" in rows for rows in sets.values())
        steps = {
            "the hand-set probe − the regression": ("hand_set", "logistic"),
            "then the learned prior": ("upright", "hand_set"),
            "then turned copies": ("probe" if tuned else "inductive", "upright"),
            "then adapters": ("inductive", "probe"),
        }
        pairs |= {f"`{name}`: {x}": [f"{name}.{r}" for r in pair] for x, pair in steps.items()}
    rows = {title: _of(at + row) for row, title in (titles | BASELINES).items()}
    rows |= {title: _gain(at, *pair) for title, pair in pairs.items()}
    rows |= {f"{x}, calibration error": _calibration(at + row) for row, x in titles.items()}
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
    sets = read(folder, "users", "ablation")
    untuned = {
        name: {key.replace("_untuned", ""): x for key, x in rows.items() if "_untuned" in key}
        for name, rows in sets.items()
    }
    for end, chosen in {"": sets, ", without adapters": untuned}.items():
        for shots in sorted({int(key.split(".")[0]) for rows in chosen.values() for key in rows}):
            key = f"{shots}.balanced.base.inductive"
            if some := {name: rows for name, rows in chosen.items() if key in rows}:
                title = f"Up to 10 classes, inductive, {shots}-shot{end}"
                sections[title] = _for_users(some, shots)
    if sets := by_cell(read(folder, "benchmark")):
        modes = ("transductive", "inductive")
        names = (name + end for name in _MODELS for end in ("", "_untuned"))
        rows = {f"`{m}`, {mode}": _of(f"{m}.{mode}") for m in names for mode in modes}
        sections["The benchmark's cells: 5 classes, by set and shots"] = _table(sets, rows)
    if sets := read(folder, "mixes"):
        rows = {
            f"{shots}-shot, {mix}": _gain(f"{shots}.{mix}.base.", "transductive", "inductive")
            for shots in (1, 5)
            for mix in MIXES
        }
        sections["The GNN's gain in `base` by query mix: 5 classes"] = _table(sets, rows)
    return "\n\n".join([_PREFACE, *(f"## {title}\n\n{x}" for title, x in sections.items())])
