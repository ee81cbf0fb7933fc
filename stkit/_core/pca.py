"""Truncated principal components."""

import numpy as np
from scipy import sparse


def principal_axes(x: sparse.csr_matrix, basis: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Leading axes, genes by `k`, of what the orthonormal columns of `basis` leave unexplained in `x`."""
    axes = rng.standard_normal((x.shape[1], min(k + 10, *x.shape)), np.float32)
    for _ in range(4):
        scores = x @ axes
        scores = np.linalg.qr(scores - basis @ (basis.T @ scores))[0]
        axes = np.linalg.svd(x.T @ (scores - basis @ (basis.T @ scores)), full_matrices=False)[0]
    return axes[:, :k]
