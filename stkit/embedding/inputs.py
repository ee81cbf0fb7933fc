"""From counts to what the encoder sees: spatially variable genes, their components, smoothed and matched."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from stkit._core.jit import jit
from stkit._core.neighbours import links, most_alike, spatial_graph
from stkit._core.pca import principal_axes
from stkit._core.points import averager
from stkit._core.rows import log_normalize, row_sums, scale_rows, with_data
from stkit._core.sampling import sample
from stkit._core.threads import spread
from stkit.embedding.graph import GRAPH_SPOTS, mutual_neighbours
from stkit.embedding.settings import Settings
from stkit.embedding.smoothing import centre_groups, diffusion_steps, is_spatial, slice_numbers, smooth

_NEIGHBOURS_A_STEP = 3  # spots that a step of diffusion adds to the neighbourhood that is averaged twice
_TESTED_GENES = 100
_PARTNER_WEIGHT = 0.3  # of a spot's aligned partners, against its own
_MATCHED = 1000  # spots of a batch that are matched with as many from the others
_RIDGE = 0.3  # on a batch's linear map, as a share of the mean variance


@dataclass(frozen=True)
class Inputs:
    """The encoder's inputs for all slices."""

    features: np.ndarray | sparse.csr_matrix
    guide: np.ndarray  # a few dense columns, in which the first mutual neighbours are found
    xy: np.ndarray
    slices: list[np.ndarray]
    donors: np.ndarray  # the number of each spot's donor
    usable: np.ndarray  # spots with enough genes to take part in the fit
    genes: np.ndarray
    neighbours: np.ndarray  # about how many spots were averaged, in each slice


def prepare(
    counts: sparse.csr_matrix,
    xy: np.ndarray,
    slices: list[np.ndarray],
    batches: np.ndarray,
    donors: np.ndarray,
    couplings: sparse.csr_matrix | None,
    settings: Settings,
    rng: np.random.Generator,
) -> Inputs:
    """Choose genes and build the encoder's inputs. `batches` and `donors` hold a number for each spot."""
    usable = _usable_spots(counts, slices)
    if settings.inputs == "genes":
        genes = variable_genes(counts, [rows[usable[rows]] for rows in slices], settings.n_genes)
        features = log_normalize(counts)[:, genes]
        guide = slice_pca(features, [np.arange(len(xy))], settings.n_components, rng)
        for rows in slices:
            drawn = guide[rows[sample(len(rows), GRAPH_SPOTS, rng)]]
            near = most_alike(drawn, 10, guide[rows])[1]
            guide[rows] = links(near, 1 / near.shape[1], len(drawn)) @ drawn
        return Inputs(features, guide, xy, slices, donors, usable, genes, np.ones(len(slices), int))

    totals, graph = row_sums(counts), spatial_graph(xy, slices)
    depth = np.median(totals[totals > 0])
    # Scaling to 10,000 would turn shallow spots into all-or-nothing values.
    logged = log_normalize(counts, totals=totals, target_sum=depth)
    genes, x = spatial_components(logged, graph, batches, usable, settings, rng)
    if settings.neighbours:
        steps = np.full(len(slices), (settings.neighbours - 1) / _NEIGHBOURS_A_STEP)
    else:
        steps = diffusion_steps(x, graph, slices)
    x = smooth(x, graph, steps[slice_numbers(slices)], np.where(usable, 1, 0.01))
    match_batches(x, batches, usable, rng)
    if couplings is not None:
        x = pool_couplings(x, couplings)
    x -= x.mean(axis=0)
    x /= max(np.sqrt(x.var(axis=0).mean()), 1e-6)
    neighbours = np.round(1 + _NEIGHBOURS_A_STEP * steps).astype(int)
    return Inputs(x, x, xy, slices, donors, usable, genes, neighbours)


def _usable_spots(counts: sparse.csr_matrix, slices: list[np.ndarray]) -> np.ndarray:
    """Spots that detect 100 genes, or a fifth of their slice's median."""
    detected, usable = counts.count_nonzero(axis=1), np.ones(counts.shape[0], bool)
    for rows in slices:
        found = detected[rows]
        if found.any():
            usable[rows] = found >= min(100, np.median(found[found > 0]) / 5)
    return usable


