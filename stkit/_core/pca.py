"""Truncated principal components."""

import numpy as np
from scipy import sparse

_OVERSAMPLING = 10
_POWER_ITERATIONS = 4


# scikit-learn's randomized_svd is no faster (0.17 s against 0.15 s on a Visium section), takes 1.5 s to import,
# and cannot centre sparse values.
def principal_axes(
    x: sparse.csr_matrix | np.ndarray, basis: np.ndarray | None, k: int, rng: np.random.Generator
) -> np.ndarray:
    """The leading principal axes of `x`, as columns × `k`, by subspace iteration (Halko et al. 2011).

    The orthonormal columns of `basis` are regressed out first. None removes each column's mean.
    """
    if basis is None:
        basis = np.full((x.shape[0], 1), x.shape[0] ** -0.5, np.float32)

    def residuals(scores: np.ndarray) -> np.ndarray:
        return scores - basis @ (basis.T @ scores)

    axes = rng.standard_normal((x.shape[1], min(k + _OVERSAMPLING, *x.shape)), np.float32)
    for _ in range(_POWER_ITERATIONS):
        axes = np.linalg.qr(x.T @ residuals(residuals(x @ axes)))[0]  # twice, to remove what rounding left
    scores = residuals(x @ axes).astype(float)
    rotation = np.linalg.eigh(scores.T @ scores)[1][:, ::-1]
    return axes @ rotation[:, :k].astype(axes.dtype)
