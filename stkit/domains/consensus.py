"""Domains as the consensus of many quick clusterings (evidence accumulation; Fred and Jain 2005)."""

import numpy as np
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from stkit._core.neighbours import links
from stkit._core.pca import principal_axes
from stkit._core.progress import tracked
from stkit._core.sampling import sample
from stkit._core.threads import one_blas_thread
from stkit.domains.clustering import fit_mixture, graph_clusters, mixture_clusters
from stkit.domains.tree import Tree, by_size
from stkit.embedding.smoothing import Pools, centre_groups, is_spatial, neighbourhood_sizes, smooth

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
_PROFILE_SPOTS = 5000
_LANDMARKS = 2500
_SIMILARITY = 0.81  # groups that are more alike stay one domain, unless a number is given


@one_blas_thread
def find_domains(
    z: np.ndarray,
    pools: Pools | None,
    rng: np.random.Generator,
    n_domains: int | None = None,
    method: str = "consensus",
    resolution: float = 0.3,
) -> tuple[np.ndarray, Tree]:
    """Each spot's domain, and the consensus tree. `z` has a row for each pool, or each spot if there are none.

    `z` is first smoothed as far as it needs, which is not at all if it is smooth or has no positions.
    """
    z = (z - z.mean(axis=0, dtype=float)).astype(np.float32)
    of_spot = pools.of_spot if pools else np.arange(len(z), dtype=np.int32)
    spatial = not pools or is_spatial(centre_groups(z, pools.slice_of), pools.graph, z.shape[1])
    graph = pools.graph if pools and spatial else sparse.csr_matrix((len(z), len(z)), dtype=np.float32)
    if pools and spatial:
        z = smooth(z, graph, neighbourhood_sizes(z, pools)[pools.slice_of], np.bincount(of_spot))

    profiles = _profiles(_clusterings([z, smooth(z, graph, _BROAD)], rng), rng)
    n_leaves = max(LEAVES, n_domains or 0)
    landmarks = profiles[sample(len(z), max(_LANDMARKS, n_leaves), rng)]
    leaves, parents, similarities = _descend(profiles, landmarks, n_leaves)
    n_automatic = 1 + int((similarities < _SIMILARITY).sum()) if spatial else 1
    tree = Tree(of_spot, leaves, parents, smooth(profiles, graph, _NEARBY), n_automatic, spatial)
    if method == "consensus" or not (n_domains or spatial):
        return tree.cut(n_domains), tree
    if method == "mixture":
        return by_size(mixture_clusters(z, rng, n_domains or n_automatic)[of_spot]), tree
    return by_size(graph_clusters(z, rng, n_domains, method=method, resolution=resolution)[of_spot]), tree


def _clusterings(scales: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Pools × clusterings: labels from mixtures that differ in their axes, weights and number of clusters.

    All of them cluster the first of `scales`, along the principal axes of one or another.
    """
    rows = sample(len(scales[0]), 20_000, rng)
    bases = [principal_axes(z[rows], None, _COMPONENTS[1], rng).T @ scales[0].T for z in scales]
    deviations = [z.std(axis=1) + 1e-3 * z.std() + 1e-20 for z in bases]
    n_clusters = np.geomspace(*_CLUSTERS, _CLUSTERINGS).round().astype(int)
    seeds = rng.integers(2**63, size=_CLUSTERINGS)

    def cluster(number: int) -> np.ndarray:
        own, basis = np.random.default_rng(seeds[number]), number % len(bases)
        weights = own.lognormal(0, _JITTER, len(bases[basis]))
        weights /= deviations[basis] ** own.uniform(0, _WHITENING)
        kept = slice(own.integers(*_COMPONENTS, endpoint=True))
        z = bases[basis][kept] * np.float32(weights[kept, None])
        if own.random() < _SPHERICAL:
            lengths = np.sqrt(np.einsum("ij,ij->j", z, z))
            z /= lengths + 0.2 * lengths.mean() + 1e-20
        return fit_mixture(z, n_clusters[number], _EM_ROUNDS, own)[0]

    return np.array(tracked("Clustering", cluster, range(_CLUSTERINGS))).T.copy()


def _profiles(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each pool's row of the co-association matrix, in that matrix's leading eigenvectors, at unit length."""
    ends = np.cumsum(labels.max(axis=0).astype(np.int32) + 1, dtype=np.int32)
    members = links(labels + np.r_[np.int32(0), ends[:-1]], 1, ends[-1])
    drawn = members[sample(len(labels), _PROFILE_SPOTS, rng)].toarray()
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
