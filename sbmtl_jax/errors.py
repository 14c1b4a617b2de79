"""The one exception for mistakes that a user can mend."""


class InputError(ValueError):
    """Bad input. The message is one sentence that names the file or flag and the remedy."""
