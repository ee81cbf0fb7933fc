"""Domains as the consensus of many quick clusterings (evidence accumulation; Fred and Jain 2005)."""

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from stkit._core.neighbours import spatial_graph
from stkit._core.pca import principal_axes
from stkit._core.points import averager
from stkit._core.sampling import sample
from stkit._core.threads import one_blas_thread, spread
from stkit.domains.clustering import fit_mixture
from stkit.domains.tree import Tree, one_hot
from stkit.embedding.smoothing import centre_groups, diffusion_steps, is_spatial, pool, slice_numbers, smooth

LEAVES = 128
_CLUSTERINGS = 64
_CLUSTERS = 3, 20
_COMPONENTS = 10, 24
_LANDMARKS = 2000
_TOGETHER = 0.2


def find_domains(
    z: np.ndarray,
    xy: np.ndarray | None,
    slices: list[np.ndarray],
    n_domains: int | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """Each spot's domain, as `stkit.tl.domains` finds it by default."""
    return fit_tree(*regional(z, xy, slices), rng).cut(n_domains)


@one_blas_thread
def regional(
    z: np.ndarray, xy: np.ndarray | None, slices: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, bool]:
    """`z` pooled and smoothed as far as it needs, each spot's pool, and whether `z` varies in space."""
    if xy is None:
        return (z - z.mean(axis=0)).astype(np.float32), np.arange(len(z), dtype=np.int32), True
    pools = pool(xy, slices)
    z = averager(pools.of_spot).astype(z.dtype) @ z
    z = (z - z.mean(axis=0)).astype(np.float32)
    graph, numbers = spatial_graph(pools.xy, pools.slices), slice_numbers(pools.slices)
    if not is_spatial(centre_groups(z, numbers), graph, z.shape[1]):
        return z, pools.of_spot, False
    steps = diffusion_steps(z, graph, pools.slices)
    return smooth(z, graph, steps[numbers], np.bincount(pools.of_spot)), pools.of_spot, True


@one_blas_thread
def fit_tree(
    z: np.ndarray, pools: np.ndarray, spatial: bool, rng: np.random.Generator, n_leaves: int = LEAVES
) -> Tree:
    """Link the rows of `z` by how often they fall into the same cluster."""
    votes = _votes(z, rng)
    clusters, landmarks = one_hot(votes), sample(len(z), max(_LANDMARKS, n_leaves), rng)
    drawn = clusters[landmarks].toarray()
    apart = 1 - drawn @ drawn.T / votes.shape[1]
    if not apart.any():
        return Tree(pools, np.zeros(len(z), int), np.zeros((1, 1), int), votes, 1, spatial)
    merges = hierarchy.linkage(squareform(apart), "average")
    n_leaves = min(n_leaves, 1 + (merges[:, 2] > 0).sum())
    cuts = _cuts(merges, n_leaves)
    leaves = (clusters @ (averager(cuts[-1]) @ drawn).T.astype(np.float32)).argmax(axis=1)
    leaves[landmarks] = cuts[-1]
    firsts = np.unique(cuts[-1], return_index=True)[1]
    n_automatic = 1 + int((merges[:, 2] > 1 - _TOGETHER).sum()) if spatial else 1
    return Tree(pools, leaves, cuts[:, firsts], votes, n_automatic, spatial)


def _cuts(merges: np.ndarray, n_leaves: int) -> np.ndarray:
    merges = merges.copy()
    merges[:, 2] = np.arange(len(merges))
    return np.array([hierarchy.fcluster(merges, n + 1, "maxclust") - 1 for n in range(n_leaves)], np.int16)


def _votes(z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    z = z - z.mean(axis=0)
    z = z @ principal_axes(z[sample(len(z), 20_000, rng)], None, 32, rng)

    def vote(task: tuple[int, np.random.Generator]) -> np.ndarray:
        n_clusters, rng = task
        leading = z[:, : rng.integers(*_COMPONENTS)]
        weights = rng.lognormal(0, 0.3, leading.shape[1]).astype(np.float32)
        return fit_mixture(leading * weights, n_clusters, 15, rng)[0].astype(np.uint8)

    numbers = np.linspace(*_CLUSTERS, _CLUSTERINGS).round().astype(int)
    seeds = map(np.random.default_rng, rng.integers(2**63, size=_CLUSTERINGS))
    return np.column_stack(spread(vote, list(zip(numbers, seeds, strict=True))))
