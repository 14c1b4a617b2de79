"""The ways in which a job ends early. Each message is one sentence for the user."""


class InputError(ValueError):
    """Bad input. The message names the file or flag and the remedy."""


class Diverged(RuntimeError):
    """A loss or a prediction is no longer a number."""


class Stopped(RuntimeError):
    """SIGTERM arrived, and the work so far is saved."""
