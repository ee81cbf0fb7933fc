"""Scores by which genes are chosen: their variance, and their spatial autocorrelation."""

import numpy as np
from scipy import sparse

from stkit._core.jit import jit
from stkit._core.points import averager
from stkit._core.rows import row_sums, with_data
from stkit._core.sums import weighted_sums
from stkit._core.threads import spread


def variable_genes(counts: sparse.csr_matrix, slices: list[np.ndarray], n_genes: int) -> np.ndarray:
    """Genes with the highest mean, over slices, of Seurat v3's clipped standardised variance.

    Genes that are rare in any slice are left out, as the network would learn single spots from them. scanpy's
    version needs another dependency, scikit-misc.
    """
    n_all = counts.shape[1]
    score, is_common = np.zeros(n_all), np.ones(n_all, bool)
    for rows in slices:
        part, n = counts[rows], len(rows)
        gene, values = part.indices.astype(np.intp), part.data.astype(float)
        found, mean = np.bincount(gene, minlength=n_all), np.bincount(gene, values, n_all) / n
        variance = np.bincount(gene, values**2, n_all) / n - mean**2
        seen = (variance > 1e-9) & (found >= min(50, n / 50))
        if seen.any():
            is_common &= seen
            trend, expected = np.vander(np.log(mean[seen]), 4), np.ones(n_all)
            expected[seen] = np.exp(trend @ np.linalg.lstsq(trend, np.log(variance[seen]))[0])
            clipped = np.minimum((values - mean[gene]) ** 2 / expected[gene], n)
            score += seen * (np.bincount(gene, clipped, n_all) + (n - found) * mean**2 / expected) / n
    candidates = np.flatnonzero(is_common) if is_common.any() else np.arange(n_all)
    return np.sort(candidates[np.argsort(-score[candidates], kind="stable")[:n_genes]])


def morans_i(
    x: sparse.csr_matrix, graph: sparse.csr_matrix, batches: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's variance and Moran's I, within batches."""
    degrees = row_sums(graph) + 1e-9
    edges = sparse.triu(graph / degrees.sum(), format="csr")

    def moments(rows: np.ndarray) -> np.ndarray:
        return _edge_products(
            rows, x.indptr, x.indices, x.data, edges.indptr, edges.indices, edges.data, x.shape[1]
        )

    products = 2 * np.sum(spread(moments, np.array_split(np.arange(x.shape[0]), 4)), axis=0)
    shares = (degrees / degrees.sum()).astype(np.float32)
    means = weighted_sums(averager(batches, degrees), x).astype(float)
    between = np.bincount(batches, shares) @ means**2
    variance = np.maximum(shares @ with_data(x, x.data**2) - between, 1e-6)
    return variance, (products - between) / variance


@jit()
def _edge_products(rows, starts, genes, values, edge_starts, ends, weights, n_genes):  # type: ignore[no-untyped-def]
    """For each gene, the weighted sum of x[i] × x[j] over the edges that leave `rows`."""
    sums, own = np.zeros(n_genes), np.zeros(n_genes, np.float32)
    for row in rows:
        for entry in range(starts[row], starts[row + 1]):
            own[genes[entry]] = values[entry]
        for edge in range(edge_starts[row], edge_starts[row + 1]):
            for entry in range(starts[ends[edge]], starts[ends[edge] + 1]):
                sums[genes[entry]] += weights[edge] * own[genes[entry]] * values[entry]
        own[:] = 0
    return sums
