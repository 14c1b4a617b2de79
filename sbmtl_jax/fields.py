"""Fields of parts that model files treat specially."""

import dataclasses
from typing import Any


def later(default: Any) -> Any:
    """Came after a release of its class. It is left out at its default, so fingerprints hold."""
    return dataclasses.field(default=default, metadata={"later": True})


def advisory(default: Any) -> Any:
    """Changes no answer, so it is in no fingerprint."""
    return dataclasses.field(default=default, metadata={"later": True, "advisory": True})
