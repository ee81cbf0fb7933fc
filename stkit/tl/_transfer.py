"""Spread the labels of some spots to all the others."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys
from stkit._core import points
from stkit._core.neighbours import links, most_alike
from stkit._core.sampling import sample
from stkit.embedding.labels import carry, classify, row_shares
from stkit.embedding.smoothing import pool, slice_numbers
from stkit.errors import InputError
from stkit.tl._align import ensure_aligned, is_aligned, stored
from stkit.tl._embed import embed, embedding

MAX_LABELS = 1000
_EXAMPLES = 5000  # of a number, among which each spot finds its nearest in the embedding
_AVERAGED = 15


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
    column = _access.lookup(adata.obs, label_key, "obs")
    known = has_value(column)
    if source is not None:
        known &= np.isin(np.arange(adata.n_obs), _access.lookup(slices, str(source), f"obs[{slice_key!r}]"))
    if not known.any():
        place = "The data have" if source is None else f"Slice {source!r} has"
        raise InputError(
            f"{place} no labels in obs[{label_key!r}]. Label some spots, or name another column."
        )
    xy, rows = _access.positions(adata, slice_key=slice_key), list(slices.values())
    if source is not None or (len(slices) > 1 and adata.X is not None and adata.n_vars):
        ensure_aligned(adata, slice_key=slice_key)
    plans = _plans(adata, slice_key, only_good=source is None)

    averaged = is_continuous(column[known])
    codes, names = pd.factorize(column.where(known), sort=True)
    values, confidence = (
        np.where(known, column.to_numpy(float, na_value=np.nan) if averaged else codes, np.nan),
        1.0 * known,
    )
    if averaged or source is not None:
        values, confidence = _push(values, averaged, plans, xy, rows)
        confidence[~known] *= adata.obs[keys.CONFIDENCE].to_numpy()[~known] if plans.nnz else 0
    if (left := np.isnan(values)).any():
        if embedding_key == keys.EMBEDDING and embedding_key not in adata.obsm:
            embed(adata, slice_key=slice_key)
        z = embedding(adata, embedding_key, slice_key)
        if averaged:
            values[left], confidence[left] = average_nearest(z[known], values[known], z[left])
        else:
            found, sureness = spread_labels(z, codes, xy, rows, plans)
            values[left], confidence[left] = found[left], sureness[left]

    key = key_added or f"{label_key}_transferred"
    adata.obs[key] = values if averaged else like(column, names, values.astype(int))
    adata.obs[f"{key}_confidence"] = confidence


def has_value(column: pd.Series) -> np.ndarray:
    """Which entries are not missing, infinite or empty text."""
    return np.array(column.notna() & ~column.isin(["", np.inf, -np.inf]), bool)


def is_continuous(values: pd.Series) -> bool:
    """Whether these are measurements, and not labels such as cluster numbers, which are whole and repeat."""
    if values.dtype.kind not in "iuf":
        return False
    return bool((values % 1).any() or values.nunique() > min(100, max(len(values) / 5, 1)))


def like(column: pd.Series, names: pd.Index, codes: np.ndarray) -> pd.Categorical | np.ndarray:
    """`names[codes]`: as numbers if `column` holds numbers, and otherwise as categories in its order."""
    if column.dtype.kind in "iuf":
        return np.asarray(names.tolist())[codes]
    return pd.Categorical(names).take(codes)


def _plans(adata: AnnData, slice_key: str, *, only_good: bool) -> sparse.csr_matrix:
    """The plans of the stacked pairs, with the earlier slice in the rows. An outdated alignment has none."""
    if keys.ALIGNMENT not in adata.obsp or not is_aligned(adata, slice_key):
        return sparse.csr_matrix((adata.n_obs, adata.n_obs), dtype=np.float32)
    slices, pairs = _access.slice_rows(adata, slice_key), stored(adata)["pairs"]
    pairs = pairs[pairs["stacked"] & ((pairs["verdict"] == "good") | (not only_good))]
    a, b = (pd.Index(slices).get_indexer(pairs[end].astype(str)) for end in "ab")
    used = np.zeros((len(slices) + 1,) * 2, bool)  # the last row and column take slices that were dropped
    used[np.minimum(a, b), np.maximum(a, b)] = True
    number = slice_numbers(list(slices.values()))
    plans = sparse.coo_matrix(adata.obsp[keys.ALIGNMENT] + adata.obsp[keys.ALIGNMENT].T, dtype=np.float32)
    kept = used[number[plans.row], number[plans.col]]
    return sparse.csr_matrix((plans.data[kept], (plans.row[kept], plans.col[kept])), plans.shape)


def _push(
    values: np.ndarray, averaged: bool, plans: sparse.csr_matrix, xy: np.ndarray, slices: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The mean or the commonest value that the plans bring to each spot, and its share of the spot's mass.

    A spot that nothing reaches takes the nearest value in its slice. A slice that nothing reaches stays NaN.
    """
    known, filled = ~np.isnan(values), np.nan_to_num(values)
    if averaged:
        sums, shares = carry(sparse.csr_matrix(np.c_[filled, known]), known, plans, slices).toarray().T
        values = sums / np.where(shares > 0, shares, np.nan)
    else:
        arrived = carry(_one_hot(filled.astype(int)), known, plans, slices).tocoo()
        values, shares = np.full(len(known), np.nan), arrived.max(axis=1).toarray().ravel()
        largest = arrived.data == shares[arrived.row]
        values[arrived.row[largest]] = arrived.col[largest]
    for rows in slices:
        reached, missed = rows[shares[rows] > 0], rows[shares[rows] == 0]
        if len(reached) and len(missed):
            values[missed] = values[reached[points.nearest(xy[reached], xy[missed])[1][:, 0]]]
    return values, np.minimum(shares, 1, dtype=float)


def _one_hot(codes: np.ndarray) -> sparse.csr_matrix:
    """Spots × labels, with an empty row where the code is negative."""
    return links(np.maximum(codes, 0)[:, None], (codes >= 0)[:, None], codes.max() + 1)


def average_nearest(examples: np.ndarray, values: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean value of the nearest examples to each row of `z`, and how much less they vary than all do."""
    drawn = sample(len(examples), _EXAMPLES, np.random.default_rng(0))
    near = values[drawn][most_alike(examples[drawn], _AVERAGED, z)[1]]
    return near.mean(axis=1), np.clip(1 - near.var(axis=1) / (values.var() or 1), 0, 1)


def spread_labels(
    z: np.ndarray,
    codes: np.ndarray,
    xy: np.ndarray,
    slices: list[np.ndarray],
    plans: sparse.csr_matrix | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest code of every spot and its probability, given the codes that are not negative."""
    if codes.max() >= MAX_LABELS:
        raise InputError(
            f"There are {codes.max() + 1} different labels, and at most {MAX_LABELS} can be spread. "
            "Merge some, or store them as numbers if they are measurements."
        )
    present = np.flatnonzero(np.bincount(codes[codes >= 0]))
    pools = pool(xy, slices)
    mean, member = points.averager(pools.of_spot).astype(np.float32), _one_hot(pools.of_spot)
    marks = row_shares(mean @ _one_hot(codes))[:, present].toarray()
    joined = None if plans is None or not plans.nnz else (member.T @ (plans @ member)).tocsr()
    probabilities = classify(mean @ z, marks, pools.xy, pools.slices, joined)
    return present[probabilities.argmax(axis=1)][pools.of_spot], probabilities.max(axis=1)[pools.of_spot]
