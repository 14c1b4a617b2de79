"""The ways in which a job ends early. Each message is one sentence for the user."""

from collections.abc import Sequence


class InputError(ValueError):
    """Bad input. The message names the file or flag and the remedy."""


class Diverged(RuntimeError):
    """A loss or a prediction is no longer a number."""


class Stopped(RuntimeError):
    """SIGTERM arrived, and the work so far is saved."""


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} has no {value!r}; use {', '.join(choices)}.")
