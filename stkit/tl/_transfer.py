"""Spread the labels of some spots to all the others."""

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys
from stkit.embedding.labels import predict, push
from stkit.errors import InputError
from stkit.tl._align import ensure_aligned
from stkit.tl._embed import embed
from stkit.tl._embedded import embedding, pools_of, stacked_plans


class Column:
    """A column of `obs` as `values`: measurements, or the codes of its labels; NaN where missing or empty.

    Numbers that are whole and repeat, such as those of clusters, are labels.
    """

    def __init__(self, column: pd.Series, rows: np.ndarray | slice = slice(None)) -> None:
        """Only `rows` are read."""
        known = np.zeros(len(column), bool)
        known[rows] = True
        known &= (column.notna() & ~column.isin(["", np.inf, -np.inf])).to_numpy()
        self.is_numeric, given = column.dtype.kind in "iuf", column[known]
        codes, self.names = pd.factorize(given, sort=True)
        repeats = len(self.names) <= np.clip(len(given) / 5, 1, 100)
        self.averaged = self.is_numeric and bool((given % 1).any() or not repeats)
        self.known, self.values = known, np.full(len(column), np.nan)
        self.values[known] = given if self.averaged else codes

    def like(self, values: np.ndarray) -> pd.Categorical | np.ndarray:
        """Other `values` in the column's own terms: as numbers, or as categories in its order."""
        if self.averaged:
            return values
        names = np.asarray(self.names.tolist()) if self.is_numeric else pd.Categorical(self.names)
        return names[values.astype(int)]


def transfer_labels(
    adata: AnnData,
    label_key: str,
    *,
    source: str | None = None,
    embedding_key: str = keys.EMBEDDING,
    slice_key: str = keys.SLICE,
    key_added: str | None = None,
) -> None:
    """Give every spot a value of `obs[label_key]`, from the spots that have one. Those keep their own.

    Labels are spread by the embedding, by spatial neighbours and by the pairs whose alignment is good, so they
    reach other specimens too. It aligns and embeds first if need be.

    Parameters
    ----------
    source
        Use only this slice's values, and push them along the plans of its stack. Only the slices outside that
        stack are labelled by the embedding.

    Notes
    -----
    Writes `obs[key_added]`, by default `f"{label_key}_transferred"`, and the same name with `_confidence`, from
    0 to 1. Numbers stay numbers: a few whole ones are taken as labels, and any others are averaged.
    """
    slices = _access.slice_rows(adata, slice_key)
    rows = slice(None) if source is None else _access.lookup(slices, str(source), f"obs[{slice_key!r}]")
    column = Column(_access.lookup(adata.obs, label_key, "obs"), rows)
    known = column.known
    if not known.any():
        place = "The data have" if source is None else f"Slice {source!r} has"
        raise InputError(
            f"{place} no labels in obs[{label_key!r}]. Label some spots, or name another column."
        )
    if source is not None or (len(slices) > 1 and adata.X is not None and adata.n_vars):
        ensure_aligned(adata, slice_key=slice_key)
    plans = stacked_plans(adata, slice_key, ["good"] if source is None else ["good", "doubtful", "no match"])

    values, confidence = column.values.copy(), 1.0 * known
    if column.averaged or source is not None:
        xy = _access.positions(adata, slice_key=slice_key)
        values, confidence = push(values, column.averaged, plans, xy, list(slices.values()))
        confidence[~known] *= adata.obs[keys.CONFIDENCE].to_numpy()[~known] if plans.nnz else 0
    if (left := np.isnan(values)).any():
        if embedding_key == keys.EMBEDDING and embedding_key not in adata.obsm:
            embed(adata, slice_key=slice_key)
        z, pools = embedding(adata, embedding_key, slice_key), pools_of(adata, slice_key)
        values[left], confidence[left] = predict(column.values, column.averaged, z, pools, plans)[:, left]

    key = key_added or f"{label_key}_transferred"
    adata.obs[key], adata.obs[f"{key}_confidence"] = column.like(values), confidence
