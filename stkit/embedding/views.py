"""Random views of a graph, which spare what its communities hold in common."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse


@dataclass(frozen=True)
class Views:
    """Multipliers of the masking and keeping rates. All ones gives uniform views."""

    strength: np.ndarray  # of each spot's community
    masking: np.ndarray  # slices by features
    keeping: sparse.csr_matrix  # on the edges of the spatial graph


def _relative(scores: np.ndarray) -> np.ndarray:
    """Min–max scaled scores over their mean, or ones where the scores say nothing."""
    if not scores.size or np.ptp(scores) < 1e-12:
        return np.ones_like(scores)
    return (scores - scores.min()) / (scores - scores.min()).mean()


def _community_strength(adjacency: sparse.csr_matrix, community: np.ndarray) -> np.ndarray:
    """For each spot, its community's term of the modularity: m_c / m − (D_c / 2m)²."""
    start, end = (community[ends] for ends in adjacency.nonzero())
    n, total = community.max() + 1, max(len(start), 1)
    inside, degree = np.bincount(start[start == end], minlength=n), np.bincount(start, minlength=n)
    return (inside / total - (degree / total) ** 2)[community]


def uniform_views(graph: sparse.csr_matrix, n_slices: int, n_features: int) -> Views:
    """Views that treat all features and all edges alike."""
    return Views(np.zeros(graph.shape[0]), np.ones((n_slices, n_features)), graph.copy())


def community_views(
    features: np.ndarray | sparse.csr_matrix,
    graph: sparse.csr_matrix,
    slices: list[np.ndarray],
    community: np.ndarray,
) -> Views:
    """Communal attribute voting and communal edge dropping. Communities are numbered in each slice."""
    views = uniform_views(graph, len(slices), features.shape[1])
    strength, entries = views.strength, graph.copy()
    entries.data = np.arange(graph.nnz)
    for number, rows in enumerate(slices):
        strength[rows] = _community_strength(graph[rows][:, rows], community[rows])
        votes = abs(features[rows]).T @ strength[rows]
        if (votes > 0).any():
            views.masking[number] = _relative(-np.log(np.where(votes > 0, votes, votes.max())))
        edges = entries[rows].tocoo()
        start, end = rows[edges.row], edges.col
        scores = np.where(
            community[start] == community[end], strength[start], -strength[start] - strength[end]
        )
        views.keeping.data[edges.data] = _relative(scores) + 1e-9  # a zero would vanish from the graph
    return views
