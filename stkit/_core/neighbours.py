"""Neighbours in an embedding or within slices, and tables of them as sparse graphs."""

import numpy as np
from scipy import sparse

from stkit._core.points import nearest
from stkit._core.threads import blocks, one_blas_thread, spread

_GROUP = 16


def distance_factors(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two matrices whose product holds the squared distances from the rows of `a` to those of `b`."""
    a, b = a - b.mean(axis=0), b - b.mean(axis=0)
    left = np.column_stack([a, (a**2).sum(axis=1), np.ones(len(a), a.dtype)])
    return left, np.vstack([-2 * b.T, np.ones(len(b), b.dtype), (b**2).sum(axis=1)])


# scikit-learn's search takes 1.5 s to import, which is as long as a whole embedding.
@one_blas_thread
def most_alike(
    points: np.ndarray, k: int, queries: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Distances and rows of up to `k` nearest points in many dimensions; by default, each one's others."""
    targets = points if queries is None else queries
    k = min(k, len(points) - (queries is None))
    if k < 1 or not len(targets):
        return np.zeros((len(targets), max(k, 0))), np.zeros((len(targets), max(k, 0)), int)
    left, right = distance_factors(targets, points)

    def search(part: slice) -> tuple[np.ndarray, np.ndarray]:
        squares = left[part] @ right
        if queries is None:
            np.fill_diagonal(squares[:, part], np.inf)
        rows = _smallest(squares, k)
        squares = np.take_along_axis(squares, rows, 1).clip(0)
        return np.sqrt(np.sort(squares)), np.take_along_axis(rows, np.argsort(squares), 1)

    distances, rows = zip(*spread(search, blocks(len(targets), 1 + 2**20 // len(points))), strict=True)
    return np.vstack(distances), np.vstack(rows)


def _smallest(costs: np.ndarray, k: int) -> np.ndarray:
    """Columns of each row's `k` least. They lie in the `k` groups of columns with the least minima, or in no group."""
    n_rows, n_groups = len(costs), costs.shape[1] // _GROUP
    if n_groups < 4 * k:
        return np.argpartition(costs, k - 1)[:, :k]
    minima = costs[:, : _GROUP * n_groups].reshape(n_rows, _GROUP, n_groups).min(axis=1)
    grouped = np.argpartition(minima, k - 1)[:, :k, None] + n_groups * np.arange(_GROUP)
    rest = np.tile(np.arange(_GROUP * n_groups, costs.shape[1]), (n_rows, 1))
    candidates = np.c_[grouped.reshape(n_rows, -1), rest]
    return np.take_along_axis(
        candidates, np.argpartition(np.take_along_axis(costs, candidates, 1), k - 1)[:, :k], 1
    )


def mutual_neighbours(
    a: np.ndarray, b: np.ndarray, k: int, rng: np.random.Generator | None = None
) -> list[np.ndarray]:
    """For `a`, then `b`: the rows that have mutual neighbours, above each one's nearest or, with `rng`, any of them."""
    squares = np.matmul(*distance_factors(a, b))
    k_a, k_b = min(k, len(b)) - 1, min(k, len(a)) - 1
    reach_a, reach_b = np.partition(squares, k_a)[:, k_a], np.partition(squares, k_b, axis=0)[k_b]
    mutual = np.flatnonzero((squares <= reach_a[:, None]) & (squares <= reach_b))
    mutual = mutual[np.argsort(squares.flat[mutual])] if rng is None else rng.permutation(mutual)
    pairs = np.array(np.divmod(mutual, len(b)))
    return [ends[:, np.unique(ends[0], return_index=True)[1]] for ends in (pairs, pairs[::-1])]


def links(neighbours: np.ndarray, weights: np.ndarray | float, n_columns: int) -> sparse.csr_matrix:
    """A table of neighbours, one row for each spot, as a sparse matrix."""
    n, k = neighbours.shape
    values = np.broadcast_to(np.float32(weights), (n, k)).flatten()
    return sparse.csr_matrix((values, neighbours.flatten(), np.arange(n + 1) * k), shape=(n, n_columns))


def neighbourhood_means(xy: np.ndarray, slices: list[np.ndarray], size: int) -> sparse.csr_matrix:
    """The matrix that averages each spot with its nearest in its slice, `size` spots in all."""
    return links(np.c_[np.arange(len(xy)), spatial_neighbours(xy, slices, size - 1)], 1 / size, len(xy))


def spatial_neighbours(xy: np.ndarray, slices: list[np.ndarray], k: int) -> np.ndarray:
    """Each spot's `k` nearest others in its own slice. A tiny slice fills up with the spot itself."""
    table = np.repeat(np.arange(len(xy))[:, None], k, axis=1)
    for rows in slices:
        found = nearest(xy[rows], xy[rows], k + 1)[1][:, 1:]
        table[rows, : found.shape[1]] = rows[found]
    return table


def spatial_graph(xy: np.ndarray, slices: list[np.ndarray]) -> sparse.csr_matrix:
    """Symmetric weights between each spot and the ring around it, within slices and without self-loops.

    Weights fall steeply beyond the fourth neighbour, so hexagonal grids, square grids and cells all get one ring.
    """
    table = spatial_neighbours(xy, slices, 8)
    distances = np.linalg.norm(xy[table] - xy[:, None], axis=2)
    radius = 1.35 * distances[:, :4].max(axis=1, keepdims=True) + 1e-30
    is_other = table != np.arange(len(xy))[:, None]
    directed = links(table, is_other / (1 + (distances / radius) ** 12), len(xy))
    graph = directed.maximum(directed.T)
    graph.sum_duplicates()  # or scipy would sort it in place later, under other threads
    return graph
