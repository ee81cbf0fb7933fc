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
from stkit._core.threads import blocks, spread
from stkit.embedding.graph import GRAPH_SPOTS, mutual_neighbours
from stkit.embedding.settings import Settings
from stkit.embedding.smoothing import centre_groups, is_spatial, neighbourhood_sizes, slice_numbers, smooth

_TESTED_GENES = 100
_PCA_SPOTS = 20_000
_PARTNER_WEIGHT = 0.3  # of a spot's aligned partners, against its own
_ROUNDS = 3
_MATCHED = 600  # spots of a batch that are matched with as many from the others
_RIDGE = 0.3  # on a batch's linear map, as a share of the mean variance
_PRIOR_PAIRS = 400  # matches' worth of further ridge, which keeps small batches from being reshaped


@dataclass(frozen=True)
class Inputs:
    """The encoder's inputs for all slices."""

    features: np.ndarray | sparse.csr_matrix
    guide: np.ndarray  # a few dense columns, in which the first mutual neighbours are found
    xy: np.ndarray
    slices: list[np.ndarray]
    usable: np.ndarray  # spots with enough genes to take part in the fit
    genes: np.ndarray
    gene_score: str  # by which they were chosen: "moran", "variance" or "seurat_v3"
    neighbours: np.ndarray  # about how many spots were averaged, in each slice


def prepare(
    counts: sparse.csr_matrix,
    xy: np.ndarray,
    slices: list[np.ndarray],
    batches: np.ndarray,
    couplings: sparse.csr_matrix | None,
    settings: Settings,
    rng: np.random.Generator,
) -> Inputs:
    """Choose genes and build the encoder's inputs. `batches` holds a number for each spot."""
    usable = _usable_spots(counts, slices)
    if settings.inputs == "genes":
        genes = variable_genes(counts, [rows[usable[rows]] for rows in slices], settings.n_genes)
        features = log_normalize(counts)[:, genes]
        guide = slice_pca(features, [np.arange(len(xy))], settings.n_components, rng)
        for rows in slices:
            drawn = guide[rows[sample(len(rows), GRAPH_SPOTS, rng)]]
            near = most_alike(drawn, 10, guide[rows])[1]
            guide[rows] = links(near, 1 / near.shape[1], len(drawn)) @ drawn
        return Inputs(features, guide, xy, slices, usable, genes, "seurat_v3", np.ones(len(slices), int))

    totals, graph = row_sums(counts), spatial_graph(xy, slices)
    depth = np.median(totals[totals > 0])
    # Scaling to 10,000 would turn shallow spots into all-or-nothing values.
    logged = log_normalize(counts, totals=totals, target_sum=depth)
    genes, gene_score, x = spatial_components(logged, graph, batches, usable, settings, rng)
    sizes = (
        np.full(len(slices), settings.neighbours)
        if settings.neighbours
        else neighbourhood_sizes(x, graph, slices)
    )
    x = smooth(x, graph, sizes[slice_numbers(slices)], np.where(usable, 1, 0.01))
    # A batch's mean reflects its mix of tissues as much as its technique, so matching starts from half of it.
    x = (x + centre_groups(x, batches)) / 2
    match_batches(x, batches, usable, rng)
    if couplings is not None:
        x = pool_couplings(x, couplings)
    x -= x.mean(axis=0)
    x /= max(np.sqrt(x.var(axis=0).mean()), 1e-6)
    return Inputs(x, x, xy, slices, usable, genes, gene_score, sizes.round().astype(int))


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
    """Genes with the highest mean, over slices, of Seurat v3's clipped standardised variance.

    Genes that are rare in any slice are left out, as the network would learn single spots from them. scanpy's
    version needs another dependency, scikit-misc.
    """
    score, is_common = np.zeros(counts.shape[1]), np.ones(counts.shape[1], bool)
    for rows in slices:
        part, n = counts[rows], len(rows)
        gene = part.indices
        mean, square = (
            np.bincount(gene, part.data.astype(float) ** power, len(score)) / n for power in (1, 2)
        )
        found = np.bincount(gene, minlength=len(score))
        seen = (square - mean**2 > 1e-9) & (found >= min(50, n / 50))
        if seen.any():
            is_common &= seen
            trend, spread = np.vander(np.log(mean[seen]), 4), np.ones(len(score))
            spread[seen] = np.exp(trend @ np.linalg.lstsq(trend, np.log((square - mean**2)[seen]))[0])
            clipped = np.minimum((part.data - mean[gene]) ** 2 / spread[gene], n)
            score += seen * (np.bincount(gene, clipped, len(score)) + (n - found) * mean**2 / spread) / n
    candidates = np.flatnonzero(is_common) if is_common.any() else np.arange(len(score))
    return np.sort(candidates[np.argsort(-score[candidates], kind="stable")[:n_genes]])


