"""From counts to what the encoder sees: spatially variable genes, their components, smoothed and matched."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from stkit._core.neighbours import links, most_alike
from stkit._core.pca import principal_axes
from stkit._core.rows import log_normalize, row_sums
from stkit._core.sampling import sample
from stkit._core.sums import weighted_sums
from stkit.embedding.batches import average_partners, match_batches
from stkit.embedding.genes import morans_i, variable_genes
from stkit.embedding.settings import Settings
from stkit.embedding.smoothing import (
    Pools,
    centre_groups,
    is_spatial,
    neighbourhood_sizes,
    random_walk,
    smooth,
)

_TESTED_GENES = 100
_PCA_SPOTS = 20_000


@dataclass(frozen=True)
class Inputs:
    """The encoder's inputs, a row for each pool."""

    features: np.ndarray | sparse.csr_matrix
    guide: np.ndarray  # a few dense columns, in which the first mutual neighbours are found
    usable: np.ndarray  # pools with enough genes to take part in the fit
    genes: np.ndarray
    gene_score: str  # by which they were chosen: "moran", "variance" or "seurat_v3"
    neighbours: np.ndarray  # about how many pools were averaged, in each slice


def gene_inputs(
    counts: sparse.csr_matrix, pools: Pools, settings: Settings, rng: np.random.Generator
) -> Inputs:
    """The paper's inputs: log counts per 10,000 of variable genes."""
    usable = _usable(counts, pools.slices)
    genes = variable_genes(counts, [rows[usable[rows]] for rows in pools.slices], settings.n_genes)
    x = log_normalize(counts)[:, genes]
    guide = x @ principal_axes(x[sample(len(usable), _PCA_SPOTS, rng)], None, settings.n_components, rng)
    for rows in pools.slices:
        near = most_alike(guide[rows], 10, guide[rows])[1]
        guide[rows] = links(near, 1 / near.shape[1], len(rows)) @ guide[rows]
    return Inputs(x, guide - guide.mean(axis=0), usable, genes, "seurat_v3", np.ones(len(pools.slices), int))


def component_inputs(
    counts: sparse.csr_matrix,
    pools: Pools,
    batches: np.ndarray,
    plans: sparse.csr_matrix,
    settings: Settings,
    rng: np.random.Generator,
) -> Inputs:
    """Smoothed components, matched between `batches` and averaged along the `plans` of an alignment."""
    usable, totals = _usable(counts, pools.slices), row_sums(counts)
    # Scaling to 10,000 would turn shallow spots into all-or-nothing values.
    logged = log_normalize(counts, totals=totals, target_sum=np.median(totals[totals > 0]))
    genes, gene_score, x = _spatial_components(logged, pools.graph, batches, usable, settings, rng)
    given = settings.neighbours
    sizes = np.full(len(pools.slices), given) if given else neighbourhood_sizes(x, pools)
    x = smooth(x, pools.graph, sizes[pools.slice_of], np.where(usable, 1, 0.01))
    # A batch's mean reflects its mix of tissues as much as its technique, so matching starts from half of it.
    x = (x + centre_groups(x, batches)) / 2
    match_batches(x, batches, usable, rng)
    if plans.nnz:
        x = average_partners(x, plans)
    x -= x.mean(axis=0)
    x /= max(np.sqrt(x.var(axis=0).mean()), 1e-6)
    return Inputs(x, x, usable, genes, gene_score, sizes.round().astype(int))


def _usable(counts: sparse.csr_matrix, slices: list[np.ndarray]) -> np.ndarray:
    """Spots that detect 100 genes, or a fifth of their slice's median."""
    detected, usable = counts.count_nonzero(axis=1), np.ones(counts.shape[0], bool)
    for rows in slices:
        found = detected[rows]
        if found.any():
            usable[rows] = found >= min(100, np.median(found[found > 0]) / 5)
    return usable


def _spatial_components(
    x: sparse.csr_matrix,
    graph: sparse.csr_matrix,
    batches: np.ndarray,
    usable: np.ndarray,
    settings: Settings,
    rng: np.random.Generator,
) -> tuple[np.ndarray, str, np.ndarray]:
    """The genes with the highest Moran's I, and each spot's scores on the axes of their local means.

    If no gene varies in space, both choices would fit a pattern to noise, so they then ignore the positions.
    """
    variance, moran = morans_i(x, graph, batches)
    ranked = np.argsort(-moran, kind="stable")
    spatial = is_spatial(centre_groups(x[:, ranked[:_TESTED_GENES]].toarray(), batches), graph, x.shape[1])
    if not spatial:
        ranked, moran, graph = np.argsort(-variance, kind="stable"), np.ones(len(moran)), 0 * graph
    genes = np.sort(ranked[: settings.n_genes])
    x = x[:, genes]
    x.data *= (np.clip(moran, 1e-4, 0.1) ** 0.25 / np.sqrt(variance))[genes].astype(np.float32)[x.indices]
    rows = np.flatnonzero(usable)[sample(usable.sum(), _PCA_SPOTS, rng)]
    in_batch = np.equal.outer(batches[rows], np.unique(batches[rows]))
    batch_basis = (in_batch / np.sqrt(in_batch.sum(axis=0))).astype(np.float32)
    axes = principal_axes(weighted_sums(random_walk(graph)[rows], x), batch_basis, settings.n_components, rng)
    return genes, "moran" if spatial else "variance", x @ axes
