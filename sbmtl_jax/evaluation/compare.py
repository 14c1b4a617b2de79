"""Several methods on the same episodes of several data sets."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from sbmtl_jax import files
from sbmtl_jax.config import EvaluateConfig
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.errors import InputError
from sbmtl_jax.evaluation.evaluate import check_evaluations, evaluate_together
from sbmtl_jax.evaluation.evaluation import Evaluation
from sbmtl_jax.method.pipeline import Model

OWN = "own"
# For each data set's name, each method's results.json by its name.
Comparison = dict[str, dict[str, dict]]


def compare(
    config: EvaluateConfig,
    data: ImageSet | Mapping[str, ImageSet],
    model: Model,
    methods: Sequence[str] | Mapping[str, str | Model],
    out: str | os.PathLike,
    episodes_from: Mapping[str, str] | None = None,
    model_name: str = "model",
) -> Comparison:
    """Evaluates each method on each set, in `out/SET/METHOD`, sharing the work that it can.

    Args:
        methods: values of `--method` to run on `model`, where "own" is the model as it is. As a
            mapping, each row's name with such a value or with another model.
        episodes_from: an episodes.csv for each set, if one does not serve all.
    """
    sets = {"data": data} if isinstance(data, ImageSet) else data
    rows = methods if isinstance(methods, Mapping) else {name: name for name in methods}
    if not rows or len(rows) < len(methods):
        raise InputError("--method has a blank or a repeat; name each method once.")
    out = Path(out).expanduser()
    files.check_local(out)
    if (out / "run.json").exists():
        raise InputError(f"--out={out} holds a different run; choose another --out.")

    def evaluation(set_name: str, name: str, row: str | Model) -> Evaluation:
        listed = (episodes_from or {}).get(set_name, config.episodes_from)
        method = None if isinstance(row, Model) or row == OWN else row
        settings = dataclasses.replace(config, method=method, episodes_from=listed)
        source = (row, name) if isinstance(row, Model) else (model, model_name)
        label = None if isinstance(row, str) and row == name else name
        return Evaluation(settings, source[0], out / set_name / name, source[1], set_name, label)

    planned = {
        set_name: check_evaluations(images, [evaluation(set_name, *row) for row in rows.items()])
        for set_name, images in sets.items()
    }
    return {
        name: dict(zip(rows, evaluate_together(sets[name], evaluations), strict=False))
        for name, evaluations in planned.items()
    }
