"""The errors that stkit raises on purpose."""


class InputError(ValueError):
    """Data or options cannot be used. The message names the place, the cause and the remedy."""


class SolverError(RuntimeError):
    """A numerical method failed, so there is no result."""
