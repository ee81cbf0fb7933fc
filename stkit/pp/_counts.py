"""Find an AnnData's counts, and refuse logged or scaled values."""

from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys
from stkit.errors import InputError

COUNT_LAYERS = ("counts", "count", "raw_counts", "raw", "umi")


def counts(adata: AnnData, *, layer: str | None = None, slice_key: str = keys.SLICE) -> sparse.csr_matrix:
    """Counts as float32 CSR, which may share memory with `adata`.

    Whole numbers and values proportional to them (per volume, per total, averages) pass. Logged or scaled
    values in any one slice are refused. Without `layer`, counts are sought as in `find_counts`.
    """
    if layer is None and (found := find_counts(adata)) is not adata:
        if found.var_names.equals(adata.var_names):
            adata = found
        elif found.var_names.is_unique and adata.var_names.isin(found.var_names).all():
            adata = found[:, adata.var_names]
    values = adata.X if layer is None else _access.lookup(adata.layers, layer, "layers")
    negative = False
    if not _is_ready(values):
        values = _access.matrix(adata, layer, slice_key)
        negative = values.nnz and values.data.min() < 0
    flagged = layer is None and "log1p" in adata.uns
    groups = {f" of slice {name!r}": rows for name, rows in _access.slice_rows(adata, slice_key).items()}
    everything = {"": np.arange(adata.n_obs)}
    for place, rows in ((groups if slice_key in adata.obs else {}) | everything).items():
        if negative:
            fault = "has negative values, so it was scaled" if values[rows].min() < 0 else None
        else:
            fault = _fault(values, rows, flagged)
        if fault:
            raise InputError(
                f"Expression{place} {fault}, and counts are needed. "
                "Put raw counts in X or in a layer named 'counts', or name their layer with `layer`."
            )
    return values


def _is_ready(values: Any) -> bool:
    """Whether `values` is canonical float32 CSR, finite and not negative. It takes one pass and no copy."""
    if not isinstance(values, sparse.csr_matrix) or values.dtype != np.float32 or not values.nnz:
        return False
    # As unsigned integers, negative and missing values all sort after infinity.
    infinity = np.float32(np.inf).view(np.uint32)
    is_canonical = values.indptr.dtype == values.indices.dtype and values.has_canonical_format
    return is_canonical and values.data.view(np.uint32).max() < infinity


def find_counts(adata: AnnData) -> AnnData:
    """`adata` itself if X holds its best counts, else a new object with a counts layer or `raw` as X."""
    options = [(adata.layers[name], adata.var) for name in adata.layers if str(name).lower() in COUNT_LAYERS]
    if adata.raw is not None:
        var = adata.raw.var  # from SeuratDisk, its names arrive as a column
        options.append((adata.raw.X, var.set_index("_index").rename_axis(None) if "_index" in var else var))
    if not options:
        return adata
    rows = _spread(np.arange(adata.n_obs))

    def rank(stored: np.ndarray | None, flagged: bool = False) -> int:
        if stored is None:
            return 3
        sample = sparse.csr_matrix(stored[rows], dtype=np.float32)
        if (sample.data < 0).any() or _fault(sample, np.arange(len(rows)), flagged):
            return 2
        return int((sample.data % 1).any())

    ranks = [rank(adata.X, "log1p" in adata.uns)] + [rank(stored) for stored, _ in options]
    best = int(np.argmin(ranks))
    if best == 0 or (ranks[best] == 2 and adata.X is not None):
        return adata
    stored, var = options[best - 1]
    uns = {key: value for key, value in adata.uns.items() if key != "log1p"}
    layers = named_layers(adata) if var is adata.var else None
    found = AnnData(stored if isinstance(stored, np.ndarray) else stored[:], uns=uns, layers=layers)
    found.obs, found.var = adata.obs.copy(), var.copy()
    found.obsm = dict(adata.obsm)
    return found


def named_layers(adata: AnnData) -> dict[str, Any]:
    """The layers other than X, which anndata 0.13 and later list under None."""
    return {name: adata.layers[name] for name in adata.layers if name is not None}


def _spread(rows: np.ndarray, most: int = 48) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int)]


def _fault(values: sparse.csr_matrix, rows: np.ndarray, flagged: bool) -> str | None:
    """Why these rows are not proportional to counts, if they show it. `flagged` is scanpy's log1p mark."""
    sample = values[_spread(rows)]
    if not (sample.data % 1).any():
        return None
    spots = [spot for spot in np.split(sample.data.astype(float), sample.indptr[1:-1]) if spot.any()]
    levels = []  # a spot's commonest values, which are its lowest counts
    for spot in spots:
        distinct, times = np.unique(spot[spot > 0].astype(np.float32), return_counts=True)
        levels.append(distinct[np.argsort(-times, kind="stable")[:6]].astype(float))
    plain = _share_of_multiples(levels)
    if plain > 0.8:
        return None
    if sample.data.max() < 25:
        sums = np.array([spot.sum() for spot in spots])
        spread = np.ptp(sums) / sums.mean() - 1e-5
        for base in (1, np.log(2), np.log(10)):
            totals = np.array([np.expm1(base * spot).sum() for spot in spots])
            same_totals = len(spots) > 4 and np.ptp(totals) / totals.mean() < min(0.02, spread / 5)
            undone = _share_of_multiples([np.expm1(base * level) for level in levels])
            if flagged or same_totals or undone > max(0.5, plain + 0.3):
                return "is log-transformed"
    for some, tolerance in ((_spread(rows, 1000), 0.5), (rows, 1e-3)):  # a glance, then every spot
        part = values[some]
        mean, square = (np.bincount(part.indices, part.data**power) / len(some) for power in (1, 2))
        variance = (square - mean**2)[mean > 0] * len(some) / max(len(some) - 1, 1)
        if len(variance) < 5 or np.median(abs(variance - 1)) > tolerance:
            return None
    return "is scaled to unit variance"


def _share_of_multiples(levels: list[np.ndarray]) -> float:
    """The share of values that are whole multiples of one step a spot, like counts times a size factor."""
    hits, tried = 0, 0
    for level in levels:
        if len(level) > 1:
            steps = np.r_[level[0] / [1, 2, 3], np.diff(np.sort(level)).min(), 1]
            ratios = level[1:] / steps[:, None]
            whole = (abs(ratios - ratios.round()) < 0.01) & (ratios > 0.5) & (ratios < 1e4)
            hits, tried = hits + whole.sum(axis=1).max(), tried + len(level) - 1
    return hits / tried if tried > 9 else 0.0
