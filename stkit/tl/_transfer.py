"""Carry labels from one slice to the others."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys
from stkit._core import points
from stkit.errors import InputError
from stkit.tl._align import align, is_aligned, stored


def transfer_labels(
    adata: AnnData, label_key: str, *, source: str, slice_key: str = keys.SLICE, key_added: str | None = None
) -> None:
    """Push the labels of slice `source` along the plans, aligning first if need be.

    Writes `obs[f"{label_key}_transferred"]`, or `key_added`, and the same name with `_confidence`: the share of a
    spot's mass that came from that label, times the confidence of its alignment. A spot that no labelled mass
    reaches takes the nearest label, with confidence 0. Slices outside the source's stack get no label.
    """
    rows = _access.slice_rows(adata, slice_key)
    origin = _access.lookup(rows, source, f"obs[{slice_key!r}]")
    labels = pd.Categorical(_access.lookup(adata.obs, label_key, "obs").iloc[origin])
    known = np.flatnonzero(labels.codes >= 0)
    if not len(known):
        raise InputError(
            f"Slice {source!r} has no labels in obs[{label_key!r}]. Name a labelled slice as `source`."
        )
    if not is_aligned(adata, slice_key):
        align(adata, slice_key=slice_key)
    pairs = stored(adata)["pairs"]
    links = [
        (a, b)
        for a, b, used in zip(pairs["a"], pairs["b"], pairs["stacked"], strict=True)
        if used and a in rows and b in rows
    ]
    plans = adata.obsp[keys.ALIGNMENT] + adata.obsp[keys.ALIGNMENT].T
    xy = _access.positions(adata, keys.ALIGNED)

    codes, confidence = np.full(adata.n_obs, -1), np.zeros(adata.n_obs)
    shape = len(origin), len(labels.categories)
    pending = [(source, sparse.csr_matrix((np.ones(len(known)), (known, labels.codes[known])), shape))]
    seen = {source}
    while pending:
        name, shares = pending.pop()
        spots = rows[name]
        top, entries = shares.max(axis=1).toarray().ravel(), shares.tocoo()
        largest, unreached = entries.data == top[entries.row], spots[top == 0]
        codes[spots[entries.row[largest]]] = entries.col[largest]
        codes[unreached] = labels.codes[known][points.nearest(xy[origin[known]], xy[unreached])[1][:, 0]]
        confidence[spots] = top.clip(max=1) * (
            1 if name == source else adata.obs[keys.CONFIDENCE].to_numpy()[spots]
        )
        for other in sorted({end for link in links if name in link for end in link} - seen):
            plan = plans[rows[other]][:, spots]
            received = np.asarray(plan.sum(axis=1))
            pending.append((other, (plan @ shares).multiply(1 / np.maximum(received, 1e-300)).tocsr()))
            seen.add(other)
    key = key_added or f"{label_key}_transferred"
    adata.obs[key] = pd.Categorical.from_codes(codes, labels.categories)
    adata.obs[f"{key}_confidence"] = confidence
