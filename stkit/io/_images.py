"""Tissue images, kept in `uns["spatial"]` as scanpy and squidpy expect them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from stkit import keys


def library_key(slice_name: str) -> str:
    """A slice's key in `uns["spatial"]`. HDF5 would read '/' and '.' as paths."""
    return "%2E" if slice_name == "." else slice_name.replace("%", "%25").replace("/", "%2F")


def library(adata: AnnData, slice_name: str | None = None) -> dict[str, Any]:
    """The entry of `uns["spatial"]` for the named slice, or for data that is a single slice."""
    stored = adata.uns.get("spatial")
    entries = (
        {k: v for k, v in stored.items() if isinstance(v, Mapping)} if isinstance(stored, Mapping) else {}
    )
    if keys.SLICE in adata.obs:
        name = str(adata.obs[keys.SLICE].iloc[0]) if slice_name is None else slice_name
        combined = "genes" in adata.uns.get(keys.UNS, {})  # then a lone image may be another slice's
        if library_key(name) in entries or combined or adata.obs[keys.SLICE].nunique() > 1:
            return dict(entries.get(library_key(name), {}))
    return dict(*entries.values()) if len(entries) == 1 else {}


def tissue_image(adata: AnnData, slice_name: str | None = None) -> tuple[np.ndarray, float] | None:
    """A slice's image and its pixels per coordinate unit, or None if it has none.

    The spot at (x, y) in `obsm["spatial"]` lies at column `x * scale` and row `y * scale`.
    """
    entry = library(adata, slice_name)
    for size in ("hires", "lowres"):
        image, scale = (
            entry.get("images", {}).get(size),
            entry.get("scalefactors", {}).get(f"tissue_{size}_scalef"),
        )
        if image is not None and scale:
            return np.asarray(image), float(scale)
    return None
