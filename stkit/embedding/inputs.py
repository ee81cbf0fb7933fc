"""From counts to what the encoder sees: informative genes, their components, smoothed and matched."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse

from stkit._core.neighbours import links, most_alike, spatial_neighbours
from stkit._core.pca import principal_axes
from stkit._core.points import averager
from stkit._core.rows import log_normalize, row_sums, scale_rows
from stkit._core.sampling import sample
from stkit._core.threads import blocks
from stkit.domains.borders import share_to_restore
from stkit.embedding.graph import GRAPH_SPOTS, mutual_neighbours
from stkit.embedding.settings import Settings
from stkit.embedding.smoothing import best_size, smooth

_NEIGHBOURS = 6
_WIDE = 8.5  # spots in a neighbourhood; more than a spot and the ring around it
_FEWEST_COMPONENTS = 16
_POOLED = 0.3  # weight of a spot's aligned partners against its own
_MATCHED = 1500  # spots of a slice that are matched with as many from the others
_STIFFNESS = 0.3  # ridge on a slice's linear map, as a share of the mean variance


@dataclass(frozen=True)
class Inputs:
    """The encoder's inputs for all slices."""

    features: np.ndarray | sparse.csr_matrix
    guide: np.ndarray  # a few dense columns, in which the first mutual neighbours are found
    xy: np.ndarray
    slices: list[np.ndarray]
    usable: np.ndarray  # spots with enough genes to take part in the fit
    genes: np.ndarray
    neighbours: list[int]  # averaged in each slice
    detail: np.ndarray | None = None  # what that averaging took from each spot, if it was wide


def slice_numbers(slices: list[np.ndarray]) -> np.ndarray:
    """The number of each spot's slice."""
    numbers = np.repeat(np.arange(len(slices)), [len(rows) for rows in slices])
    return numbers[np.argsort(np.concatenate(slices))]


def slice_pca(x: sparse.csr_matrix, slices: list[np.ndarray], k: int, rng: np.random.Generator) -> np.ndarray:
    """Principal components of `x` after centring each slice."""
    number, rows = slice_numbers(slices), sample(x.shape[0], GRAPH_SPOTS, rng)
    member = np.float32(number[rows, None] == np.unique(number[rows]))
    scores = x @ principal_axes(x[rows], member / np.sqrt(member.sum(axis=0)), k, rng)
    return scores - (averager(number) @ scores).astype(np.float32)[number]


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
        features = log_normalize(counts)[:, genes]
        guide = slice_pca(features, [np.arange(len(xy))], settings.n_components, rng)
        for rows in slices:
            drawn = guide[rows[sample(len(rows), GRAPH_SPOTS, rng)]]
            near = most_alike(drawn, 10, guide[rows])[1]
            guide[rows] = links(near, 1 / near.shape[1], len(drawn)) @ drawn
        return Inputs(features, guide, xy, slices, usable, genes, [1] * len(slices))

    totals = row_sums(counts)
    typical, neighbours = np.median(totals[totals > 0]), spatial_neighbours(xy, slices, _NEIGHBOURS)
    # Scaling to 10,000 would turn shallow spots into all-or-nothing values.
    logged = scale_rows(counts, 3 * typical / np.maximum(totals, 1e-12)).log1p()
    genes, x, plain = spatial_components(logged, neighbours, slice_numbers(slices), usable, settings, rng)
    sizes, detail = [], x.copy()
    for rows in slices:
        weights = np.minimum(totals[rows] / min(3 * typical, 150), 1) + 1e-3  # very shallow spots are noisy
        size, explained = best_size(xy[rows], plain[rows], weights, rng)
        sizes.append(settings.neighbours or size)
        # Where place explains much of a cell, an unlike neighbour lies across a border. Elsewhere it is just
        # another cell type in the same region.
        sharpness = float(np.interp(explained, [0.25, 0.4], [0, 2]))
        x[rows] = smooth(xy[rows], x[rows], weights, sizes[-1], sharpness)
    detail -= x
    match_slices(x, detail, [rows[usable[rows]] for rows in slices], slices, rng)
    wide = np.average(sizes, weights=[len(rows) for rows in slices]) > _WIDE
    if not (wide or settings.neighbours):
        x += np.float32(share_to_restore(x, detail, neighbours)) * detail
    if couplings is not None:
        x = pool_couplings(x, couplings)
    unit = np.float32(max(np.sqrt(x.var(axis=0).mean()), 1e-6))
    x = (x - x.mean(axis=0)) / unit
    return Inputs(x, x, xy, slices, usable, genes, sizes, detail / unit if wide else None)


