"""Spatial coherence of each slice's clusters."""

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys
from stkit._core.threads import spread
from stkit.errors import InputError
from stkit.metrics.coherence import coherence_scores
from stkit.pp import counts


def coherence(
    adata: AnnData,
    groupby: str = keys.DOMAIN,
    *,
    n_permutations: int | None = None,
    layer: str | None = None,
    slice_key: str = keys.SLICE,
    spatial_key: str = keys.SPATIAL,
    rng: int = 0,
) -> pd.DataFrame:
    """`stkit.metrics.spatial_coherence` of `obs[groupby]` in each slice, or in a centre.

    Returns
    -------
    One row a `slice`: `labels` (the column's name), `spots`, `median_counts` (NaN without counts),
    `coherence`, and `kappa`, the agreement of adjacent spots from 0 (chance) to 1. Few counts or few spots
    alone lower the coherence, which is why they stand beside it.
    """
    labels = pd.Categorical(_access.lookup(adata.obs, groupby, "obs"))
    xy = _access.positions(adata, spatial_key, slice_key)
    try:
        totals = counts(adata, layer=layer, slice_key=slice_key) @ np.ones(adata.n_vars, np.float32)
    except InputError:
        if layer is not None:
            raise
        totals = np.full(adata.n_obs, np.nan)
    slices = _access.slice_rows(adata, slice_key)
    scores = spread(
        lambda rows: coherence_scores(xy[rows], labels[rows], n_permutations, rng), [*slices.values()]
    )
    table = [
        (name, groupby, len(rows), float(np.median(totals[rows])), *score)
        for (name, rows), score in zip(slices.items(), scores, strict=True)
    ]
    return pd.DataFrame(table, columns=["slice", "labels", "spots", "median_counts", "coherence", "kappa"])
