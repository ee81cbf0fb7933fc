"""Tests of differential expression between groups of spots."""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from stkit._core.jit import jit
from stkit._core.threads import spread

_BLOCK = 2**25  # entries that one thread sorts at a time


class Sums(NamedTuple):
    """Sums over the spots that measured each gene, as groups × genes or as one row of that.

    v is a spot's normalised count, and its weight w is its depth.
    """

    spots: np.ndarray
    w: np.ndarray
    w2: np.ndarray
    ranks: np.ndarray
    detected: np.ndarray
    v: np.ndarray
    w_v: np.ndarray
    w2_v: np.ndarray
    w2_v2: np.ndarray

    def over(self, groups: np.ndarray) -> "Sums":
        """The sums of several groups together."""
        return Sums(*(part[groups].sum(axis=0) for part in self))


def summarize(
    counts: sparse.csr_matrix,
    factors: np.ndarray,
    labels: np.ndarray,
    measured: np.ndarray,
    panel: np.ndarray,
) -> tuple[Sums, np.ndarray]:
    """Each label's sums of counts times their spot's factor, and each gene's Σ t³ − t over runs of t ties.

    Spots labelled -1 are left out. `measured` is panels × genes, and `panel` is each spot's row of it.
    Only stored entries are sorted, as the zeros are one run of ties.
    """
    labels, labelled = labels.astype(np.int64), labels >= 0
    matrix = counts.indptr, counts.indices, counts.data
    n_labels, n_genes = labels.max() + 1, counts.shape[1]
    stored, smallest = survey(*matrix, n_genes)
    weights = 1 / np.where(smallest > 0, factors, np.inf)

    def total(values: np.ndarray) -> np.ndarray:
        by_panel = np.zeros((n_labels, len(measured)))
        np.add.at(by_panel, (labels[labelled], panel[labelled]), values[labelled])
        return by_panel @ measured

    spots, ties = total(np.ones(len(labels))), np.zeros(n_genes)
    ranks, moments = np.zeros((n_genes, n_labels, 2)), np.zeros((n_labels, n_genes, 4))

    def rank(genes: np.ndarray) -> None:
        starts = np.cumsum([0, *stored[genes]])
        entries, stops = np.empty(starts[-1], np.int64), starts[:-1].copy()
        _gather(matrix, (factors, weights, labels, panel), measured, genes[0], stops, entries, moments)
        for gene, start, stop in zip(genes, starts, stops, strict=False):
            entries[start:stop].sort()
            ties[gene] = _add_ranks(entries[start:stop], spots[:, gene].copy(), ranks[gene])

    n_blocks = 2 * (1 + counts.nnz // (2 * _BLOCK))
    block = np.cumsum(stored) * n_blocks // (counts.nnz + 1)
    spread(rank, [np.flatnonzero(block == number) for number in np.unique(block)])
    return Sums(spots, total(weights), total(weights**2), *ranks.T, *np.moveaxis(moments, 2, 0)), ties


@jit()
def survey(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, n_genes: int) -> tuple[np.ndarray, ...]:
    """Of a CSR matrix: each gene's number of stored entries, and each spot's smallest positive value or 0."""
    stored, smallest = np.zeros(n_genes, np.int64), np.zeros(len(indptr) - 1)
    for spot in range(len(smallest)):
        least = np.inf
        for entry in range(indptr[spot], indptr[spot + 1]):
            stored[indices[entry]] += 1
            if 0 < data[entry] < least:
                least = data[entry]
        smallest[spot] = least if least < np.inf else 0
    return stored, smallest


@jit()
def _gather(
    matrix: tuple[np.ndarray, ...],
    spots: tuple[np.ndarray, ...],
    measured: np.ndarray,
    first_gene: int,
    stops: np.ndarray,
    entries: np.ndarray,
    moments: np.ndarray,
) -> None:
    """Append the values of consecutive genes to their runs of `entries`, at `stops`, and add to `moments`.

    Positive floats sort as their bits do, so a label can ride below each value in a plain sort.
    """
    (indptr, indices, data), (factors, weights, labels, panel) = matrix, spots
    for spot in range(len(labels)):
        if labels[spot] < 0:
            continue
        start, stop, label, w = indptr[spot], indptr[spot + 1], labels[spot], weights[spot]
        for entry in range(start + np.searchsorted(indices[start:stop], first_gene), stop):
            gene, v = indices[entry], data[entry] * factors[spot]
            if gene >= first_gene + len(stops):
                break
            if v > 0 and measured[panel[spot], gene]:
                entries[stops[gene - first_gene]] = np.int64(np.float32(v).view(np.int32)) << 32 | label
                stops[gene - first_gene] += 1
                moments[label, gene, 0] += v
                moments[label, gene, 1] += w * v
                moments[label, gene, 2] += w * w * v
                moments[label, gene, 3] += w * w * v * v


@jit()
def _add_ranks(entries: np.ndarray, sizes: np.ndarray, sums: np.ndarray) -> float:
    """From one gene's sorted entries, each label's sum of ranks and its detections. Returns Σ t³ − t."""
    zeros = sizes.sum() - len(entries)
    for label in range(len(sizes)):
        sums[label, 0] = sizes[label] * (zeros + 1) / 2  # as if all were zero
    ties, start = zeros**3 - zeros, 0
    for stop in range(1, len(entries) + 1):
        if stop == len(entries) or entries[stop] >> 32 != entries[start] >> 32:
            for entry in range(start, stop):
                sums[entries[entry] & 0xFFFFFFFF, 0] += (zeros + start + stop) / 2
                sums[entries[entry] & 0xFFFFFFFF, 1] += 1
            ties += float(stop - start) ** 3 - (stop - start)
            start = stop
    return ties


def rank_sum_test(inside: Sums, outside: Sums, ties: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Wilcoxon's z-score with the correction for ties, and the area under the ROC curve."""
    n, pairs = inside.spots + outside.spots, inside.spots * outside.spots
    excess = inside.ranks - inside.spots * (n + 1) / 2
    variance = pairs / 12 * (n + 1 - ties / (n * (n - 1)))
    return excess / np.sqrt(np.maximum(variance, 1e-12)), 0.5 + excess / pairs


def mean_test(inside: Sums, outside: Sums) -> np.ndarray:
    """Two-sided p-values of a quasi-Poisson likelihood ratio test of equal means, with depth offsets.

    Depth moves a spot's rank, but not the mean. It does move the variance, which lies between that of pure
    counting noise (inverse to depth) and a constant. The test takes whichever is less favourable.
    """
    both, sides = Sums(*np.add(inside, outside)), (inside, outside)
    mean = both.w_v / both.w
    residuals = both.w2_v2 - 2 * mean * both.w2_v + mean**2 * both.w2
    scale = 1 / inside.w + 1 / outside.w
    counting = residuals / both.w * scale
    constant = residuals / both.w2 * sum(side.w2 / side.w**2 for side in sides)
    dispersion = np.maximum(counting, constant) / (mean * scale)
    deviance = 2 * sum(special.kl_div(side.w_v, mean * side.w) for side in sides)
    return np.nan_to_num(special.erfc(np.sqrt(deviance / dispersion / 2)), nan=1)


def adjust(p_values: np.ndarray) -> np.ndarray:
    """Benjamini–Hochberg adjustment among the p-values that are not NaN."""
    from scipy.stats import false_discovery_control

    adjusted, tested = p_values.copy(), ~np.isnan(p_values)
    adjusted[tested] = false_discovery_control(p_values[tested])
    return adjusted
