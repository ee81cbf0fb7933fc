"""The verbs on AnnData. Each loads on first use, so aligning never waits for torch."""

from collections.abc import Callable
from difflib import get_close_matches
from functools import wraps
from importlib import import_module
from inspect import signature
from typing import Any

_HOMES = {
    "align": "_align",
    "align_pair": "_align_pair",
    "benchmark": "_integration",
    "center": "_center",
    "center_clusters": "_center_clusters",
    "center_transforms": "_center",
    "check_center": "_center_check",
    "coherence": "_coherence",
    "compare_conditions": "_conditions",
    "markers": "_markers",
    "check_denoising": "_denoise",
    "decode": "_denoise",
    "denoise": "_denoise",
    "domain_sharing": "_domains",
    "domains": "_domains",
    "embed": "_embed",
    "fit_decoder": "_denoise",
    "integration_scores": "_integration",
    "label_flows": "_neighbours",
    "paga": "_neighbours",
    "alignment_benchmark": "_alignment_scores",
    "alignment_scores": "_alignment_scores",
    "pair_transforms": "_align",
    "stack": "_stack",
    "transfer_labels": "_transfer",
    "transforms": "_align",
    "umap": "_neighbours",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stkit.tl' has no attribute {name!r}")
    return globals().setdefault(name, _suggesting(getattr(import_module(f"stkit.tl.{_HOMES[name]}"), name)))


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


def __dir__() -> list[str]:
    return __all__
