"""The full tables behind docs/accuracy.md, from what accuracy.py measured."""

import numpy as np

from sbmtl_jax.evaluation.metrics import interval
from sbmtl_jax.reports.markdown import table

MIXES = {
    "balanced": {},
    "alpha2": {"query_mix": "dirichlet"},
    "alpha03": {"query_mix": "dirichlet", "dirichlet_alpha": 0.3},
    "one_class": {"query_mix": "one_class"},
    "single": {"query_mix": "single"},
}
TARGETS = ("eurosat", "cropdisease", "isic", "chestx")
MODES = ("transductive", "inductive")
_PREFACE = """# Accuracy of the shipped models

Written by `experiments/accuracy.py`. On subsets and with pretrained encoders, so not the paper's
protocol: [the method](../../../docs/accuracy.md) gives the episodes, data and encoders.

"""
Cells = dict[tuple[str, int], dict]


def accuracies(cell: dict, model: str, mode: str = "transductive", mix: str = "balanced"):
    return np.array(
        cell["baseline" if model == "baseline" else f"{model}.{mix}.{mode}"]["accuracies"]
    )


def _table(cells: Cells, columns: dict, sign: str = "") -> str:
    """A column is a function from a cell to one value an episode."""
    rows = []
    for (name, shots), cell in cells.items():
        values = [column(cell) for column in columns.values()]
        rows.append([name, shots, *(f"{x.mean():{sign}.1f} ± {interval(x):.1f}" for x in values)])
    benchmark = [cell for (name, shots), cell in cells.items() if name in TARGETS and shots > 1]
    if benchmark:
        means = []
        for column in columns.values():
            values = [column(cell) for cell in benchmark]
            spread = np.linalg.norm([interval(x) for x in values]) / len(values)
            means.append(f"**{np.mean([x.mean() for x in values]):{sign}.1f}** ± {spread:.1f}")
        rows.append([f"**mean of {len(benchmark)} cells**", "", *means])
    return table(["data", "shots", *columns], rows)


def _of(*row: str):
    return lambda cell: accuracies(cell, *row)


def _gain(better: tuple, worse: tuple):
    return lambda cell: accuracies(cell, *better) - accuracies(cell, *worse)


def _by_mix(model: str) -> dict:
    return {mix: _gain((model, MODES[0], mix), (model, MODES[1], mix)) for mix in MIXES}


def tables(cells: Cells) -> str:
    shipped = {"base": "base", "small": "small", "fast": "fast_alone"}
    main = {"baseline": _of("baseline")}
    for name, row in shipped.items():
        main |= {f"`{name}`": _of(row), f"`{name}`, inductive": _of(row, "inductive")}
    paired = {
        f"`{name}`{', inductive' * (mode == 'inductive')}": _gain((name, mode), ("baseline",))
        for name in ("base", "small")
        for mode in MODES
    }
    ablation = {
        "tuned branch − ResNet probe": _gain(("tuned",), ("fast", "inductive")),
        "add it to the ResNet probe": _gain(("small", "inductive"), ("fast", "inductive")),
        "add DINOv2 to that probe": _gain(("joint_probe", "inductive"), ("fast", "inductive")),
        "then the tuned branch": _gain(("base", "inductive"), ("joint_probe", "inductive")),
        "then the GNN": _gain(("base",), ("base", "inductive")),
    }
    mixed = {key: cell for key, cell in cells.items() if "base.single.inductive" in cell}
    calibrated = [f"{row}.balanced.{mode}" for row in shipped.values() for mode in MODES]
    calibration = [
        [*key, *(f"{cell[row]['calibration_error']:.3f}" for row in calibrated)]
        for key, cell in cells.items()
    ]
    sections = {
        "Accuracy": _table(cells, main),
        "Paired gain over the baseline": _table(cells, paired, "+"),
        "What each part adds": _table(cells, ablation, "+"),
        "The GNN's gain by query mix: `base`": _table(mixed, _by_mix("base"), "+"),
        "The GNN's gain by query mix: `small`": _table(mixed, _by_mix("small"), "+"),
        "Expected calibration error": table(["data", "shots", *list(main)[1:]], calibration),
    }
    return _PREFACE + "\n\n".join(f"## {title}\n\n{table}" for title, table in sections.items())
