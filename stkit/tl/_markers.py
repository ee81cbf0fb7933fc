"""Marker genes of groups of spots."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse, special

from stkit import _access, keys, pp
from stkit._core import points
from stkit._core.rows import log_normalize, row_sums, with_data
from stkit.errors import InputError
from stkit.metrics.differential import adjust, rank_sums

_SAMPLE = 256


def markers(
    adata: AnnData,
    groupby: str = keys.DOMAIN,
    *,
    groups: str | Sequence[Any] | None = None,
    layer: str | None = None,
    slice_key: str = keys.SLICE,
) -> pd.DataFrame:
    """Two-sided Wilcoxon rank-sum tests of each group of `obs[groupby]` against all other labelled spots.

    Counts, or a centre's `X`, are log-normalised first. Low-rank and denoised values are refused.

    Parameters
    ----------
    groups
        Which to test; all by default. An inner list is tested as one set: `["L1", ["L2", "L3"]]`.

    Returns
    -------
    One row for each `group` and `gene`, best first: its `rank`, the z `score`, `auc`, `log2_fold_change`,
    the share of spots with the gene (`fraction_in`, `fraction_out`), `p_value` and `p_adjusted`.
    """
    labels = pd.Categorical(_access.lookup(adata.obs, groupby, "obs")).remove_unused_categories()
    sets = _sets(labels, groups, groupby)
    values, codes = _measured(adata, layer, slice_key), labels.codes
    if (codes < 0).any():
        values, codes = values[codes >= 0], codes[codes >= 0]
    ranks, ties = rank_sums(values, codes)
    members, sizes, n = points.averager(codes).sign().astype(np.float32), np.bincount(codes), len(codes)
    totals, detected = (
        (members @ with_data(values, data)).toarray().astype(float)
        for data in (np.expm1(values.data), np.sign(values.data))
    )

    def test(name: str, inside: np.ndarray) -> pd.DataFrame:
        n_in, n_out = float(sizes[inside].sum()), float(sizes[~inside].sum())
        excess = ranks[inside].sum(axis=0) - n_in * (n + 1) / 2
        score = excess / np.sqrt(np.maximum(n_in * n_out / 12 * (n + 1 - ties / (n * (n - 1))), 1e-12))
        mean_in, mean_out = totals[inside].sum(axis=0) / n_in, totals[~inside].sum(axis=0) / n_out
        p_values = 2 * special.ndtr(-np.abs(score))
        table = pd.DataFrame(
            {
                "group": name,
                "gene": adata.var_names,
                "rank": 0,
                "score": score,
                "auc": 0.5 + excess / (n_in * n_out),
                "log2_fold_change": np.log2((mean_in + 0.01) / (mean_out + 0.01)),
                "fraction_in": detected[inside].sum(axis=0) / n_in,
                "fraction_out": detected[~inside].sum(axis=0) / n_out,
                "p_value": p_values,
                "p_adjusted": adjust(p_values),
            }
        )
        return table.sort_values("score", ascending=False, kind="stable").assign(
            rank=np.arange(len(table)) + 1
        )

    return pd.concat([test(name, inside) for name, inside in sets], ignore_index=True)


def _sets(labels: pd.Categorical, groups: Any, groupby: str) -> list[tuple[str, np.ndarray]]:
    """Each test's name, and which categories it takes in."""
    places = {str(name): place for place, name in enumerate(labels.categories)}
    if not 2 <= len(places) <= 1000:
        raise InputError(
            f"obs[{groupby!r}] has {len(places)} different values. Markers need 2 to 1,000 groups."
        )
    sets = []
    for entry in (
        places
        if groups is None
        else groups
        if np.iterable(groups) and not isinstance(groups, str)
        else [groups]
    ):
        names = [str(name) for name in ([entry] if np.isscalar(entry) else entry)]
        inside = np.isin(
            np.arange(len(places)), [_access.lookup(places, name, f"obs[{groupby!r}]") for name in names]
        )
        sets.append((" + ".join(names), inside))
    if not sets or any(inside.all() or not inside.any() for _, inside in sets):
        raise InputError("Each set in `groups` must take in some groups and leave out others.")
    return sets


def _measured(adata: AnnData, layer: str | None, slice_key: str) -> sparse.csr_matrix:
    """Log-normalised measurements. Values that are logged in every slice stand as they are."""
    try:
        counts = pp.counts(adata, layer=layer, slice_key=slice_key)
    except InputError:
        logs = _access.matrix(adata, layer, slice_key)
        fractions, slices = row_sums(logs, logs.data % 1), _access.slice_rows(adata, slice_key).values()
        if not (
            all(fractions[rows].any() for rows in slices) and 0 <= logs.data.min() <= logs.data.max() < 30
        ):
            raise
        refuse_fitted(adata, logs)
        refuse_fitted(adata, logs.expm1())
        return logs
    refuse_fitted(adata, counts)
    return log_normalize(counts)


def refuse_fitted(adata: AnnData, values: sparse.csr_matrix) -> None:
    """Refuse what `denoise` returned, a centre's WH, and whatever else lacks noise in most directions."""
    rows = slice(None, None, 1 + values.shape[0] // _SAMPLE)
    genes = np.argsort(-values[rows].count_nonzero(axis=0), kind="stable")[:_SAMPLE]
    sample = values[rows][:, genes].toarray().astype(float)
    if not (sample % 1).any():
        return
    spread = sample.std(axis=0)
    standard = (sample - sample.mean(axis=0))[:, spread > 0] / spread[spread > 0]
    strengths = np.linalg.svd(standard, compute_uv=False)[:-1] ** 2
    weak = strengths[len(strengths) // 2 :].sum() < 1e-4 * strengths.sum()
    is_product = (
        keys.NMF in adata.obsm
        and "nmf" in adata.varm
        and np.allclose(
            sample, np.asarray(adata.obsm[keys.NMF])[rows] @ np.asarray(adata.varm["nmf"])[genes].T, atol=0
        )
    )
    if (
        (weak and len(strengths) > 16 and np.mean(sample > 0) > 0.5)
        or is_product
        or adata.uns.get(keys.UNS, {}).get("denoised")
    ):
        raise InputError(
            "These values are low-rank or denoised, and their small variance would make nearly every gene "
            "significant. Test the measured counts, or a centre's X."
        )
