"""Many slices in one AnnData, on the union of their genes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.utils import make_index_unique
from scipy import sparse

from stkit import _access, keys, pp
from stkit.errors import InputError
from stkit.io._images import library, library_key
from stkit.io._limits import check_size
from stkit.io._text import logger
from stkit.pp._counts import named_layers
from stkit.pp._genes import union_columns

# What alignment wrote about other company is stale in a new combination.
_STALE = {keys.ALIGNED, keys.RIGID, keys.SPATIAL_3D, keys.STACK, keys.CONFIDENCE, keys.MATCHED}
_TRANSCRIPTOME = 5_000  # a list of fewer genes is a panel or a selection
_RARE = 10  # a gene with fewer expected counts can go undetected


def combine(slices: Mapping[str, AnnData], *, min_slices: int = 1, allow_disjoint: bool = False) -> AnnData:
    """Join single slices, given by name in section order, on the union of their genes.

    Counts are taken from X, a counts layer or `raw`. Where slices measured different genes, X is zero for
    the unmeasured ones, and `varm["measured"]` (genes × panels) and `obs["panel"]` say which they are.
    Genes that fewer than `min_slices` slices measured are left out, unless a whole-transcriptome table lists
    them. Slices that share no gene are refused without `allow_disjoint`, or unless none of them has genes.

    Every `obs` column and tissue image is kept, and so are the layers and `obsm` arrays that all slices have.
    Barcodes are kept in `obs["barcode"]`; if any repeats, spots are named `barcode-slice`.
    """
    if not isinstance(slices, Mapping) or not slices:
        raise InputError("There are no named slices to combine. Pass a dictionary, like {'A': a, 'B': b}.")
    named = {str(name): _checked(str(name), part) for name, part in slices.items()}
    if len(named) < len(slices) or "" in named:
        raise InputError(f"The slice names {list(slices)} are empty or repeated. Give each its own name.")
    parts, (columns, measured) = list(named.values()), _match_genes(named, min_slices, allow_disjoint)
    check_size("The dataset", spots=sum(map(len, parts)), genes=measured.shape[1], slices=len(parts))

    def stack(matrices: Iterable[Any]) -> sparse.csr_matrix:
        blocks = [into_columns(own, to, measured.shape[1]) for own, to in zip(matrices, columns, strict=True)]
        check_size("The dataset", nonzeros=sum(block.nnz for block in blocks))
        return sparse.vstack(blocks, "csr")

    # anndata.concat would check a million spots' names three more times.
    adata = AnnData(stack(part.X for part in parts), _join_obs(named), _join_var(parts, columns))
    for name in named_layers(parts[0]):
        if all(name in part.layers for part in parts):
            adata.layers[name] = stack(part.layers[name] for part in parts)
    positions = [np.asarray(part.obsm[keys.SPATIAL], float) for part in parts]
    width = min(xy.shape[1] for xy in positions)
    adata.obsm[keys.SPATIAL] = np.vstack([xy[:, :width] for xy in positions])
    for key in [key for key in parts[0].obsm if key not in {*_STALE, keys.SPATIAL}]:
        arrays = [part.obsm[key] for part in parts if key in part.obsm]
        if len(arrays) == len(parts) and len({array.shape[1:] for array in arrays}) == 1:
            adata.obsm[key] = _join_arrays(arrays, adata.obs_names)
    if images := {library_key(name): entry for name, part in named.items() if (entry := library(part))}:
        adata.uns["spatial"] = images
    if any("log1p" in part.uns for part in parts):
        adata.uns["log1p"] = {"base": None}
    _record_genes(adata, measured, [int(np.sum(own < 0)) for own in columns])
    inputs = {name: part.uns.get(keys.UNS, {}).get("inputs", ()) for name, part in named.items()}
    if rows := [table.assign(slice=name) for name, table in inputs.items() if len(table) == 1]:
        _access.record(adata)["inputs"] = pd.concat(rows, ignore_index=True)
    return adata


def gene_columns(
    slices: Mapping[str, AnnData], *, min_slices: int = 1, allow_disjoint: bool = False
) -> list[np.ndarray]:
    """For each slice, the column that `combine` gives each of its genes, or -1 if it leaves the gene out."""
    return _match_genes(slices, min_slices, allow_disjoint)[0]


def into_columns(counts: Any, columns: np.ndarray, n_genes: int) -> sparse.csr_matrix:
    """`counts` as float32 CSR, with its columns moved to `columns` of `n_genes`. It may share memory."""
    counts = sparse.csr_matrix(counts if hasattr(counts, "astype") else counts[:], dtype=np.float32)
    shape = counts.shape[0], n_genes
    if (columns < 0).any():
        counts, columns = counts[:, columns >= 0], columns[columns >= 0]
    if counts.shape == shape and (columns == np.arange(n_genes)).all() and counts.has_canonical_format:
        return counts
    indices = columns.astype(counts.indices.dtype)[counts.indices]
    moved = sparse.csr_matrix((counts.data.copy(), indices, counts.indptr.copy()), shape)
    moved.sum_duplicates()
    return moved


def placeholder(part: AnnData) -> sparse.csr_matrix:
    """A small X with which a slice combines as it would with its counts: each gene's total, in one spot."""
    totals = sparse.csr_matrix(_gene_totals(part), dtype=np.float32)
    totals.resize(part.shape)
    return totals


