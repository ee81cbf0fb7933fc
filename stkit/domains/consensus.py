"""Domains as the consensus of many quick clusterings (evidence accumulation; Fred and Jain 2005)."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform
from tqdm.auto import tqdm

from stkit._core.neighbours import links, spatial_graph
from stkit._core.pca import principal_axes
from stkit._core.points import averager
from stkit._core.sampling import sample
from stkit._core.threads import one_blas_thread, spread
from stkit.domains.clustering import fit_mixture
from stkit.domains.tree import Tree
from stkit.embedding.smoothing import (
    centre_groups,
    is_spatial,
    neighbourhood_sizes,
    pool,
    slice_numbers,
    smooth,
)

LEAVES = 128
_CLUSTERINGS = 160
_CLUSTERS = 2, 18  # in a clustering
_COMPONENTS = 4, 32  # that it sees
_JITTER = 0.3  # spread of the log weights that it gives them
_WHITENING = 0.5  # highest power of their spread that it divides them by
_SPHERICAL = 0.3  # share of clusterings that see directions rather than lengths
_EM_ROUNDS = 12
_BROAD = 25  # spots averaged to find the axes of broad patterns
_NEARBY = 7  # spots whose profiles are averaged for the confidence, which is then low near borders
_PROFILE_RANK = 48
_LANDMARKS = 2500
_SIMILARITY = 0.81  # groups that are more alike stay one domain, unless a number is given


@dataclass(frozen=True)
class Regional:
    """A representation after pooling and smoothing."""

    z: np.ndarray  # a row for each pool
    pools: np.ndarray  # of each spot
    is_spatial: bool
    graph: sparse.csr_matrix | None = None  # of the pools, if there is anything to smooth

    def smooth(self, values: np.ndarray, size: int) -> np.ndarray:
        """`values` of the pools, averaged over about `size` of them."""
        return values if self.graph is None else smooth(values, self.graph, size)


def find_domains(
    z: np.ndarray,
    xy: np.ndarray | None,
    slices: list[np.ndarray],
    n_domains: int | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """Each spot's domain, as `stkit.tl.domains` finds it by default."""
    return fit_tree(regional(z, xy, slices), rng).cut(n_domains)


@one_blas_thread
def regional(z: np.ndarray, xy: np.ndarray | None, slices: list[np.ndarray]) -> Regional:
    """Pool and smooth `z` as far as it needs, which is not at all if it is smooth or has no positions."""
    if xy is None:
        z = (z - z.mean(axis=0)).astype(np.float32)
        return Regional(z, np.arange(len(z), dtype=np.int32), True)
    pools = pool(xy, slices)
    z = averager(pools.of_spot).astype(z.dtype) @ z
    z = (z - z.mean(axis=0, dtype=float)).astype(np.float32)
    graph, numbers = spatial_graph(pools.xy, pools.slices), slice_numbers(pools.slices)
    if not is_spatial(centre_groups(z, numbers), graph, z.shape[1]):
        return Regional(z, pools.of_spot, False)
    sizes = neighbourhood_sizes(z, graph, pools.slices)
    z = smooth(z, graph, sizes[numbers], np.bincount(pools.of_spot))
    return Regional(z, pools.of_spot, True, graph)


@one_blas_thread
def fit_tree(data: Regional, rng: np.random.Generator, n_leaves: int = LEAVES) -> Tree:
    """Link a sample of pools by their profiles, with average linkage, and pass all pools down that tree."""
    profiles = _profiles(_clusterings(data, rng), rng)
    landmarks = profiles[sample(len(profiles), max(_LANDMARKS, n_leaves), rng)]
    leaves, parents, similarities = _descend(profiles, landmarks, n_leaves)
    n_automatic = 1 + int((similarities < _SIMILARITY).sum()) if data.is_spatial else 1
    return Tree(data.pools, leaves, parents, data.smooth(profiles, _NEARBY), n_automatic, data.is_spatial)


