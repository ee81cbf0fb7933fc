"""`pl.sections`, as templates call `stkit.report.sections`. It loads on first use, since it draws with `pl`."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    return getattr(import_module("stkit.report.sections"), name)


def __dir__() -> list[str]:
    return dir(import_module("stkit.report.sections"))
