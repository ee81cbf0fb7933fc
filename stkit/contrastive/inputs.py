"""From counts to what the encoder sees: informative genes, their components, smoothed and matched."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse

from stkit.contrastive.graph import (
    GRAPH_SPOTS,
    links,
    most_alike,
    mutual_neighbours,
    sample,
    spatial_neighbours,
)
from stkit.contrastive.settings import Settings
from stkit.transport.costs import row_sums, scale_rows
from stkit.transport.points import averager
from stkit.transport.threads import blocks

_NEIGHBOURS = 6
_MOST_SMOOTHING = 16


@dataclass(frozen=True)
class Inputs:
    """The encoder's inputs for all slices."""

    features: np.ndarray | sparse.csr_matrix
    guide: np.ndarray  # a few dense columns, in which the first mutual neighbours are found
    xy: np.ndarray
    slices: list[np.ndarray]
    usable: np.ndarray  # spots with enough genes to take part in the fit
    genes: np.ndarray
    smoothing: np.ndarray  # rounds of neighbour averaging in each slice


def logged(counts: sparse.csr_matrix, total: float = 1e4) -> sparse.csr_matrix:
    """log1p of each spot's counts, scaled to `total`."""
    values = scale_rows(counts, total / np.maximum(row_sums(counts), 1e-12))
    np.log1p(values.data, out=values.data)
    return values


def slice_numbers(slices: list[np.ndarray]) -> np.ndarray:
    """The number of each spot's slice."""
    return np.repeat(np.arange(len(slices)), [len(rows) for rows in slices])[
        np.argsort(np.concatenate(slices))
    ]


