"""Plain dense versions of the alignment problem, written from its definition and solved by POT."""

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.special import xlogy


def dense_counts(adata):
    return np.asarray(adata.X.toarray() if sparse.issparse(adata.X) else adata.X, dtype=float)


def cost_matrix(x, y, cost="kl"):
    if cost == "euclidean":
        x, y = (np.log1p(1e4 * side / np.maximum(side.sum(axis=1, keepdims=True), 1)) for side in (x, y))
        return cdist(x, y, "sqeuclidean")
    u, v = x + 0.01, y + 0.01
    if cost == "kl":
        u, v = u / u.sum(axis=1, keepdims=True), v / v.sum(axis=1, keepdims=True)
    return (xlogy(u, u) - u).sum(axis=1)[:, None] - u @ np.log(v).T + v.sum(axis=1)


class DenseProblem:
    def __init__(self, a, b, alpha=0.1, cost="kl"):
        genes = a.var_names.intersection(b.var_names)
        self.alpha = alpha
        self.cost = cost_matrix(dense_counts(a[:, genes]), dense_counts(b[:, genes]), cost)
        distances = [cdist(side.obsm["spatial"], side.obsm["spatial"]) for side in (a, b)]
        spacing = np.median(np.sort(distances[0], axis=1)[:, 1])
        self.in_a, self.in_b = (side / spacing for side in distances)

    def objective(self, plan):
        plan = sparse.csr_matrix(plan)
        sent, taken = (np.asarray(plan.sum(axis=axis)).ravel() for axis in (1, 0))
        cross = ((plan.T @ self.in_a) * (plan @ self.in_b).T).sum()
        geometry = sent @ self.in_a**2 @ sent + taken @ self.in_b**2 @ taken - 2 * cross
        return (1 - self.alpha) * plan.multiply(self.cost).sum() + self.alpha * geometry

    def solve(self, start=None):
        import ot

        weights = [ot.unif(size) for size in self.cost.shape]
        if self.alpha == 0:
            return ot.emd(*weights, self.cost, numItermax=10**8)
        return ot.gromov.fused_gromov_wasserstein(
            self.cost, self.in_a, self.in_b, *weights, alpha=self.alpha, G0=start, numItermaxEmd=10**8
        )

    def best(self, a, b):
        """The lower objective of POT's own start and of the paper's, which matches centred coordinates."""
        import ot

        centred = [side.obsm["spatial"] - side.obsm["spatial"].mean(axis=0) for side in (a, b)]
        start = ot.emd(ot.unif(a.n_obs), ot.unif(b.n_obs), cdist(*centred), numItermax=10**8)
        return min(self.objective(self.solve(guess)) for guess in (None, start))
