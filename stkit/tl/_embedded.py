"""What the verbs around an embedding read from an AnnData."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys
from stkit.embedding.smoothing import Pools, pool, slice_numbers
from stkit.errors import InputError
from stkit.tl._groups import groups_of


def embedding(adata: AnnData, key: str, slice_key: str = keys.SLICE) -> np.ndarray:
    """`obsm[key]`, checked, or one column for each category of `obs[key]`, such as cell types."""
    if key not in adata.obsm and key in adata.obs:
        return pd.get_dummies(groups_of(adata, key)).to_numpy(np.float32)
    if key == keys.EMBEDDING and key not in adata.obsm:
        raise InputError(f"obsm has no {key!r}. Run stkit.tl.embed first, or name another `embedding_key`.")
    return _access.finite_rows(adata, key, slice_key)


def records(adata: AnnData, kind: str) -> dict[str, Any]:
    """`uns["stkit"][kind]`, or an empty stand-in."""
    return adata.uns.get(keys.UNS, {}).get(kind, {})


def embedded_genes(adata: AnnData, key: str = keys.EMBEDDING) -> np.ndarray:
    """Column numbers of the genes that the embedding used or, without a record, that all slices measured."""
    common, genes = _access.common_genes(adata), records(adata, "embeddings").get(key, {}).get("genes", [])
    used = common[adata.var_names[common].isin(genes)]
    return used if len(used) else common


def pools_of(adata: AnnData, slice_key: str = keys.SLICE, spatial_key: str = keys.SPATIAL) -> Pools:
    """The pools in which the spots are embedded and clustered."""
    slices = list(_access.slice_rows(adata, slice_key).values())
    return pool(_access.positions(adata, spatial_key, slice_key), slices)


def stacked_plans(adata: AnnData, slice_key: str, verdicts: Collection[str] = ("good",)) -> sparse.csr_matrix:
    """The plans of stacked pairs with these verdicts, the earlier slice in the rows. An outdated alignment has none."""
    none = sparse.csr_matrix((adata.n_obs, adata.n_obs), dtype=np.float32)
    if not verdicts or keys.ALIGNMENT not in adata.obsp:
        return none
    from stkit.tl._align import is_aligned  # a fifth of a second

    if not is_aligned(adata, slice_key):
        return none
    slices, pairs = _access.slice_rows(adata, slice_key), records(adata, keys.ALIGNMENT)["pairs"]
    pairs = pairs[pairs["stacked"] & pairs["verdict"].isin(verdicts)]
    a, b = (pd.Index(slices).get_indexer(pairs[end].astype(str)) for end in "ab")
    used = np.zeros((len(slices) + 1,) * 2, bool)  # the last row and column take slices that were dropped
    used[np.minimum(a, b), np.maximum(a, b)] = True
    number = slice_numbers(list(slices.values()))
    plans = sparse.coo_matrix(adata.obsp[keys.ALIGNMENT] + adata.obsp[keys.ALIGNMENT].T, dtype=np.float32)
    kept = used[number[plans.row], number[plans.col]]
    return sparse.csr_matrix((plans.data[kept], (plans.row[kept], plans.col[kept])), plans.shape)
