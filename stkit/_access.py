"""Checked, read-only views of an AnnData, shared by every verb."""

from difflib import get_close_matches
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import keys
from stkit._core.rows import with_data
from stkit.errors import InputError


def lookup(container: Any, key: str, where: str) -> Any:
    """Return `container[key]`, or raise an error that suggests the nearest name."""
    if key in container:
        return container[key]
    names = [str(name) for name in container]
    folded = {name.casefold(): name for name in names}
    close = get_close_matches(str(key).casefold(), folded, n=1)
    advice = (
        f"Did you mean {folded[close[0]]!r}?" if close else f"It has: {', '.join(names[:12]) or 'nothing'}."
    )
    raise InputError(f"{where} has no {key!r}. {advice}")


def slice_rows(adata: AnnData, slice_key: str = keys.SLICE) -> dict[str, np.ndarray]:
    """Row numbers of each slice, in section order. Data without the default column is one slice."""
    if slice_key == keys.SLICE and slice_key not in adata.obs:
        return {"slice": np.arange(adata.n_obs)}
    column = lookup(adata.obs, slice_key, "obs")
    if column.isna().any():
        raise InputError(
            f"Spot {column.index[column.isna()][0]!r} has no {slice_key!r}. Name its slice or drop it."
        )
    groups = column.groupby(column, observed=True, sort=False).indices
    order = column.cat.categories if isinstance(column.dtype, pd.CategoricalDtype) else column.unique()
    return {str(name): groups[name] for name in order if name in groups}


def subset(adata: AnnData, rows: np.ndarray) -> AnnData:
    """`adata[rows]` for reading. Consecutive rows of a plain CSR matrix are not copied."""
    if not len(rows) or (np.diff(rows) != 1).any():
        return adata[rows]
    whole = None if adata.is_view or any(adata.layers) or adata.raw is not None else adata.X
    span = slice(rows[0], rows[-1] + 1)
    if not isinstance(whole, sparse.csr_matrix):
        return adata[span]
    starts = whole.indptr[span.start : span.stop + 1]
    block = sparse.csr_matrix((len(rows), adata.n_vars), dtype=whole.dtype)  # its constructor would copy them
    block.data, block.indices = whole.data[starts[0] : starts[-1]], whole.indices[starts[0] : starts[-1]]
    block.indptr, block.has_canonical_format = starts - starts[0], whole.has_canonical_format
    obsm = {key: values[span] for key, values in adata.obsm.items()}
    return AnnData(block, adata.obs.iloc[span], adata.var, adata.uns, obsm=obsm, varm=dict(adata.varm))


def specimens(adata: AnnData, slice_key: str = keys.SLICE) -> dict[str, list[str]]:
    """Slice names of each specimen, in section order."""
    members: dict[str, list[str]] = {}
    for name, rows in slice_rows(adata, slice_key).items():
        found = adata.obs[keys.SPECIMEN].iloc[rows].unique() if keys.SPECIMEN in adata.obs else ["specimen"]
        if len(found) > 1:
            raise InputError(f"Slice {name!r} lies in several specimens. Split it into one slice for each.")
        members.setdefault(str(found[0]), []).append(name)
    return members


def consecutive(adata: AnnData, slice_key: str = keys.SLICE) -> list[tuple[str, str]]:
    """The names of each two neighbouring slices of a specimen, in section order."""
    return [link for names in specimens(adata, slice_key).values() for link in pairwise(names)]


def donors(adata: AnnData, slice_key: str = keys.SLICE) -> np.ndarray:
    """The name of each spot's donor. A specimen without one is its own donor."""
    names = np.full(adata.n_obs, "specimen", object)
    for key in (keys.SPECIMEN, keys.DONOR):
        if key in adata.obs:
            codes, values = pd.factorize(adata.obs[key])
            names[codes >= 0] = np.array([str(value) for value in values], object)[codes[codes >= 0]]
    return names


def panels(adata: AnnData) -> tuple[np.ndarray, np.ndarray]:
    """Which genes each panel measured, as panels × genes, and each spot's panel.

    X holds zero where a gene was not measured, and that zero is no observation.
    """
    if keys.MEASURED not in adata.varm or keys.PANEL not in adata.obs:
        return np.ones((1, adata.n_vars), bool), np.zeros(adata.n_obs, int)
    present, panel = np.unique(adata.obs[keys.PANEL].to_numpy(int), return_inverse=True)
    return np.asarray(adata.varm[keys.MEASURED], bool).T[present], panel


