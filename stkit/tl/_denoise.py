"""Denoised expression, and a check of it on held-out counts."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys, pp
from stkit._core.neighbours import neighbourhood_means
from stkit._core.pca import principal_axes
from stkit._core.points import nearest
from stkit._core.sampling import sample
from stkit._core.sums import weighted_sums
from stkit._core.threads import one_blas_thread
from stkit.embedding import decoder
from stkit.embedding.genes import variable_genes
from stkit.errors import InputError
from stkit.tl._embed import embed
from stkit.tl._embedded import embedding, records
from stkit.tl._groups import gene_columns

_DEFAULT_GENES = 3000
_DEFAULT_VALUES = 2**29  # 2 GB
_CHECKED_SLICES = 8
_CHECKED_VALUES = 2**22


def fit_decoder(
    adata: AnnData,
    *,
    embedding_key: str = keys.EMBEDDING,
    layer: str | None = None,
    slice_key: str = keys.SLICE,
    rng: int | np.random.Generator = 0,
) -> None:
    """Fit the decoder for all genes, into `uns["stkit"]["decoder"]` and `obsm["X_decoder"]`."""
    z, counts = embedding(adata, embedding_key, slice_key), pp.counts(adata, layer=layer, slice_key=slice_key)
    measured, panel = _access.panels(adata)
    fitted, code = decoder.fit_decoder(counts, z, measured, panel, np.random.default_rng(rng))
    record = asdict(fitted) | {"genes": adata.var_names.to_numpy(object)}
    if not measured.all():  # the panel travels with the code, so that any subset of spots decodes rightly
        record["measured"], code = measured, np.c_[code, panel.astype(np.float32)]
    adata.obsm[keys.DECODER_CODE], _access.record(adata)["decoder"] = code, record


def decode(adata: AnnData, genes: str | Sequence[str]) -> np.ndarray:
    """Denoised values, spots by `genes`, from the stored decoder. NaN where a slice did not measure the gene."""
    stored = records(adata, "decoder")
    if not stored or keys.DECODER_CODE not in adata.obsm:
        raise InputError("These results hold no decoder. Run stkit.tl.fit_decoder or stkit.tl.denoise first.")
    return _decoded(adata, gene_columns(pd.Index(stored["genes"]), genes))


def _decoded(adata: AnnData, columns: np.ndarray) -> np.ndarray:
    stored, code = records(adata, "decoder"), np.asarray(adata.obsm[keys.DECODER_CODE])
    fitted = decoder.Decoder(stored["hidden"], stored["slope"], stored["output"])
    if "measured" not in stored:
        return fitted(code, columns)
    values = fitted(code[:, :-1], columns)
    values[~stored["measured"][:, columns][code[:, -1].astype(int)]] = np.nan
    return values


def denoise(
    adata: AnnData,
    *,
    genes: str | Sequence[str] | None = None,
    embedding_key: str = keys.EMBEDDING,
    layer: str | None = None,
    slice_key: str = keys.SLICE,
    rng: int | np.random.Generator = 0,
) -> AnnData:
    """Fit the decoder, as `fit_decoder` does, and return denoised log1p counts per 10,000.

    Parameters
    ----------
    genes
        Any genes; they are NaN in slices that did not measure them. By default, the 3,000 most variable of those
        that all slices measured, or as many as fit in 2 GB.

    Returns
    -------
    A new, dense AnnData with the same `obs` and `obsm`.
    """
    if genes is None:
        counts, common = pp.counts(adata, layer=layer, slice_key=slice_key), _access.common_genes(adata)
        slices = list(_access.slice_rows(adata, slice_key).values())
        n_genes = min(_DEFAULT_GENES, _DEFAULT_VALUES // adata.n_obs)
        priority = np.ravel(counts.sum(axis=0))[common]  # fills the places that variable genes leave
        priority[variable_genes(counts[:, common], slices, n_genes)] = np.inf
        columns = np.sort(common[np.argsort(-priority, kind="stable")[:n_genes]])
    else:
        columns = gene_columns(adata.var_names, genes)
    fit_decoder(adata, embedding_key=embedding_key, layer=layer, slice_key=slice_key, rng=rng)
    values = _decoded(adata, columns)
    obsm = {name: value.copy() for name, value in adata.obsm.items() if name != keys.DECODER_CODE}
    uns = {"log1p": {"base": None}, keys.UNS: {"denoised": True}}  # so that no verb takes these for counts
    return AnnData(values, obs=adata.obs.copy(), var=adata.var.iloc[columns].copy(), obsm=obsm, uns=uns)


@one_blas_thread
def check_denoising(
    adata: AnnData,
    *,
    max_spots: int = 4000,
    layer: str | None = None,
    slice_key: str = keys.SLICE,
    spatial_key: str = keys.SPATIAL,
    rng: int | np.random.Generator = 0,
) -> pd.DataFrame:
    """Split the counts into random halves, and see how well denoising one half predicts the other.

    An embedding and a decoder are fitted afresh on the first half, so neither saw the second.

    Parameters
    ----------
    max_spots
        Larger data are checked on a central patch of each of up to eight slices.

    Returns
    -------
    One row a `method`, with its mean squared `error` in log1p counts per 10,000 over the genes that all
    slices measured, and that error `relative` to no denoising. It is empty if the values are not whole counts,
    which cannot be split.
    """
    random = np.random.default_rng(rng)
    counts = pp.counts(adata, layer=layer, slice_key=slice_key)
    xy = _access.positions(adata, spatial_key, slice_key)
    slices = list(_access.slice_rows(adata, slice_key).values())
    if adata.n_obs > max_spots:
        slices = [slices[number] for number in sample(len(slices), _CHECKED_SLICES, random)]
        size = max(max_spots // len(slices), 1)
        slices = [rows[nearest(xy[rows], np.median(xy[rows], axis=0)[None], size)[1][0]] for rows in slices]
    rows = np.concatenate(slices)
    counts, xy = counts[rows][:, _access.common_genes(adata)], xy[rows]
    first, second = decoder.halves(counts, random)
    if (counts.data != counts.data.round()).any() or not (first.nnz and second.nnz):
        return pd.DataFrame({"method": np.array([], str), "error": [], "relative": []})
    half = AnnData(first, obsm={keys.SPATIAL: xy})
    half.obs[keys.SLICE] = np.repeat(np.arange(len(slices)), [len(own) for own in slices])
    embed(half, rng=random)
    fit_decoder(half, rng=random)

    x, scored = pp.log_normalize(first), sample(len(rows), 1 + _CHECKED_VALUES // first.shape[1], random)
    seen, held_out = x[scored].toarray(), pp.log_normalize(second[scored]).toarray()
    mean, axes = np.asarray(x.mean(axis=0)), principal_axes(x, None, 15, random)
    around = neighbourhood_means(xy, list(_access.slice_rows(half).values()), 15)
    guesses = {
        "stkit": _decoded(half[scored], np.arange(x.shape[1])),
        "Rank-15 PCA": (seen - mean) @ axes @ axes.T + mean,
        "15-neighbour mean": weighted_sums(around[scored], x),
        "No denoising": seen,
    }
    errors = np.array([np.square(guess - held_out).mean(dtype=float) for guess in guesses.values()])
    return pd.DataFrame(
        {"method": list(guesses), "error": errors, "relative": errors / max(errors[-1], 1e-12)}
    )
