"""Label new slices from saved results."""

import numpy as np
from anndata import AnnData

from stkit import _access, keys, pp
from stkit._core.progress import progress
from stkit._core.threads import one_blas_thread
from stkit.embedding.projection import Reference
from stkit.errors import InputError
from stkit.tl._embedded import embedded_genes, embedding, pools_of, records
from stkit.tl._transfer import Column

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
    column = Column(_access.lookup(reference.obs, label_key, "The reference's obs"))
    z, old_pools, pools = embedding(reference, embedding_key), pools_of(reference), pools_of(new, slice_key)
    values = old_pools.first(column.values)
    if np.isnan(values).all():
        raise InputError(f"The reference has no labels in obs[{label_key!r}]. Name another column.")
    theirs, ours = _genes(reference, new, embedding_key)
    old_counts = old_pools.sum(pp.counts(reference)[:, theirs])
    counts = pools.sum(pp.counts(new, layer=layer, slice_key=slice_key)[:, ours])
    for name, rows in zip(_access.slice_rows(new, slice_key), pools.slices, strict=True):
        if not (counts[rows].data.any() and old_counts.data.any()):
            raise InputError(f"Slice {name!r} and the reference have no counts of the same genes. Drop it.")

    fitted = Reference(old_counts, old_pools, old_pools.mean(z), values, column.averaged)
    seed = np.random.default_rng(rng).integers(2**63)
    found = [
        fitted.label(counts[rows], pools.only(rows), np.random.default_rng(seed))
        for rows in progress("Projecting", pools.slices)
    ]
    key, (values, confidence, novelty) = key_added or label_key, np.hstack(found)[:, pools.of_spot]
    new.obs[key], new.obs[f"{key}_confidence"] = column.like(values), confidence
    new.obs[keys.NOVELTY] = novelty
    records(new, "domains").pop(key, None)  # it described the column that this replaces
    new.uns.pop(f"{key}_colors", None)
    if f"{label_key}_colors" in reference.uns:
        new.uns[f"{key}_colors"] = list(reference.uns[f"{label_key}_colors"])


def _genes(reference: AnnData, new: AnnData, embedding_key: str) -> tuple[np.ndarray, np.ndarray]:
    """Column numbers, in each, of the genes to compare."""
    theirs, ours = _access.common_genes(reference), _access.common_genes(new)
    if not (len(theirs) and len(ours)):
        raise InputError("The reference and the new slices both need counts. Load them with their genes.")
    tables = [reference.var.iloc[theirs], new.var.iloc[ours]]
    first, second = pp.match_genes(tables, names=["the reference", "the new slice"])
    theirs, ours = theirs[first], ours[second]
    used = np.isin(theirs, embedded_genes(reference, embedding_key))
    return (theirs[used], ours[used]) if used.sum() >= _FEWEST_GENES else (theirs, ours)
