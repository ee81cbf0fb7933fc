"""Many slices in one AnnData."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys, pp
from stkit.errors import InputError
from stkit.io._images import library, library_key
from stkit.io._limits import check_size
from stkit.io._text import logger

# What alignment wrote about other company is stale in a new combination.
_STALE = {keys.ALIGNED, keys.RIGID, keys.SPATIAL_3D, keys.STACK, keys.CONFIDENCE, keys.MATCHED}


def combine(slices: Mapping[str, AnnData]) -> AnnData:
    """Join single slices, given by name in section order, on the genes that all of them measure.

    Counts are taken from X, a counts layer or `raw`. Every `obs` column and tissue image is kept, and so are
    the layers and `obsm` arrays that all slices have. Barcodes are kept in `obs["barcode"]`; if any repeats,
    spots are named `barcode-slice`. `uns["stkit"]["genes"]` counts the genes that each slice kept and lost.
    """
    if not isinstance(slices, Mapping) or not slices:
        raise InputError("There are no named slices to combine. Pass a dictionary, like {'A': a, 'B': b}.")
    names = [str(name) for name in slices]
    if len(set(names)) < len(names) or not all(names):
        raise InputError(f"The slice names {names} are empty or repeated. Give each slice its own name.")
    for name, part in zip(names, slices.values(), strict=True):
        _check(name, part)
    parts = [pp.find_counts(part) for part in slices.values()]
    columns = pp.match_genes([part.var for part in parts], names=[f"slice {name!r}" for name in names])
    sizes = [part.n_obs for part in parts]
    check_size("The dataset", spots=sum(sizes), genes=len(columns[0]), slices=len(parts))

    def stacked(matrices: list[Any]) -> sparse.csr_matrix:
        blocks = []
        for stored, kept in zip(matrices, columns, strict=True):
            block = sparse.csr_matrix(stored if hasattr(stored, "astype") else stored[:], dtype=np.float32)
            blocks.append(block if np.array_equal(kept, np.arange(block.shape[1])) else block[:, kept])
        check_size("The dataset", nonzeros=sum(block.nnz for block in blocks))
        joined = sparse.vstack(blocks, format="csr")
        joined.sum_duplicates()
        return joined

    var = parts[0].var.iloc[columns[0]].copy()
    var.index = unique_names(var.index)
    adata = AnnData(stacked([part.X for part in parts]), obs=_join_obs(names, parts), var=var)
    for layer in parts[0].layers:
        if all(layer in part.layers for part in parts):
            adata.layers[layer] = stacked([part.layers[layer] for part in parts])
    for key in (key for key in parts[0].obsm if key not in _STALE):
        arrays = [part.obsm.get(key) for part in parts]
        if key == keys.SPATIAL:
            width = min(array.shape[1] for array in arrays)
            arrays = [np.asarray(array, dtype=float)[:, :width] for array in arrays]
        if (
            len(
                {(array is None, isinstance(array, pd.DataFrame), sparse.issparse(array)) for array in arrays}
            )
            > 1
        ):
            continue
        if isinstance(arrays[0], pd.DataFrame):
            adata.obsm[key] = pd.concat(arrays).set_axis(adata.obs_names)
        elif len({array.shape[1:] for array in arrays}) == 1:
            adata.obsm[key] = (
                sparse.vstack(arrays, "csr") if sparse.issparse(arrays[0]) else np.concatenate(arrays)
            )
    images = {library_key(name): library(part) for name, part in zip(names, parts, strict=True)}
    if any(images.values()):
        adata.uns["spatial"] = {key: entry for key, entry in images.items() if entry}
    if any("log1p" in part.uns for part in parts):
        adata.uns["log1p"] = {"base": None}
    lost = [part.n_vars - adata.n_vars for part in parts]
    record = _access.record(adata)
    record["genes"] = pd.DataFrame({"slice": names, "kept": adata.n_vars, "lost": lost})
    inputs = [part.uns.get(keys.UNS, {}).get("inputs") for part in parts]
    if known := [
        t.assign(slice=n) for n, t in zip(names, inputs, strict=True) if t is not None and len(t) == 1
    ]:
        record["inputs"] = pd.concat(known, ignore_index=True)
    if any(lost):
        log = logger.warning if max(lost) > adata.n_vars else logger.info
        log("Kept the %d genes that all slices share; a slice lost at most %d.", adata.n_vars, max(lost))
    return adata


def _check(name: str, part: AnnData) -> None:
    if not isinstance(part, AnnData):
        raise InputError(
            f"Slice {name!r} is a {type(part).__name__}, not an AnnData. For files use read_slices."
        )
    if 0 in part.shape or (part.X is None and pp.find_counts(part) is part):
        raise InputError(f"Slice {name!r} has no spots, no genes or no X. Leave it out, or put counts in X.")
    xy = _access.lookup(part.obsm, keys.SPATIAL, f"The obsm of slice {name!r}")
    if xy.ndim != 2 or xy.shape[1] not in (2, 3):
        raise InputError(f"obsm['spatial'] of slice {name!r} has the shape {xy.shape}. It must hold x and y.")
    if keys.SLICE in part.obs and part.obs[keys.SLICE].nunique() > 1:
        raise InputError(f"{name!r} holds several slices in obs['slice']. Pass each under its own name.")


def unique_names(names: pd.Index) -> pd.Index:
    """Repeated names numbered as scanpy does: A, A-1, A-2."""
    from anndata.utils import make_index_unique

    return make_index_unique(pd.Index(names.astype(str).to_numpy(), dtype=object))


def _join_obs(names: list[str], parts: list[AnnData]) -> pd.DataFrame:
    tables = [part.obs.drop(columns=[*_STALE, keys.SLICE], errors="ignore") for part in parts]
    obs = pd.DataFrame(index=pd.RangeIndex(sum(map(len, tables))))
    for key in dict.fromkeys(key for table in tables for key in table):
        given = [table[key] for table in tables if key in table]
        numeric = all(pd.api.types.is_numeric_dtype(column) for column in given)
        if numeric or (len(given) == len(tables) and all(c.dtype == given[0].dtype != object for c in given)):
            filled = [t[key].to_numpy() if key in t else np.full(len(t), np.nan) for t in tables]
            joined = pd.Series(np.concatenate(filled))
            obs[key] = pd.to_numeric(joined) if numeric else joined.astype(given[0].dtype)
        else:  # text, or types that differ between slices
            filled = [t[key] if key in t else pd.Series(None, t.index, object) for t in tables]
            obs[key] = (
                pd.concat([c.astype("string") for c in filled], ignore_index=True)
                .astype(object)
                .astype("category")
            )
    codes = np.repeat(np.arange(len(names)), [len(table) for table in tables])
    obs.insert(0, keys.SLICE, pd.Categorical.from_codes(codes, names, ordered=True))
    spots = pd.Index(np.concatenate([table.index.astype(str) for table in tables]))
    obs["barcode"] = np.concatenate([t.get("barcode", t.index).astype(str) for t in tables])
    obs.index = spots if spots.is_unique else unique_names(spots + "-" + np.array(names, dtype=object)[codes])
    return obs
