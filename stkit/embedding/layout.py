"""A UMAP layout (McInnes et al. 2018) in plain NumPy, which needs no compiling."""

import numpy as np

from stkit._core.sampling import sample
from stkit.embedding.graph import fuzzy_graph, place

_LAID_OUT = 5000
_DIFFUSION = 300
_EPOCHS = 200
_NEGATIVES = 5
_A, _B = 0.583, 1.334  # UMAP's curve 1 / (1 + a d^2b) for min_dist 0.5 and spread 1


def umap(z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Lay out a sample, and put the others among their sampled neighbours."""
    rows = sample(len(z), _LAID_OUT, rng)
    graph, start = fuzzy_graph(z[rows]), z[rows] - z[rows].mean(axis=0)
    edges, degree = graph.tocoo(), 1 + np.asarray(graph.sum(axis=1))
    for _ in range(_DIFFUSION):  # like UMAP's spectral start, but separate islands keep their places
        start = (start + graph @ start) / degree
    start -= start.mean(axis=0)
    start = start @ np.linalg.svd(start, full_matrices=False)[2][:2].T
    start = np.pad(start, ((0, 0), (0, 2 - start.shape[1]))) * 10 / max(np.abs(start).max(), 1e-12)
    points = (start + rng.normal(0, 1e-3, start.shape)).astype(np.float32).T
    for epoch in range(_EPOCHS):
        drawn = rng.random(edges.nnz, np.float32) < edges.data
        head, tail = edges.row[drawn], edges.col[drawn]
        others = np.vstack([tail, rng.integers(len(rows), size=(_NEGATIVES, len(head)))])
        gap = points.take(head, axis=1)[:, None] - points.take(others, axis=1)
        square = gap[0] ** 2 + gap[1] ** 2 + 1e-3
        curve = _A * square**_B
        force = 2 * _B / (square * (1 + curve))
        force[0] *= -2 * curve[0]  # an edge pulls on both its ends; random others push
        moves = np.clip(force * gap, -4, 4).sum(axis=1) * (0.5 * (1 - epoch / _EPOCHS))
        points += np.stack([np.bincount(head, move, len(rows)) for move in moves])
    if len(rows) == len(z):
        return points.T.copy()
    near = points.T[place(z[rows], z, 3)]
    # Neighbours on another island would drag a spot into the void between them.
    close = np.linalg.norm(near - near[:, :1], axis=2, keepdims=True) < 1.5
    weights = close * rng.random(close.shape, np.float32) + 1e-6
    layout = (near * weights).sum(axis=1) / weights.sum(axis=1)
    layout[rows] = points.T
    return layout
