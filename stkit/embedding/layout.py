"""A UMAP layout (McInnes et al. 2018) in plain NumPy, which needs no compiling."""

import numpy as np
import pandas as pd
from scipy import sparse

from stkit._core.pca import principal_axes
from stkit._core.sampling import sample
from stkit._core.threads import one_blas_thread
from stkit.embedding.graph import fuzzy_graph, place

_LAID_OUT = 5000
_DIFFUSION = 300
_EPOCHS = 200
_NEGATIVES = 5  # random points that push a point, for each edge that pulls it
_DRAWN = 8  # points that stand in for those, each epoch
_A, _B = 0.583, 1.334  # UMAP's curve 1 / (1 + a d^2b) for min_dist 0.5 and spread 1


# scanpy's UMAP of 5,000 spots takes 5.8 s with its import and compiling, before its graph; all this takes 0.6 s.
@one_blas_thread
def umap(z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Lay out a sample, and put the others among their sampled neighbours."""
    rows = rng.permutation(sample(len(z), _LAID_OUT, rng))
    graph = fuzzy_graph(z[rows])
    points = _optimise(graph, _start(graph, z[rows], rng), rng)
    # Pooled bins share their embedding, so each distinct row is placed once.
    same, distinct = pd.factorize(z @ rng.standard_normal(z.shape[1], np.float32) + 1j * z[:, 0])
    firsts = np.empty(len(distinct), int)
    firsts[same] = np.arange(len(z))
    near = points[place(z[rows], z[firsts], min(3, len(rows)))]
    # Neighbours on another island would drag a spot into the void between them.
    close = np.linalg.norm(near - near[:, :1], axis=2) < 1.5
    weights = close[same] * rng.random((len(z), close.shape[1]), np.float32) + 1e-6
    layout = np.einsum("ij,ijk->ik", weights / weights.sum(axis=1, keepdims=True), near[same])
    layout[rows] = points
    return layout


def _start(graph: sparse.csr_matrix, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Leading components, diffused over the graph: like UMAP's spectral start, but islands keep their places."""
    start = z - z.mean(axis=0)
    start = start @ principal_axes(start, None, 4, rng)
    degrees = 1 + np.asarray(graph.sum(axis=1))
    for _ in range(_DIFFUSION):
        start = (start + graph @ start) / degrees
    start = (start - start.mean(axis=0)) @ principal_axes(start, None, 2, rng)
    start = np.pad(start, ((0, 0), (0, 2 - start.shape[1]))) * 10 / max(np.abs(start).max(), 1e-12)
    return start + rng.normal(0, 1e-3, start.shape)


def _optimise(graph: sparse.csr_matrix, start: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Descend UMAP's cross-entropy. The points are in random order, so a shift pairs each with a random other."""
    edges, n = sparse.triu(graph, format="coo"), len(start)
    head, tail = edges.row.astype(np.intp), edges.col.astype(np.intp)
    pushes = np.asarray(graph.sum(axis=1), np.float32).ravel() * (_NEGATIVES / _DRAWN)
    points = start.T.astype(np.float32, order="C")
    for epoch in range(_EPOCHS):
        gaps = points.take(head, axis=1) - points.take(tail, axis=1)
        repulsion, curve = _repulsion(gaps)
        pulls = np.clip(2 * curve * repulsion * gaps, -4, 4) * edges.data
        moves = np.stack([np.bincount(tail, pull, n) - np.bincount(head, pull, n) for pull in pulls])
        gaps = points - np.stack([np.roll(points, shift, axis=1) for shift in rng.integers(n, size=_DRAWN)])
        moves += pushes * np.clip(_repulsion(gaps)[0] * gaps, -4, 4).sum(axis=0)
        points += moves * (0.5 * (1 - epoch / _EPOCHS))
    return points.T.copy()


def _repulsion(gaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The push for each unit of a gap, and a d^2b, which turns it into an edge's pull."""
    squares = (gaps**2).sum(axis=-2, keepdims=True) + 1e-3
    curve = _A * np.exp(_B * np.log(squares))
    return 2 * _B / (squares * (1 + curve)), curve
