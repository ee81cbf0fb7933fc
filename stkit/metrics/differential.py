"""Tests of differential expression: rank sums between spots, and moderated t between specimens."""

import numpy as np
from scipy import sparse, special

from stkit._core.jit import jit
from stkit._core.threads import spread


def rank_sums(values: sparse.csr_matrix, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each label's sum of ranks (labels × genes), and each gene's Σ t³ − t over its runs of t ties.

    `values` are non-negative float32. Only stored entries are sorted, as the zeros are one run of ties.
    """
    columns, sizes = values.tocsc(), np.bincount(labels)
    tags = labels.astype(np.uint64)
    sums, ties = np.zeros((values.shape[1], len(sizes))), np.zeros(values.shape[1])

    def rank(genes: np.ndarray) -> None:
        starts = columns.indptr[genes[0] : genes[-1] + 2]
        part = slice(starts[0], starts[-1])
        # Non-negative floats sort as their bits do, so a label can ride below each value in a plain sort.
        packed = (
            np.abs(columns.data[part]).view(np.uint32).astype(np.uint64) << 32 | tags[columns.indices[part]]
        )
        for gene, entries in zip(genes, np.split(packed, starts[1:-1] - starts[0]), strict=True):
            entries.sort()
            ties[gene] = _add_ranks(entries, sizes, sums[gene])

    spread(rank, np.array_split(np.arange(values.shape[1]), min(values.shape[1], 1 + values.nnz // 2**20)))
    return sums.T, ties


@jit()
def _add_ranks(entries: np.ndarray, sizes: np.ndarray, sums: np.ndarray) -> float:
    entries = entries.view(np.int64)
    entries = entries[np.searchsorted(entries, 1 << 32) :]  # without stored zeros
    zeros = float(sizes.sum() - len(entries))
    sums += sizes * (zeros + 1) / 2
    ties, start = zeros**3 - zeros, 0
    for stop in range(1, len(entries) + 1):
        if stop == len(entries) or entries[stop] >> 32 != entries[start] >> 32:
            for entry in range(start, stop):
                sums[entries[entry] & 0xFFFFFFFF] += (zeros + start + stop) / 2
            ties += float(stop - start) ** 3 - (stop - start)
            start = stop
    return ties


def moderated_t(effects: np.ndarray, variances: np.ndarray, df: int, levels: np.ndarray) -> np.ndarray:
    """Two-sided p-values, with each effect's variance shrunk towards that of genes of similar level.

    An empirical Bayes estimate, as in limma with a trend. `variances` have `df` degrees of freedom.
    """
    variances, prior_df = np.maximum(variances, 1e-4 * np.median(variances) + 1e-12), 0.0
    if len(effects) >= 20:
        logs = np.log(variances) - special.digamma(df / 2) + np.log(df / 2)
        design = np.vander(levels - levels.mean(), 3)
        trend = design @ np.linalg.lstsq(design, logs)[0]
        excess = ((logs - trend) ** 2).sum() / (len(logs) - 3) - special.polygamma(1, df / 2)
        options = np.geomspace(0.1, 30, 200)
        prior_df = options[np.argmin(np.abs(special.polygamma(1, options / 2) - excess))]
        prior = np.exp(trend + special.digamma(prior_df / 2) - np.log(prior_df / 2))
        variances = (prior_df * prior + df * variances) / (prior_df + df)
    return 2 * special.stdtr(df + prior_df, -np.abs(effects) / np.sqrt(variances))


def adjust(p_values: np.ndarray) -> np.ndarray:
    """Benjamini–Hochberg adjustment. It is written out because scipy.stats takes half a second to import."""
    order = np.argsort(-p_values)
    return np.minimum.accumulate(p_values[order] * len(order) / np.arange(len(order), 0, -1))[
        np.argsort(order)
    ]
