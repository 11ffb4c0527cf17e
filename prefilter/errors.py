"""The exception for invalid input, as opposed to a bug in this code."""


class InputError(ValueError):
    """The command line prints the message without a traceback, and turns each `parameter` in it into its flag."""