def spatial_components(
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
    variance, moran = _moran(x, graph, batches)
    ranked = np.argsort(-moran, kind="stable")
    leading = centre_groups(x[:, ranked[:_TESTED_GENES]].toarray(), batches)
    spatial = is_spatial(leading, graph, x.shape[1])
    if not spatial:
        ranked, moran, graph = np.argsort(-variance, kind="stable"), np.ones(len(moran)), 0 * graph
    genes = np.sort(ranked[: settings.n_genes])
    scale = (np.clip(moran, 1e-4, 0.1) ** 0.25 / np.sqrt(variance))[genes].astype(np.float32)
    x = x[:, genes]
    x = with_data(x, x.data * scale[x.indices])
    rows = np.flatnonzero(usable)[sample(usable.sum(), _PCA_SPOTS, rng)]
    around = (graph + sparse.identity(len(usable), np.float32, "csr"))[rows]
    local_means = _mix_dense(scale_rows(around, 1 / row_sums(around)), x)
    axes = principal_axes(local_means, _indicators(batches[rows]), settings.n_components, rng)
    return genes, "moran" if spatial else "variance", x @ axes


def _mix_dense(weights: sparse.csr_matrix, x: sparse.csr_matrix) -> np.ndarray:
    """`weights @ x` as a dense array. Making blocks dense first spares a product of two sparse matrices."""

    def mix(part: slice) -> np.ndarray:
        needed = np.unique(weights[part].indices)
        return weights[part][:, needed] @ x[needed].toarray()

    return np.vstack(spread(mix, blocks(weights.shape[0], 2048)))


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
    The first rounds only shift, because a stretch could make up for a wrong offset by collapsing the batch.
    """
    members = [np.flatnonzero(batches == number) for number in np.unique(batches[usable])]
    candidates = [rows[usable[rows]] for rows in members]
    if len(members) < 2:
        return
    for stretches in [False] * _ROUNDS + [True] * _ROUNDS:
        drawn = [rows[sample(len(rows), _MATCHED, rng)] for rows in candidates]
        for number, rows in enumerate(members):
            others = np.concatenate(drawn[:number] + drawn[number + 1 :])
            own, others = x[drawn[number]], x[others[sample(len(others), _MATCHED, rng)]]
            forward, backward = mutual_neighbours(own, others, 15)
            a, b = np.c_[forward, backward[::-1]]
            if not len(a):
                continue
            if stretches:
                x[rows] += (x[rows] - own[a].mean(axis=0)) @ _stretch(own[a], others[b])
            x[rows] += (others[b] - own[a]).mean(axis=0)


def _stretch(own: np.ndarray, partners: np.ndarray) -> np.ndarray:
    """Ridge regression of the gaps between matched spots on their midpoints, damped as the partners move too."""
    middle = (own + partners) / 2
    middle -= middle.mean(axis=0)
    scatter = middle.T @ middle
    ridge = (_RIDGE + _PRIOR_PAIRS / len(own)) * scatter.diagonal().mean() + 1e-6
    return 0.7 * np.linalg.solve(
        scatter + ridge * np.eye(len(scatter), dtype=own.dtype), middle.T @ (partners - own)
    )


def pool_couplings(x: np.ndarray, couplings: sparse.csr_matrix) -> np.ndarray:
    """Average each spot with those aligned to it, unless they differ far more than such spots usually do."""
    mass = row_sums(couplings)
    partner = scale_rows(couplings, 1 / np.maximum(mass, 1e-30)) @ x
    unlike = ((x - partner) ** 2).sum(axis=1)
    trust = (mass > 0) / (1 + (unlike / (4 * np.median(unlike[mass > 0]) + 1e-6)) ** 4)
    return x + np.float32(_PARTNER_WEIGHT * trust[:, None]) * (partner - x)
