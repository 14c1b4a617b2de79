"""Few-shot image classification across domains, in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"
__all__ = ["FewShotClassifier", "InputError", "load_model"]

from sbmtl_jax import forks  # noqa: F401  It must watch from before any fork.
from sbmtl_jax.errors import InputError

if TYPE_CHECKING:
    from sbmtl_jax.classifier.estimator import FewShotClassifier
    from sbmtl_jax.runtime.model_file import load_model

# Imported on first use, so that `sbmtl --help` does not wait for JAX.
_MODULES = {"FewShotClassifier": "classifier.estimator", "load_model": "runtime.model_file"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
