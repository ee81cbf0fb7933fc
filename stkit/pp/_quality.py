"""Depth of spots, filters, and separate pieces of tissue."""

from urllib.parse import unquote

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys
from stkit.errors import InputError
from stkit.pp._counts import counts


def _depth(values: sparse.csr_matrix) -> tuple[np.ndarray, np.ndarray]:
    """Counts and detected genes of each spot."""
    stored_zeros = values.nnz and values.data.min() == 0
    genes = values.count_nonzero(axis=1) if stored_zeros else np.diff(values.indptr)
    return np.asarray(values.sum(axis=1)).ravel(), genes


def filter_spots(
    adata: AnnData, *, min_counts: float = 1, min_genes: int = 1, layer: str | None = None
) -> AnnData:
    """A copy without the spots that have fewer than `min_counts` counts or `min_genes` detected genes."""
    totals, genes = _depth(counts(adata, layer=layer))
    keep = (totals >= min_counts) & (genes >= min_genes)
    if not keep.any():
        raise InputError(f"No spot has {min_counts} counts and {min_genes} genes. Lower those thresholds.")
    return adata[keep].to_memory(copy=True)


def filter_genes(adata: AnnData, *, min_spots: int = 1, layer: str | None = None) -> AnnData:
    """A copy without the genes detected in fewer than `min_spots` spots."""
    keep = counts(adata, layer=layer).count_nonzero(axis=0) >= min_spots
    if not keep.any():
        raise InputError(f"No gene is detected in {min_spots} spots. Lower that threshold.")
    return adata[:, keep].to_memory(copy=True)


def quality(
    adata: AnnData, *, layer: str | None = None, slice_key: str = keys.SLICE, spatial_key: str = keys.SPATIAL
) -> pd.DataFrame:
    """One row a slice: `slice`, `spots`, `median_counts`, `median_genes`, `empty_spots` and `pieces`."""
    totals, genes = _depth(counts(adata, layer=layer, slice_key=slice_key))
    piece = pieces(adata, slice_key=slice_key, spatial_key=spatial_key)
    return pd.DataFrame(
        {
            "slice": name,
            "spots": len(rows),
            "median_counts": np.median(totals[rows]),
            "median_genes": np.median(genes[rows]),
            "empty_spots": np.sum(totals[rows] == 0),
            "pieces": piece[rows].max(),
        }
        for name, rows in _access.slice_rows(adata, slice_key).items()
    )


def pieces(adata: AnnData, *, slice_key: str = keys.SLICE, spatial_key: str = keys.SPATIAL) -> np.ndarray:
    """Each spot's separate piece of tissue, numbered within its slice from 1, the largest.

    A piece has over 16 spots and about 5% as many as the largest. Stray spots join the nearest piece.
    """
    from stkit.registration import tissue

    xy, numbers = _access.positions(adata, spatial_key, slice_key), np.ones(adata.n_obs, int)
    for rows in _access.slice_rows(adata, slice_key).values():
        numbers[rows] += tissue.pieces(xy[rows])
    return numbers


def split_pieces(adata: AnnData, *, slice_key: str = keys.SLICE, spatial_key: str = keys.SPATIAL) -> AnnData:
    """A copy in which each of several `pieces` of a slice A is a slice of its own: A_1, A_2 and so on."""
    piece = pieces(adata, slice_key=slice_key, spatial_key=spatial_key)
    slices = _access.slice_rows(adata, slice_key)
    split, codes = adata.to_memory(copy=True), np.empty(adata.n_obs, int)
    names: list[str] = []
    images = split.uns.get("spatial", {})
    for name, rows in slices.items():
        codes[rows] = len(names) + piece[rows] - 1
        suffixes = [f"_{n + 1}" for n in range(piece[rows].max())] if piece[rows].max() > 1 else [""]
        names += [name + suffix for suffix in suffixes]
        for key in [key for key in images if unquote(key) == name]:
            images.update(dict.fromkeys([key + suffix for suffix in suffixes], images.pop(key)))
    if len(set(names)) < len(names):
        raise InputError(f"Pieces would repeat a slice's name, among {names}. Rename that slice first.")
    split.obs[slice_key] = pd.Categorical.from_codes(codes, names, ordered=True)
    return split
