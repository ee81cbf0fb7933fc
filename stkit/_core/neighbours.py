"""Neighbours in an embedding or within slices, and tables of them as sparse graphs."""

import numpy as np
from scipy import sparse

from stkit._core.points import nearest


def most_alike(
    points: np.ndarray, k: int, queries: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Distances and rows of up to `k` nearest points in many dimensions; by default, each one's others."""
    from sklearn.neighbors import NearestNeighbors

    k = min(k, len(points) - (queries is None))
    if k < 1:
        return np.zeros((len(points), 0)), np.zeros((len(points), 0), int)
    return NearestNeighbors(n_neighbors=k, algorithm="brute").fit(points).kneighbors(queries)


def links(neighbours: np.ndarray, weights: np.ndarray | float, n_columns: int) -> sparse.csr_matrix:
    """A table of neighbours, one row for each spot, as a sparse matrix."""
    n, k = neighbours.shape
    values = np.broadcast_to(np.float32(weights), (n, k)).flatten()
    return sparse.csr_matrix((values, neighbours.flatten(), np.arange(n + 1) * k), shape=(n, n_columns))


def spatial_neighbours(xy: np.ndarray, slices: list[np.ndarray], k: int) -> np.ndarray:
    """Each spot's `k` nearest others in its own slice. A tiny slice fills up with the spot itself."""
    table = np.repeat(np.arange(len(xy))[:, None], k, axis=1)
    for rows in slices:
        found = nearest(xy[rows], xy[rows], k + 1)[1][:, 1:]
        table[rows, : found.shape[1]] = rows[found]
    return table
