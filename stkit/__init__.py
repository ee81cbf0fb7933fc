"""Align, stack, merge and embed spatial transcriptomics slices."""

from importlib import import_module
from types import ModuleType

from stkit.errors import InputError, SolverError

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "SolverError",
    "datasets",
    "io",
    "metrics",
    "pipeline",
    "pl",
    "pp",
    "report",
    "serve",
    "tl",
]


def __getattr__(name: str) -> ModuleType:
    """Load each subpackage on first use, so that `import stkit` stays light."""
    if name in __all__:
        return import_module(f"stkit.{name}")
    raise AttributeError(f"module 'stkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