def _clusterings(data: Regional, rng: np.random.Generator) -> np.ndarray:
    """Pools × clusterings: labels from mixtures that differ in their axes, weights and number of clusters."""
    rows = sample(len(data.z), 20_000, rng)
    bases = [
        data.z @ principal_axes(z[rows], None, _COMPONENTS[1], rng)
        for z in (data.z, data.smooth(data.z, _BROAD))
    ]
    bases = [(z, z.std(axis=0) + 1e-3 * z.std() + 1e-20) for z in bases]
    numbers = np.geomspace(*_CLUSTERS, _CLUSTERINGS).round().astype(int)
    seeds = rng.integers(2**63, size=_CLUSTERINGS)

    def cluster(number: int) -> np.ndarray:
        own = np.random.default_rng(seeds[number])
        z, spreads = bases[number % 2]
        weights = own.lognormal(0, _JITTER, len(spreads)) / spreads ** own.uniform(0, _WHITENING)
        kept = slice(own.integers(*_COMPONENTS, endpoint=True))
        z = z[:, kept] * weights[kept].astype(np.float32)
        if own.random() < _SPHERICAL:
            lengths = np.sqrt(np.einsum("ij,ij->i", z, z))[:, None]
            z /= lengths + 0.2 * lengths.mean() + 1e-20
        labels = fit_mixture(z, numbers[number], _EM_ROUNDS, own)[0]
        progress.update()
        return labels.astype(np.uint8)

    with tqdm(desc="Clustering", total=_CLUSTERINGS, leave=False, disable=None) as progress:
        return np.column_stack(spread(cluster, range(_CLUSTERINGS)))


def _profiles(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each pool's row of the co-association matrix, in that matrix's leading eigenvectors, at unit length."""
    ends = np.cumsum(labels.max(axis=0).astype(np.int32) + 1, dtype=np.int32)
    members = links(labels + np.r_[np.int32(0), ends[:-1]], 1, ends[-1])
    drawn = members[sample(len(labels), 2 * _LANDMARKS, rng)].toarray()
    axes = principal_axes(drawn, np.zeros((len(drawn), 0), np.float32), _PROFILE_RANK, rng)
    profiles = members @ (axes * np.linalg.norm(drawn @ axes, axis=0))
    return profiles / np.linalg.norm(profiles, axis=1, keepdims=True)


def _descend(
    profiles: np.ndarray, landmarks: np.ndarray, n_leaves: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pool's leaf, each leaf's parent, and the similarity across each split.

    At each split of the landmarks' tree, from the root down, a pool takes the side that it is more like.
    """
    distances = np.maximum(1 - squareform(landmarks @ landmarks.T, checks=False), 0)
    merges = hierarchy.linkage(distances, "average") if len(landmarks) > 1 else np.zeros((0, 4))
    sums = list(np.c_[landmarks, np.ones(len(landmarks))])
    for left, right in merges[:, :2].astype(int):
        sums.append(sums[left] + sums[right])
    means = np.array([total[:-1] / total[-1] for total in sums], np.float32)

    leaves, parents, similarities = np.zeros(len(profiles), np.int32), [0], []
    leaf_of = {len(means) - 1: 0}
    for node, (left, right, distance, _) in reversed(list(enumerate(merges, len(landmarks)))):
        if len(parents) == n_leaves or distance < 1e-5:
            break
        if node not in leaf_of:
            continue
        leaf, left, right = leaf_of[node], int(left), int(right)
        rows = np.flatnonzero(leaves == leaf)
        goes_right = profiles[rows] @ (means[right] - means[left]) > 0
        leaf_of[right if goes_right.all() else left] = leaf
        if goes_right.any() and not goes_right.all():
            leaves[rows[goes_right]] = leaf_of[right] = len(parents)
            parents.append(leaf)
            similarities.append(1 - distance)
    return leaves, np.array(parents), np.array(similarities)
