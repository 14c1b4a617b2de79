"""Fields of parts that model files treat specially."""

import dataclasses
from typing import Any


def later(default: Any, **options: Any) -> Any:
    """Came after a release of its class. It is left out at its default, so fingerprints hold."""
    return dataclasses.field(default=default, metadata={"later": True}, **options)


def advisory(default: Any) -> Any:
    """Is in no fingerprint of a model: it changes no answer, or a run records it by itself."""
    return dataclasses.field(default=default, metadata={"later": True, "advisory": True})
