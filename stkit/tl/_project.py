"""Label new slices from saved results."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys, pp
from stkit._core.points import averager
from stkit._core.rows import mix_rows
from stkit._core.sampling import sample
from stkit._core.threads import one_blas_thread
from stkit.embedding.projection import Reference
from stkit.embedding.smoothing import Pools, pool
from stkit.errors import InputError
from stkit.tl._embed import embedding
from stkit.tl._transfer import average_nearest, has_value, is_continuous, like, spread_labels

_EXAMPLES = 6000
_FEWEST_GENES = 30  # of the embedding's; with fewer, all shared genes are used


@one_blas_thread
def project(
    new: AnnData,
    reference: AnnData,
    label_key: str = keys.DOMAIN,
    *,
    embedding_key: str = keys.EMBEDDING,
    layer: str | None = None,
    slice_key: str = keys.SLICE,
    key_added: str | None = None,
    rng: int | np.random.Generator = 0,
) -> None:
    """Label each slice of `new` with the values of `reference.obs[label_key]`. The reference stays as it is.

    The reference needs counts and an embedding, as saved results have. The new slices need counts and positions,
    and may have other genes or come from another platform. They are not aligned, and each is labelled on its own.

    Parameters
    ----------
    layer, slice_key
        Of `new`.

    Notes
    -----
    Writes `new.obs[key_added]`, by default `label_key`, the same name with `_confidence`, and `new.obs["novelty"]`.
    Novelty runs from 0 to 1. Above 0.5, a spot lies further from the reference than 99% of the reference's own.
    """
    column = _access.lookup(reference.obs, label_key, "The reference's obs")
    known, z = has_value(column), embedding(reference, embedding_key)
    if not known.any():
        raise InputError(f"The reference has no labels in obs[{label_key!r}]. Name another column.")
    theirs, ours = _genes(reference, new, embedding_key)
    reference_counts, units = pooled_counts(reference, theirs, None, keys.SLICE)
    counts, pools = pooled_counts(new, ours, layer, slice_key)
    for name, rows in zip(_access.slice_rows(new, slice_key), pools.slices, strict=True):
        if not (counts[rows].data.any() and reference_counts.data.any()):
            raise InputError(f"Slice {name!r} and the reference have no counts of the same genes. Drop it.")

    averaged = is_continuous(column[known])
    codes, names = pd.factorize(column.where(known).iloc[units.first_spots], sort=True)
    z = averager(units.of_spot).astype(z.dtype) @ z
    targets = (z / max(np.sqrt(z.var(axis=0).sum()), 1e-20)).astype(np.float32)
    if not averaged:  # the directions that tell labels apart are kept, however faint
        targets = np.c_[targets, np.float32(5) * (codes[:, None] == np.arange(min(len(names), 100)))]
    fitted = Reference(reference_counts, units.xy, units.slices, targets)

    seed, results = np.random.default_rng(rng).integers(2**63), np.empty((3, len(pools.xy)))
    for rows in pools.slices:
        random = np.random.default_rng(seed)
        sides = np.flatnonzero(codes >= 0), np.flatnonzero(codes < 0)
        share = min(1, _EXAMPLES / len(codes))
        examples = sides[0][sample(len(sides[0]), _EXAMPLES, random)]
        unlabelled = sides[1][sample(len(sides[1]), int(share * len(sides[1])), random)]
        old, placed, results[2, rows] = fitted.place(
            counts[rows], pools.xy[rows], np.r_[examples, unlabelled], random
        )
        old = old[: len(examples)]
        if averaged:
            results[:2, rows] = average_nearest(old, names.to_numpy(float)[codes[examples]], placed)
        else:
            both = np.split(np.arange(len(old) + len(rows)), [len(old)])
            marks, xy = (
                np.r_[codes[examples], np.full(len(rows), -1)],
                np.r_[units.xy[examples], pools.xy[rows]],
            )
            results[:2, rows] = np.array(spread_labels(np.r_[old, placed], marks, xy, both))[:, len(old) :]

    key, (values, confidence, novel) = key_added or label_key, results[:, pools.of_spot]
    new.obs[key] = values if averaged else like(column, names, values.astype(int))
    new.obs[f"{key}_confidence"], new.obs[keys.NOVELTY] = confidence, novel
    _access.record(new).get("domains", {}).pop(key, None)  # it described the column that this replaces
    new.uns.pop(f"{key}_colors", None)
    if f"{label_key}_colors" in reference.uns:
        new.uns[f"{key}_colors"] = list(reference.uns[f"{label_key}_colors"])


def _genes(reference: AnnData, new: AnnData, embedding_key: str) -> tuple[np.ndarray, np.ndarray]:
    """Column numbers, in each, of the genes to compare."""
    sides = [side.var.iloc[_access.common_genes(side)] for side in (reference, new)]
    if not all(map(len, sides)):
        raise InputError("The reference and the new slices both need counts. Load them with their genes.")
    matched = pp.match_genes(sides, names=["the reference", "the new slice"])
    theirs, ours = (
        _access.common_genes(side)[rows] for side, rows in zip((reference, new), matched, strict=True)
    )
    used = np.isin(theirs, embedded_genes(reference, embedding_key))
    return (theirs[used], ours[used]) if used.sum() >= _FEWEST_GENES else (theirs, ours)


def embedded_genes(adata: AnnData, embedding_key: str = keys.EMBEDDING) -> np.ndarray:
    """Column numbers of the genes that the embedding used or, without a record, that all slices measured."""
    record = adata.uns.get(keys.UNS, {}).get("embeddings", {}).get(embedding_key, {})
    common = _access.common_genes(adata)
    used = common[adata.var_names[common].isin(record.get("genes", []))]
    return used if len(used) else common


def pooled_counts(
    adata: AnnData, genes: np.ndarray, layer: str | None, slice_key: str, spatial_key: str = keys.SPATIAL
) -> tuple[sparse.csr_matrix, Pools]:
    """The counts of `genes`, summed over the pools in which large slices are embedded, and those pools."""
    slices = list(_access.slice_rows(adata, slice_key).values())
    pools = pool(_access.positions(adata, spatial_key, slice_key), slices)
    counts = pp.counts(adata, layer=layer, slice_key=slice_key)[:, genes]
    if len(pools.xy) == adata.n_obs:
        return counts[pools.first_spots], pools
    return mix_rows(averager(pools.of_spot).sign(), counts), pools