def principal_axes(x: sparse.csr_matrix, basis: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Leading axes, genes by `k`, of what the orthonormal columns of `basis` leave unexplained in `x`."""
    axes = rng.standard_normal((x.shape[1], min(k + 10, *x.shape)), np.float32)
    for _ in range(4):
        scores = x @ axes
        scores = np.linalg.qr(scores - basis @ (basis.T @ scores))[0]
        axes = np.linalg.svd(x.T @ (scores - basis @ (basis.T @ scores)), full_matrices=False)[0]
    return axes[:, :k]


def slice_pca(x: sparse.csr_matrix, slices: list[np.ndarray], k: int, rng: np.random.Generator) -> np.ndarray:
    """Principal components of `x` after centring each slice."""
    number, rows = slice_numbers(slices), sample(x.shape[0], GRAPH_SPOTS, rng)
    member = np.float32(number[rows, None] == np.unique(number[rows]))
    scores = x @ principal_axes(x[rows], member / np.sqrt(member.sum(axis=0)), k, rng)
    return scores - np.float32(averager(number) @ scores)[number]


def prepare(
    counts: sparse.csr_matrix,
    xy: np.ndarray,
    slices: list[np.ndarray],
    couplings: sparse.csr_matrix | None,
    settings: Settings,
    rng: np.random.Generator,
) -> Inputs:
    """Choose genes and build the encoder's inputs. No label is read."""
    detected, usable = counts.count_nonzero(axis=1), np.ones(len(xy), bool)
    for rows in slices:
        if detected[rows].any():
            usable[rows] = detected[rows] >= min(100, np.median(detected[rows][detected[rows] > 0]) / 5)
    if settings.inputs == "genes":
        genes = variable_genes(counts, [rows[usable[rows]] for rows in slices], settings.n_genes)
        features = logged(counts)[:, genes]
        guide = slice_pca(features, [np.arange(len(xy))], settings.n_components, rng)
        for rows in slices:
            drawn = guide[rows[sample(len(rows), GRAPH_SPOTS, rng)]]
            guide[rows] = (
                links(near := most_alike(drawn, 10, guide[rows])[1], 1 / near.shape[1], len(drawn)) @ drawn
            )
        return Inputs(features, guide, xy, slices, usable, genes, np.zeros(len(slices), int))

    neighbours = spatial_neighbours(xy, slices, _NEIGHBOURS)
    totals = row_sums(counts)
    x = logged(counts, np.median(totals[totals > 0]))
    genes, scores, plain = spatial_components(x, neighbours, slice_numbers(slices), usable, settings, rng)
    step = links(np.c_[np.arange(len(xy)), neighbours], 1 / (_NEIGHBOURS + 1), len(xy))
    rounds = np.full(len(slices), settings.smoothing or 0)
    for number, rows in enumerate(slices):
        local, weights = step[rows][:, rows], np.where(usable[rows], 1, 1e-3).astype(np.float32)[:, None]
        if settings.smoothing is None:
            rounds[number] = best_smoothing(local, plain[rows], weights, rng)
        smooth = np.c_[scores[rows] * weights, weights]
        for _ in range(rounds[number]):
            smooth = local @ smooth
        scores[rows] = smooth[:, :-1] / smooth[:, -1:]
    match_slices(scores, [rows[usable[rows]] for rows in slices], slices, rng)
    scores = (scores - scores.mean(axis=0)) / np.float32(max(np.sqrt(scores.var(axis=0).mean()), 1e-6))
    return Inputs(scores, scores, xy, slices, usable, genes, rounds)


def variable_genes(counts: sparse.csr_matrix, slices: list[np.ndarray], n_genes: int) -> np.ndarray:
    """Genes with the best mean rank, over slices, of Seurat v3's clipped standardised variance."""
    ranks = np.zeros(counts.shape[1])
    for rows in slices:
        part, n = counts[rows], len(rows)
        gene, score = part.indices, np.zeros(counts.shape[1])
        mean, square = (
            np.bincount(gene, part.data.astype(float) ** power, len(score)) / n for power in (1, 2)
        )
        found = np.bincount(gene, minlength=len(score))
        seen = (square - mean**2 > 1e-9) & (found >= min(50, n / 50))
        if seen.any():
            trend, spread = np.vander(np.log(mean[seen]), 4), np.ones(len(score))
            spread[seen] = np.exp(trend @ np.linalg.lstsq(trend, np.log((square - mean**2)[seen]))[0])
            clipped = np.minimum((part.data - mean[gene]) ** 2 / spread[gene], n)
            score = seen * (np.bincount(gene, clipped, len(score)) + (n - found) * mean**2 / spread)
        ranks += np.argsort(np.argsort(-score))
    return np.sort(np.argsort(ranks)[:n_genes])


def spatial_components(
    x: sparse.csr_matrix,
    neighbours: np.ndarray,
    number: np.ndarray,
    usable: np.ndarray,
    settings: Settings,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The genes that neighbours share most, and the components that they share most.

    Noise does not covary between two spots, so it drops out of both choices. Ordinary principal components
    come third: they were fitted without the neighbours, so they can judge a smoother fairly.
    """
    drawn = np.flatnonzero(usable)[sample(usable.sum(), GRAPH_SPOTS, rng)]
    means = (averager(number).astype(np.float32) @ x).toarray()

    def centred(values: sparse.csr_matrix, means: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for part in blocks(len(drawn), 2**21 // values.shape[1]):
            rows, mean = drawn[part], means[number[drawn[part]]]
            around = links(neighbours[rows], 1 / _NEIGHBOURS, len(number)) @ values
            yield values[rows].toarray() - mean, around.toarray() - mean

    variance, shared = sum(np.stack([(a * a).sum(axis=0), (a * b).sum(axis=0)]) for a, b in centred(x, means))
    variance = np.maximum(variance / len(drawn), 1e-6)
    genes = np.sort(np.argsort(-shared / variance, kind="stable")[: settings.n_genes])
    x, means, scale = (
        x if len(genes) == x.shape[1] else x[:, genes],
        means[:, genes],
        variance[genes] ** -0.25,
    )
    lagged, own = sum(np.stack([a.T @ b, a.T @ a]) for a, b in centred(x, means)) * np.outer(scale, scale)
    top = [max(len(genes) - settings.n_components, 0), len(genes) - 1]
    axes = [linalg.eigh(c + c.T, subset_by_index=top)[1][:, ::-1] * scale[:, None] for c in (lagged, own)]
    return genes, x @ axes[0] - (means @ axes[0])[number], x @ axes[1] - (means @ axes[1])[number]


def best_smoothing(
    step: sparse.csr_matrix, x: np.ndarray, weights: np.ndarray, rng: np.random.Generator
) -> int:
    """The number of rounds of `step` that best predicts hidden spots from the others."""
    errors = np.zeros(_MOST_SMOOTHING)
    fold = rng.integers(8, size=len(x))
    for hidden in (fold == number for number in range(min(8, 1 + 10_000 // len(x)))):
        smooth = np.c_[x * weights, weights] * ~hidden[:, None]
        for done in range(_MOST_SMOOTHING):
            smooth = step @ smooth
            guess = smooth[hidden, :-1] / (smooth[hidden, -1:] + 1e-12)
            errors[done] += (weights[hidden] * (guess - x[hidden]) ** 2).sum()
    return int(errors.argmin()) + 1


def match_slices(
    x: np.ndarray, pools: list[np.ndarray], slices: list[np.ndarray], rng: np.random.Generator
) -> None:
    """Shift each slice, in place, until it agrees with its mutual neighbours in the other slices."""
    drawn = [pool[sample(len(pool), 1000, rng)] for pool in pools]
    for _ in range(3 * (len(slices) > 1)):
        for number, rows in enumerate(slices):
            others = np.concatenate(drawn[:number] + drawn[number + 1 :])
            own, others = x[drawn[number]], x[others[sample(len(others), 1000, rng)]]
            a, b = mutual_neighbours(own, others, 20)
            x[rows] += (others[b] - own[a]).mean(axis=0)
