"""Geometry of one cloud of points: its spacing, its neighbours and compact groups."""

import numpy as np
from scipy import sparse
from scipy.spatial import cKDTree

_MANY = 20_000  # queries from which threads pay
_FEW = 1_000  # points from which a median is taken
_DISC = 21  # points that measure a density: three rings of an array, and the middle
_EVEN = 1.15  # the next neighbour's distance over the nearest's: 1 in an array, about 1.55 among cells


def nearest(points: np.ndarray, queries: np.ndarray, k: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Distances to, and rows of, the `k` points nearest each query, as two queries × k arrays."""
    ranks = np.arange(1, min(k, len(points)) + 1)
    tree = cKDTree(points, balanced_tree=False, compact_nodes=False)
    return tree.query(queries, ranks, workers=-1 if len(queries) > _MANY else 1)


def thinned(rows: np.ndarray, limit: int) -> np.ndarray:
    """At most `limit` rows, at equal steps."""
    return rows[:: 1 + (len(rows) - 1) // limit]


def spacing(points: np.ndarray) -> float:
    """Median distance from a position to the nearest different one."""
    distinct = np.unique(points[:, 0] + 1j * points[:, 1]).view(np.float64).reshape(-1, 2)
    return float(np.median(nearest(distinct, thinned(distinct, 3 * _MANY), 2)[0][:, -1]))


def pitch(points: np.ndarray) -> float:
    """Side of the square that a typical point has to itself. Unlike spacing, it ignores how regular they are."""
    distances = nearest(points, thinned(points, _FEW), _DISC)[0]
    typical = np.median(np.sqrt((distances**2).mean(axis=1)))
    return float(typical * np.sqrt(2 * np.pi / distances.shape[1])) or spacing(points)


def is_grid(points: np.ndarray) -> bool:
    """Whether a typical point's two nearest are equally far, as in an array."""
    distances = nearest(points, thinned(points, _FEW), 3)[0]
    return bool(np.median(distances[:, -1]) < _EVEN * np.median(distances[:, min(1, len(points) - 1)]))


def spatial_order(points: np.ndarray) -> np.ndarray:
    """An order of the rows in which neighbours mostly follow each other."""
    return cKDTree(points, leafsize=2).indices


def group(points: np.ndarray, n_groups: int, *, phase: float = 0.0, rounds: int = 2) -> np.ndarray:
    """Label points, in any dimension, with about `n_groups` compact groups of similar size.

    Another `phase`, from 0 to 1, draws other borders. More `rounds` of k-means make the groups rounder.
    """
    if n_groups >= len(points):
        return np.arange(len(points))
    order = spatial_order(points)
    labels = np.empty(len(points), dtype=np.intp)
    labels[order] = (np.arange(len(points)) * (n_groups / len(points)) + phase).astype(np.intp) % n_groups
    for _ in range(rounds):
        labels = _compact(nearest(averager(labels) @ points, points)[1][:, 0])
    return labels


def squares(points: np.ndarray, side: float) -> np.ndarray:
    """Label points by the square of this side that they lie in."""
    cells = ((points - points.min(axis=0)) / side + 1e-3).astype(np.int64)
    return np.unique(cells[:, 0] * (cells[:, 1].max() + 1) + cells[:, 1], return_inverse=True)[1]


def _compact(labels: np.ndarray) -> np.ndarray:
    return (np.cumsum(np.bincount(labels) > 0) - 1)[labels]


def averager(labels: np.ndarray, weights: np.ndarray | None = None) -> sparse.csr_matrix:
    """The groups × points matrix that takes each group's weighted mean."""
    weights = np.ones(len(labels)) if weights is None else weights
    shares = weights / np.bincount(labels, weights)[labels]
    return sparse.csr_matrix((shares, (labels, np.arange(len(labels)))))


def kernel(points: np.ndarray, queries: np.ndarray, width: float, k: int) -> sparse.csr_matrix:
    """The queries × points matrix of Gaussian weights on the `k` nearest points. Rows sum to 1."""
    distances, columns = nearest(points, queries, k)
    weights = np.exp((distances[:, :1] ** 2 - distances**2) / (2 * width**2))
    weights /= weights.sum(axis=1, keepdims=True)
    starts = np.arange(0, weights.size + 1, weights.shape[1])
    return sparse.csr_matrix((weights.ravel(), columns.ravel(), starts), shape=(len(queries), len(points)))