def unique_names(names: pd.Index) -> pd.Index:
    """Repeated names numbered as scanpy does: A, A-1, A-2."""
    return make_index_unique(pd.Index(names.astype(str).to_numpy(object), dtype=object))


def _checked(name: str, part: AnnData) -> AnnData:
    """The slice with its counts in X."""
    if not isinstance(part, AnnData):
        raise InputError(
            f"Slice {name!r} is a {type(part).__name__}, not AnnData. For files use read_slices."
        )
    if not part.n_obs:
        raise InputError(f"Slice {name!r} has no spots. Leave it out.")
    if (part := pp.find_counts(part)).X is None:  # images or labels can still align it
        part = AnnData(sparse.csr_matrix((part.n_obs, 0)), part.obs, uns=part.uns, obsm=dict(part.obsm))
    xy = _access.lookup(part.obsm, keys.SPATIAL, f"The obsm of slice {name!r}")
    if xy.ndim != 2 or xy.shape[1] not in (2, 3):
        raise InputError(f"obsm['spatial'] of slice {name!r} has the shape {xy.shape}. It must hold x and y.")
    if keys.SLICE in part.obs and part.obs[keys.SLICE].nunique() > 1:
        raise InputError(f"{name!r} holds several slices in obs['slice']. Pass each under its own name.")
    return part


def _gene_totals(part: AnnData) -> np.ndarray:
    counts = part.X[:] if part.isbacked else part.X
    return np.asarray(counts.sum(axis=0), float).ravel()


def _match_genes(
    slices: Mapping[str, AnnData], min_slices: int, allow_disjoint: bool
) -> tuple[list[np.ndarray], np.ndarray]:
    """Each slice's columns in the result, -1 for genes left out, and which genes each slice measured.

    In a whole-transcriptome table that lists only detected genes, the commonest total of a gene is one count.
    A gene that such a table lacks is a true zero if, at its lowest rate in another slice, it could have
    gone undetected. Any other absent gene may have been renamed or filtered out, and is unmeasured.
    """
    parts, names = list(slices.values()), [f"slice {name!r}" for name in slices]
    columns = union_columns([part.var for part in parts], names, allow_disjoint=allow_disjoint)
    measured = np.zeros((len(parts), max(own.max(initial=-1) for own in columns) + 1), bool)
    for row, part, own in zip(measured, parts, columns, strict=True):
        row[own[_access.common_genes(part)]] = True
    if measured.all() or not measured.all(axis=0).any():
        return columns, measured
    totals, lowest_rate = [_gene_totals(part) for part in parts], np.full(measured.shape[1], np.inf)
    for row, total, own in zip(measured, totals, columns, strict=True):
        np.minimum.at(lowest_rate, own, np.where(row[own], total / max(total.sum(), 1), np.inf))
    kept = measured.sum(axis=0) >= min(min_slices, len(parts))
    for row, total in zip(measured, totals, strict=True):
        levels, times = np.unique(total, return_counts=True)
        if len(total) >= _TRANSCRIPTOME and levels[times.argmax()] == 1:
            row |= lowest_rate * total.sum() < _RARE
            kept |= row
    places = np.where(kept, np.cumsum(kept) - 1, -1)
    return [places[own] for own in columns], measured[:, kept]


