"""The verbs on AnnData. Each loads on first use, so aligning never waits for torch."""

from importlib import import_module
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
    if name in _HOMES:
        return getattr(import_module(f"stkit.tl.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'stkit.tl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
