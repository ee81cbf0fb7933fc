"""Tests of differential expression: rank sums between spots, and moderated t between specimens."""

import numpy as np
from scipy import sparse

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


def adjust(p_values: np.ndarray) -> np.ndarray:
    """Benjamini–Hochberg adjustment among the p-values that are not NaN."""
    from scipy.stats import false_discovery_control

    adjusted, tested = p_values.copy(), ~np.isnan(p_values)
    adjusted[tested] = false_discovery_control(p_values[tested])
    return adjusted
