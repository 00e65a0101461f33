"""Exceptions and warnings for conditions that the user can correct. Each message states the cause and the remedy."""


class TsvrError(ValueError):
    """An operation failed. The command exits with status 1."""


class UsageError(TsvrError):
    """The command-line arguments are invalid. The command exits with status 2."""


class TsvrWarning(UserWarning):
    """A prediction from the Python API involved extrapolation, clipping or an unseen category."""
