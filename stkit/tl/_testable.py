"""Expression that a statistical test may use: measured, on the scale of counts, and with known depths."""

import math

import numpy as np
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys, pp
from stkit._core.rows import row_sums, scale_rows, with_data
from stkit.errors import InputError
from stkit.metrics.differential import survey

_SAMPLE = 256


def testable(adata: AnnData, layer: str | None, slice_key: str) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Counts, or logs undone, and the factor that turns each spot's into counts per 10,000.

    Normalised logs keep their normalisation, which may rest on genes that have since been dropped.
    """
    try:
        counts = pp.counts(adata, layer=layer, slice_key=slice_key)
    except InputError:
        logs = _access.matrix(adata, layer, slice_key)
        fractions, slices = row_sums(logs, logs.data % 1), _access.slice_rows(adata, slice_key).values()
        in_range = 0 <= logs.data.min() <= logs.data.max() < 30
        if not (in_range and all(fractions[rows].any() for rows in slices)):
            raise
        refuse_fitted(adata, logs)
        log_base = _log_of_base(logs, adata.uns.get("log1p", {}).get("base"))
        values = with_data(logs, np.expm1(logs.data * log_base))
        if (whole := _rounded(values)) is None:
            refuse_fitted(adata, values)
            return _unnormalized(values)
        counts = whole
    refuse_fitted(adata, counts)
    depths = _depths(adata, counts)
    return counts, 1e4 / np.where(depths > 0, depths, np.inf)


def _rounded(values: sparse.csr_matrix) -> sparse.csr_matrix | None:
    """`values` without their rounding errors, if nearly all are whole numbers; else None."""
    whole = values.data.round()
    close = np.abs(values.data - whole) < 0.01
    return with_data(values, np.where(close, whole, values.data)) if close.mean() > 0.9 else None


def _unnormalized(values: sparse.csr_matrix) -> tuple[sparse.csr_matrix, np.ndarray]:
    """The counts and factors of normalised values, if each spot's least is one count; else the values."""
    totals, units = row_sums(values), survey(values.indptr, values.indices, values.data, values.shape[1])[1]
    target_sum = totals[totals > 0].mean()
    counts = _rounded(scale_rows(values, 1 / np.where(units > 0, units, 1)))
    if counts is None:
        return values, np.full(len(units), 1e4 / target_sum)
    if np.allclose(totals[totals > 0], target_sum, rtol=1e-4):  # exact factors keep ties tied
        return counts, 1e4 / np.where(totals > 0, row_sums(counts), np.inf)
    return counts, units * 1e4 / target_sum


def _depths(adata: AnnData, counts: sparse.csr_matrix) -> np.ndarray:
    """Each spot's total, scaled to the share of its panel's counts that lies in the genes of all panels."""
    totals, (measured, panel) = row_sums(counts), _access.panels(adata)
    if len(measured) == 1:
        return totals
    common = np.bincount(panel, counts @ measured.all(axis=0).astype(np.float32))
    return totals * (common / np.bincount(panel, totals))[panel] if common.all() else totals


def _log_of_base(logs: sparse.csr_matrix, recorded: float | None) -> float:
    """The natural log of the base that, undone, gives spots equal totals or multiples of their least value."""
    sample = logs[:: 1 + logs.shape[0] // _SAMPLE]
    spots = [
        spot[spot > 0].astype(float) for spot in np.split(sample.data, sample.indptr[1:-1]) if spot.any()
    ]

    def misfit(log_base: float) -> float:
        undone = [np.expm1(log_base * spot) for spot in spots]
        totals = np.array([spot.sum() for spot in undone])
        multiples = np.concatenate([np.unique(spot / spot.min())[1:3] for spot in undone])
        remainder = np.median(np.abs(multiples - multiples.round())) if len(multiples) else np.inf
        return min(totals.std() / totals.mean(), remainder)

    options = np.log([recorded or math.e, math.e, 2, 10]).tolist()
    return next((option for option in options if misfit(option) < 0.02), options[0])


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
