"""What goes into results.json."""

import collections
import importlib.metadata
import platform
from collections.abc import Sequence
from pathlib import PurePath

import jax
import numpy as np

from sbmtl_jax import __version__
from sbmtl_jax.config import RESULTS_FORMAT
from sbmtl_jax.data.episodes import Episode
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.evaluation import metrics
from sbmtl_jax.files import shareable
from sbmtl_jax.method.pipeline import Model
from sbmtl_jax.threads import CORES

_MISTAKES = 24


def summarize(data: ImageSet, episodes: Sequence[Episode], lines: Sequence[dict]) -> dict:
    """Sets each episode's recorded predictions beside its labels."""
    accuracies, asymmetries, correct = [], [], []
    mistakes: dict[int, dict] = {}
    confusion: collections.Counter = collections.Counter()
    for episode, line in zip(episodes, lines, strict=True):
        labels, predicted = episode.query_labels, np.array(line["predicted"])
        correct.append(predicted == labels)
        accuracies.append(100 * float(correct[-1].mean()))
        counts = metrics.confusion_matrix(labels, predicted, len(episode.classes))
        asymmetries.append(metrics.asymmetry(counts))
        truths, answers = episode.classes[labels].tolist(), episode.classes[predicted].tolist()
        confusion.update(zip(truths, answers, strict=True))
        for i in np.flatnonzero(~correct[-1])[:1] if len(mistakes) < _MISTAKES else ():
            image = int(episode.queries[i])
            mistakes[image] = {
                "image": image,
                "name": shareable(data.names[image], parts=2),
                "label": data.classes[truths[i]],
                "predicted": data.classes[answers[i]],
                "confidence": line["confidence"][i],
            }
    confidences = np.concatenate([line["confidence"] for line in lines])
    seconds = [line["seconds"] for line in lines if line["seconds"] is not None]
    return {
        "format": RESULTS_FORMAT,
        "accuracy": float(np.mean(accuracies)),
        "ci95": metrics.interval(accuracies),
        "episode_accuracies": accuracies,
        "seconds_per_episode": float(np.mean(seconds)) if seconds else None,
        "calibration_error": metrics.calibration_error(confidences, np.concatenate(correct)),
        **_mean_where_defined("psi0", [pair[0] for pair in asymmetries]),
        **_mean_where_defined("psi1", [pair[1] for pair in asymmetries]),
        "confusion": [[*pair, count] for pair, count in sorted(confusion.items())],
        "mistakes": list(mistakes.values()),
    }


def _mean_where_defined(name: str, values: Sequence[float]) -> dict:
    defined = [value for value in values if not np.isnan(value)]
    if not defined:
        return {name: None, f"{name}_ci95": None}
    return {name: float(np.mean(defined)), f"{name}_ci95": metrics.interval(defined)}


def describe_setup(model: Model, data: ImageSet, data_name: str) -> dict:
    encoders = model.pipeline.encoders
    return {
        "data": {
            "name": PurePath(data_name).name or data_name,
            "benchmark": data.benchmark,
            "classes": list(data.classes),
            "images": len(data),
        },
        "model": {
            "encoders": list(dict.fromkeys(shareable(encoder.title) for encoder in encoders)),
            "pretrained": any(encoder.source for encoder in encoders),
            "reads_other_queries": model.pipeline.reads_other_queries,
            "trained_on_label_groups": model.trained_on_label_groups,
        },
        "versions": versions(),
        "device": describe_device(),
    }


def versions() -> dict[str, str]:
    libraries = {
        name: importlib.metadata.version(name) for name in ("jax", "flax", "optax", "numpy")
    }
    return {"sbmtl-jax": __version__, "python": platform.python_version(), **libraries}


def describe_device() -> str:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return f"{CORES} CPU cores ({platform.machine()})"
    return f"{jax.device_count()} × {device.device_kind}"