def slice_pca(x: sparse.csr_matrix, slices: list[np.ndarray], k: int, rng: np.random.Generator) -> np.ndarray:
    """Principal components of `x` after centring each slice."""
    numbers, rows = slice_numbers(slices), sample(x.shape[0], GRAPH_SPOTS, rng)
    return centre_groups(x @ principal_axes(x[rows], _indicators(numbers[rows]), k, rng), numbers)


def _indicators(numbers: np.ndarray) -> np.ndarray:
    """One orthonormal column for each group."""
    members = (numbers[:, None] == np.unique(numbers)).astype(np.float32)
    return members / np.sqrt(members.sum(axis=0))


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
    graph: sparse.csr_matrix,
    batches: np.ndarray,
    usable: np.ndarray,
    settings: Settings,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The genes with the highest Moran's I, and each spot's scores on the axes of their local means.

    If no gene varies in space, both choices would fit a pattern to noise, so they then ignore the positions.
    """
    variance, moran = _moran(x, graph, batches)
    ranked = np.argsort(-moran, kind="stable")
    leading = centre_groups(x[:, ranked[:_TESTED_GENES]].toarray(), batches)
    if not is_spatial(leading, graph, x.shape[1]):
        ranked, moran, graph = np.argsort(-variance, kind="stable"), np.ones(len(moran)), 0 * graph
    genes = np.sort(ranked[: settings.n_genes])
    scale = (np.clip(moran, 1e-4, 0.1) ** 0.25 / np.sqrt(variance))[genes].astype(np.float32)
    x = x[:, genes]
    x = with_data(x, x.data * scale[x.indices])
    rows = np.flatnonzero(usable)[sample(usable.sum(), GRAPH_SPOTS, rng)]
    around = (graph + sparse.identity(len(usable), np.float32, "csr"))[rows]
    local_means = (scale_rows(around, 1 / row_sums(around)) @ x).toarray()
    axes = principal_axes(local_means, _indicators(batches[rows]), settings.n_components, rng)
    return genes, centre_groups(x @ axes, batches)


def _moran(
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
    means = (averager(batches, degrees).astype(np.float32) @ x).toarray().astype(float)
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


def match_batches(x: np.ndarray, batches: np.ndarray, usable: np.ndarray, rng: np.random.Generator) -> None:
    """Move each batch, in place, by the affine map that takes it towards its mutual neighbours in the others.

    One map serves a whole batch, and unmatched spots have no say in it, so a region of its own stays apart.
    """
    members = [np.flatnonzero(batches == number) for number in np.unique(batches[usable])]
    candidates = [rows[usable[rows]] for rows in members]
    for _ in range(3 * (len(members) > 1)):
        for number, rows in enumerate(members):
            drawn = [own[sample(len(own), _MATCHED, rng)] for own in candidates]
            own, others = x[drawn.pop(number)], np.concatenate(drawn)
            others = x[others[sample(len(others), _MATCHED, rng)]]
            forward, backward = mutual_neighbours(own, others, 20)
            a, b = np.c_[forward, backward[::-1]]
            if not len(a):
                continue
            middle, gap = (own[a] + others[b]) / 2, others[b] - own[a]
            middle -= middle.mean(axis=0)
            scatter = middle.T @ middle
            scatter += (_RIDGE * scatter.diagonal().mean() + 1e-6) * np.eye(len(scatter))
            stretch = 0.7 * np.linalg.solve(scatter, middle.T @ gap)  # damped, as the others move too
            x[rows] += (x[rows] - own[a].mean(axis=0)) @ stretch + gap.mean(axis=0)


def pool_couplings(x: np.ndarray, couplings: sparse.csr_matrix) -> np.ndarray:
    """Average each spot with those aligned to it, unless they differ far more than such spots usually do."""
    mass = row_sums(couplings)
    partner = scale_rows(couplings, 1 / np.maximum(mass, 1e-30)) @ x
    unlike = ((x - partner) ** 2).sum(axis=1)
    trust = (mass > 0) / (1 + (unlike / (4 * np.median(unlike[mass > 0]) + 1e-6)) ** 4)
    return x + np.float32(_PARTNER_WEIGHT * trust[:, None]) * (partner - x)
