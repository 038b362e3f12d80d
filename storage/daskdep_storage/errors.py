"""The error for problems that the user can correct."""


class InputError(ValueError):
    """An input, a parameter or an output location is invalid. The message names the cause."""