def _record_genes(adata: AnnData, measured: np.ndarray, lost: list[int]) -> None:
    slices, kept, shared = adata.obs[keys.SLICE].cat, measured.sum(axis=1), measured.all(axis=0).sum()
    table = pd.DataFrame({"slice": list(slices.categories), "kept": kept, "lost": lost})
    _access.record(adata)["genes"] = table.assign(unmeasured=adata.n_vars - kept, shared=shared)
    if most := max(lost):
        log = logger.warning if most > adata.n_vars else logger.info
        log("Up to %d genes of a slice are left out: too few slices measured them. See `min_slices`.", most)
    if shared < adata.n_vars:
        panel = pd.factorize(np.array([row.tobytes() for row in measured], object))[0]
        adata.varm[keys.MEASURED] = measured[np.unique(panel, return_index=True)[1]].T.copy()
        adata.obs = adata.obs.rename(columns={keys.PANEL: f"{keys.PANEL}_given"})
        adata.obs[keys.PANEL] = panel[slices.codes]
        log = logger.warning if shared < kept.max() / 2 else logger.info
        log("All slices measured %d of the %d genes. Fits across slices use those.", shared, adata.n_vars)


def _join_var(parts: list[AnnData], columns: list[np.ndarray]) -> pd.DataFrame:
    """Each gene as the first slice that has it describes it."""
    seen = np.maximum.accumulate([-1, *(own.max(initial=-1) for own in columns)])
    tables = [part.var[own > last] for part, own, last in zip(parts, columns, seen, strict=False)]
    var = _join_tables([table for table in tables if len(table)] or tables[:1])
    return var.set_axis(unique_names(tables[0].index.append([table.index for table in tables[1:]])))


def _join_obs(slices: dict[str, AnnData]) -> pd.DataFrame:
    tables = []
    for part in slices.values():
        stale = [*_STALE, keys.SLICE, "barcode", *([keys.PANEL] if keys.MEASURED in part.varm else [])]
        tables.append(part.obs.drop(columns=stale, errors="ignore"))
    obs, given = _join_tables(tables), [table[keys.CONDITION] for table in tables if keys.CONDITION in table]
    if given and not pd.api.types.is_numeric_dtype(obs[keys.CONDITION]):
        # The first condition is the reference: first among a slice's categories, or else among the slices.
        order = [c.cat.categories if c.dtype == "category" else c.dropna().unique() for c in given]
        categories = list(dict.fromkeys(str(value) for values in order for value in values))
        obs[keys.CONDITION] = pd.Categorical(obs[keys.CONDITION].astype("string").astype(object), categories)
    codes = np.repeat(np.arange(len(slices)), list(map(len, tables)))
    obs.insert(0, keys.SLICE, pd.Categorical.from_codes(codes, list(slices), ordered=True))
    obs["barcode"] = np.concatenate([p.obs.get("barcode", p.obs_names).astype(str) for p in slices.values()])
    spots = pd.Index(np.concatenate([table.index.astype(str) for table in tables]), dtype=object)
    suffixes = np.array([f"-{name}" for name in slices], object)
    obs.index = spots if spots.is_unique else unique_names(spots + suffixes[codes])
    return obs


def _join_arrays(arrays: list[Any], spots: pd.Index) -> Any:
    if all(isinstance(array, pd.DataFrame) for array in arrays):
        return _join_tables(arrays).set_axis(spots)
    return sparse.vstack(arrays, "csr") if any(map(sparse.issparse, arrays)) else np.concatenate(arrays)


def _join_tables(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """All rows and columns, in types that h5ad can store: numbers stay numbers, and the rest is categorical."""
    if len(tables) == 1:
        return tables[0].reset_index(drop=True)
    joined = {}
    for key in dict.fromkeys(key for table in tables for key in table):
        given = [table[key] for table in tables if key in table]
        if len(given) == len(tables) and all(column.dtype == given[0].dtype != "object" for column in given):
            joined[key] = pd.concat(given, ignore_index=True)
        elif all(pd.api.types.is_numeric_dtype(column) for column in given):
            filled = [t[key].to_numpy() if key in t else np.full(len(t), np.nan) for t in tables]
            joined[key] = pd.to_numeric(pd.Series(np.concatenate(filled)))
        else:
            texts = [t.get(key, pd.Series(None, t.index, object)).astype("string") for t in tables]
            joined[key] = pd.concat(texts, ignore_index=True).astype(object).astype("category")
    return pd.DataFrame(joined, pd.RangeIndex(sum(map(len, tables))))