def variable_genes(counts: sparse.csr_matrix, slices: list[np.ndarray], n_genes: int) -> np.ndarray:
    """Genes with the highest mean, over slices, of Seurat v3's clipped standardised variance."""
    score = np.zeros(counts.shape[1])
    for rows in slices:
        part, n = counts[rows], len(rows)
        gene = part.indices
        mean, square = (
            np.bincount(gene, part.data.astype(float) ** power, len(score)) / n for power in (1, 2)
        )
        found = np.bincount(gene, minlength=len(score))
        seen = (square - mean**2 > 1e-9) & (found >= min(50, n / 50))
        if seen.any():
            trend, spread = np.vander(np.log(mean[seen]), 4), np.ones(len(score))
            spread[seen] = np.exp(trend @ np.linalg.lstsq(trend, np.log((square - mean**2)[seen]))[0])
            clipped = np.minimum((part.data - mean[gene]) ** 2 / spread[gene], n)
            score += seen * (np.bincount(gene, clipped, len(score)) + (n - found) * mean**2 / spread) / n
    return np.sort(np.argsort(-score, kind="stable")[:n_genes])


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

    variance, shared = np.sum([((a * a).sum(axis=0), (a * b).sum(axis=0)) for a, b in centred(x, means)], 0)
    variance = np.maximum(variance / len(drawn), 1e-6)
    moran = shared / len(drawn) / variance
    genes = np.sort(np.argsort(-moran, kind="stable")[: settings.n_genes])
    x, means = x if len(genes) == x.shape[1] else x[:, genes], means[:, genes]
    scale = (np.clip(moran, 1e-4, 0.1) ** 0.25 / np.sqrt(variance))[genes]
    lagged, own = sum(np.stack([a.T @ b, a.T @ a]) for a, b in centred(x, means)) * np.outer(scale, scale)
    strengths, axes = np.linalg.eigh(lagged + lagged.T)
    # Noise gives strengths of both signs, so the most negative shows how far it reaches.
    kept = min(max((strengths > -1.25 * strengths[0]).sum(), _FEWEST_COMPONENTS), settings.n_components)
    plain = linalg.eigh(own, subset_by_index=[max(len(genes) - kept, 0), len(genes) - 1])[1]
    both = np.c_[axes[:, ::-1][:, :kept], plain] * scale[:, None]
    scores, plain = np.hsplit(x @ both - (means @ both)[number], 2)
    return genes, scores, plain


def match_slices(
    x: np.ndarray,
    detail: np.ndarray,
    pools: list[np.ndarray],
    slices: list[np.ndarray],
    rng: np.random.Generator,
) -> None:
    """Move each slice, in place, by the affine map that takes it towards its mutual neighbours in the others.

    One map serves a whole slice, and unmatched spots have no say in it, so a region of its own stays apart.
    `detail` is stretched alike.
    """
    for _ in range(3 * (len(slices) > 1)):
        for number, rows in enumerate(slices):
            drawn = [pool[sample(len(pool), _MATCHED, rng)] for pool in pools]
            own, others = x[drawn.pop(number)], np.concatenate(drawn)
            others = x[others[sample(len(others), _MATCHED, rng)]]
            forward, backward = mutual_neighbours(own, others, 30)
            a, b = np.c_[forward, backward[::-1]]
            middle, gap = (own[a] + others[b]) / 2, others[b] - own[a]
            middle -= middle.mean(axis=0)
            scatter = middle.T @ middle
            scatter += (_STIFFNESS * scatter.diagonal().mean() + 1e-6) * np.eye(len(scatter))
            stretch = 0.7 * np.linalg.solve(scatter, middle.T @ gap)  # damped, as the others move too
            x[rows] += (x[rows] - own[a].mean(axis=0)) @ stretch + gap.mean(axis=0)
            detail[rows] += detail[rows] @ stretch


def pool_couplings(x: np.ndarray, couplings: sparse.csr_matrix) -> np.ndarray:
    """Average each spot with those aligned to it, unless they differ far more than such spots usually do."""
    mass = row_sums(couplings)
    partner = scale_rows(couplings, 1 / np.maximum(mass, 1e-30)) @ x
    unlike = ((x - partner) ** 2).sum(axis=1)
    trust = (mass > 0) / (1 + (unlike / (4 * np.median(unlike[mass > 0]) + 1e-6)) ** 4)
    return x + np.float32(_POOLED * trust[:, None]) * (partner - x)