def common_genes(adata: AnnData) -> np.ndarray:
    """Column numbers of the genes that were measured at every spot."""
    return np.flatnonzero(panels(adata)[0].all(axis=0))


def describe_spot(adata: AnnData, row: int, slice_key: str = keys.SLICE) -> str:
    """Name a spot and its slice, for an error message."""
    place = f" of slice {str(adata.obs[slice_key].iloc[row])!r}" if slice_key in adata.obs else ""
    return f"spot {adata.obs_names[row]!r}{place}"


def finite_rows(adata: AnnData, key: str, slice_key: str = keys.SLICE) -> np.ndarray:
    """`obsm[key]` as a dense array of finite numbers."""
    stored = lookup(adata.obsm, key, "obsm")
    values = stored.toarray() if sparse.issparse(stored) else np.asarray(stored)
    values = values.reshape(adata.n_obs, -1).astype(np.result_type(values, np.float32), copy=False)
    bad = np.flatnonzero(~np.isfinite(values).all(axis=1))
    if len(bad):
        raise InputError(
            f"obsm[{key!r}] is missing or infinite at {describe_spot(adata, bad[0], slice_key)} "
            f"({len(bad)} spots in all). Fill in those values or drop those spots."
        )
    return values


def positions(adata: AnnData, spatial_key: str = keys.SPATIAL, slice_key: str = keys.SLICE) -> np.ndarray:
    """Finite x and y of every spot, as float64."""
    values = finite_rows(adata, spatial_key, slice_key)
    if values.shape[1] not in (2, 3):
        raise InputError(f"obsm[{spatial_key!r}] has {values.shape[1]} columns. It must hold x and y.")
    return np.ascontiguousarray(values[:, :2], dtype=np.float64)


def matrix(adata: AnnData, layer: str | None = None, slice_key: str = keys.SLICE) -> sparse.csr_matrix:
    """Finite expression as float32 CSR, from any storage. It may share memory: never write to it."""
    stored = adata.X if layer is None else lookup(adata.layers, layer, "layers")
    if stored is None or 0 in adata.shape:
        raise InputError("The data hold no expression values. Put counts in X or name a layer.")
    if not sparse.issparse(stored) and not isinstance(stored, np.ndarray):
        stored = stored[:]  # backed
    values = sparse.csr_matrix(stored, dtype=np.float32)
    if values.indptr.dtype != values.indices.dtype:  # as anndata reads some files; scipy cannot slice that
        values = with_data(values, values.data)
    if not values.has_canonical_format:
        values = values.copy()
        values.sum_duplicates()
    if not np.isfinite(values.data).all():
        row = np.searchsorted(values.indptr, np.argmin(np.isfinite(values.data)), side="right") - 1
        raise InputError(
            f"Expression is missing or infinite at {describe_spot(adata, int(row), slice_key)}. "
            "Fill in those values or drop those spots."
        )
    return values


def record(adata: AnnData) -> dict[str, Any]:
    """`uns["stkit"]`, created if need be."""
    return adata.uns.setdefault(keys.UNS, {})


def spot_weights(adata: AnnData, weights: Any) -> np.ndarray:
    """Positive weights as float64, from a column of `obs` or an array. Equal by default."""
    if weights is None:
        return np.ones(adata.n_obs)
    values = np.asarray(lookup(adata.obs, weights, "obs") if isinstance(weights, str) else weights)
    if values.shape != (adata.n_obs,) or values.dtype.kind not in "iuf":
        raise InputError(f"Weights must be {adata.n_obs} numbers, one for each spot.")
    bad = np.flatnonzero(~(np.isfinite(values) & (values > 0)))
    if len(bad):
        raise InputError(
            f"The weight of {describe_spot(adata, bad[0])} is {values[bad[0]]}. "
            "Weights must be positive: add a small number to them or drop such spots."
        )
    return values.astype(np.float64)


def um_per_unit(adata: AnnData, row: int = 0) -> float:
    """Micrometres in one coordinate unit of the slice that holds `row`; NaN if unknown."""
    return float(adata.obs[keys.UM_PER_UNIT].iloc[row]) if keys.UM_PER_UNIT in adata.obs else np.nan
