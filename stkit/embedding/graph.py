"""The alpha complex of each slice, the neighbour graph of an embedding, and their communities."""

import random

import numpy as np
from scipy import sparse
from scipy.spatial import Delaunay, KDTree

from stkit._core.neighbours import links, most_alike
from stkit._core.points import nearest
from stkit._core.threads import spread

GRAPH_SPOTS = 20_000  # neighbour graphs in an embedding are built on at most this many spots


def place(points: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    """Rows of `k` nearly nearest points, fast enough for millions of queries."""
    return KDTree(points).query(queries, list(range(1, k + 1)), eps=2)[1]


def alpha_edges(xy: np.ndarray) -> np.ndarray:
    """Edges of the alpha complex whose radius is the mean distance to 15 neighbours, as two rows."""
    if len(xy) < 4 or not np.ptp(xy, axis=0).any():
        return np.stack([np.arange(len(xy) - 1), np.arange(1, len(xy))])
    xy = xy - xy.mean(axis=0)
    radius = nearest(xy, xy, 16)[0][:, 1:].mean()
    # Joggling lets repeated and collinear spots take part.
    apex = Delaunay(xy, qhull_options="QJ Qbb").simplices.astype(np.int64)
    start, end = np.roll(apex, 1, axis=1), np.roll(apex, 2, axis=1)
    u, v = xy[start] - xy[apex], xy[end] - xy[apex]
    length = np.linalg.norm(u - v, axis=2)
    twice_area = np.abs(u[..., 0] * v[..., 1] - u[..., 1] * v[..., 0])
    small_circle = length.prod(axis=1, keepdims=True) < 2 * radius * twice_area
    edge, side = np.unique(np.minimum(start, end) * len(xy) + np.maximum(start, end), return_inverse=True)
    blocked = (length > 2 * radius) | ((u * v).sum(axis=2) < 0)  # too long, or the apex is in its disc
    side = side.ravel()
    keep = (np.bincount(side, small_circle.ravel()) > 0) | (np.bincount(side, blocked.ravel()) == 0)
    return np.stack(np.divmod(edge[keep], len(xy)))


def alpha_graph(xy: np.ndarray, slices: list[np.ndarray]) -> sparse.csr_matrix:
    """Symmetric adjacency of every slice's alpha complex. No edge joins two slices."""
    start, end = np.hstack(spread(lambda rows: rows[alpha_edges(xy[rows])], slices))
    upper = sparse.csr_matrix((np.ones(len(start), np.float32), (start, end)), shape=(len(xy), len(xy)))
    return upper + upper.T


def fuzzy_graph(points: np.ndarray, k: int = 15) -> sparse.csr_matrix:
    """UMAP's symmetric neighbour weights (McInnes et al. 2018); `k` counts the point itself."""
    distance, neighbours = most_alike(points, k - 1)
    gap = distance - distance[:, :1]
    low, high = np.full((len(points), 1), -30.0), np.full((len(points), 1), 30.0)
    for _ in range(24):  # bisect each point's log bandwidth until its weights sum to log2(k)
        middle = (low + high) / 2
        weights = np.exp(-gap * np.exp(-middle))
        wide = weights.sum(axis=1, keepdims=True) > np.log2(k)
        low, high = np.where(wide, low, middle), np.where(wide, middle, high)
    directed = links(neighbours, weights, len(points))
    return directed + directed.T - directed.multiply(directed.T)


# scanpy's Leiden is this same igraph call, and would add 10.4 s for its import and its neighbour graph.
def communities(
    adjacency: sparse.csr_matrix, rng: np.random.Generator, method: str = "leiden", resolution: float = 1.0
) -> np.ndarray:
    """Partition a symmetric weighted graph by modularity, with "leiden" or "louvain"."""
    import igraph

    upper = sparse.triu(adjacency, format="coo")
    graph = igraph.Graph(adjacency.shape[0], zip(upper.row.tolist(), upper.col.tolist(), strict=True))
    options = {"weights": upper.data.tolist(), "resolution": resolution}
    igraph.set_random_number_generator(random.Random(int(rng.integers(2**31))))  # it takes no seed
    try:
        if method == "louvain":
            return np.array(graph.community_multilevel(**options).membership)
        return np.array(graph.community_leiden("modularity", n_iterations=2, **options).membership)
    finally:
        igraph.set_random_number_generator(random)
