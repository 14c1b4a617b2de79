"""Few-shot image classification across domains, in JAX and Flax. See docs/python.md."""
# ruff: noqa: F401

import importlib
from typing import TYPE_CHECKING, Any

from sbmtl_jax import forks  # It must watch from before any fork.

__version__ = "0.4.0"

# Imported on first use, so that `sbmtl --help` does not wait for JAX.
_NAMES = {
    "errors": ("InputError",),
    "config": ("EpisodeConfig", "EvaluateConfig", "TrainConfig"),
    "types": ("Evidence", "Scores", "Support"),
    "data.sources": ("open_images",),
    "method.parts": ("Branch", "Encoder", "Head"),
    "method.pipeline": (
        "Model",
        "Pipeline",
        "adapt",
        "classify",
        "embed",
        "embed_episode",
        "score",
    ),
    "runtime.encoders": ("load_encoders",),
    "runtime.model_file": ("load_model", "save_model"),
    "evaluation.evaluate": ("evaluate",),
    "evaluation.compare": ("compare",),
    "reports.comparison": ("paired_table",),
    "training.train": ("train",),
    "classifier.estimator": ("FewShotClassifier",),
    "classifier.scoring": ("evaluate_classifier",),
    "classifier.export": ("export_onnx",),
    "labelling.suggestions": ("suggest",),
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_MODULES)

if TYPE_CHECKING:
    from sbmtl_jax.classifier.estimator import FewShotClassifier
    from sbmtl_jax.classifier.export import export_onnx
    from sbmtl_jax.classifier.scoring import evaluate_classifier
    from sbmtl_jax.config import EpisodeConfig, EvaluateConfig, TrainConfig
    from sbmtl_jax.data.sources import open_images
    from sbmtl_jax.errors import InputError
    from sbmtl_jax.evaluation.compare import compare
    from sbmtl_jax.evaluation.evaluate import evaluate
    from sbmtl_jax.labelling.suggestions import suggest
    from sbmtl_jax.method.parts import Branch, Encoder, Head
    from sbmtl_jax.method.pipeline import (
        Model,
        Pipeline,
        adapt,
        classify,
        embed,
        embed_episode,
        score,
    )
    from sbmtl_jax.reports.comparison import paired_table
    from sbmtl_jax.runtime.encoders import load_encoders
    from sbmtl_jax.runtime.model_file import load_model, save_model
    from sbmtl_jax.training.train import train
    from sbmtl_jax.types import Evidence, Scores, Support


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
