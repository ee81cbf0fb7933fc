"""The verbs on AnnData. Each loads on first use, so aligning never waits for torch."""

from collections.abc import Callable
from difflib import get_close_matches
from functools import wraps
from inspect import signature
from typing import Any

import lazy_loader

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    verb = globals()[name] = _suggesting(_load(name))
    return verb


def _suggesting(verb: Callable[..., Any]) -> Callable[..., Any]:
    """`verb`, with a hint when an option is mistyped. Python gives one only from 3.13 on."""
    known = signature(verb).parameters

    @wraps(verb)
    def checked(*data: Any, **options: Any) -> Any:
        for option in options.keys() - known if "settings" not in known else ():
            for close in get_close_matches(option, known, n=1):
                raise TypeError(f"{verb.__name__}() has no option {option!r}. Did you mean {close!r}?")
        return verb(*data, **options)

    checked.__module__ = __name__  # where pickle finds it
    return checked
