"""Clusters of an embedding: a shared-covariance Gaussian mixture, Leiden and Louvain."""

from dataclasses import dataclass

import numpy as np

from stkit._core.sampling import sample
from stkit.embedding.graph import GRAPH_SPOTS, communities, fuzzy_graph, place

_SEARCH_SPOTS = 4000
_RIDGE = 0.04  # share of the total covariance added to the shared one
_FLOOR = 0.005  # directions with less than this share of the mean variance are not blown up
_EVENNESS = 0.35  # reward for the entropy of the shares, when restarts are compared
_MOST_CLUSTERS = 24


@dataclass(frozen=True)
class Mixture:
    """Gaussians that share one full covariance (mclust's EEE)."""

    shares: np.ndarray
    means: np.ndarray
    precision: np.ndarray
    likelihood: float = -np.inf  # mean log-likelihood, up to a constant

    def scores(self, z: np.ndarray) -> np.ndarray:
        """Log posterior, clusters by points, up to a constant for each point."""
        weights = self.means @ self.precision
        offsets = np.log(self.shares) - (weights * self.means).sum(axis=1) / 2
        return weights.astype(z.dtype) @ z.T + offsets.astype(z.dtype)[:, None]

    def merged(self) -> "Mixture":
        """Join the two clusters whose union costs the least classification likelihood."""
        a, b = np.triu_indices(len(self.shares), 1)
        p, q, gap = self.shares[a], self.shares[b], self.means[a] - self.means[b]
        widening = np.log1p(p * q / (p + q) * (gap @ self.precision * gap).sum(axis=1)) / 2
        best = np.argmin(widening + p * np.log(p / (p + q)) + q * np.log(q / (p + q)))
        join = np.diag(self.shares)
        join[a[best]] += join[b[best]]
        join = np.delete(join, b[best], axis=0)
        return Mixture(join.sum(axis=1), join @ self.means / join.sum(axis=1)[:, None], self.precision)


def fit_mixture(z: np.ndarray, mixture: Mixture, rounds: int, ridge: float = _RIDGE) -> Mixture:
    """EM from `mixture`, with `ridge` on the covariance's diagonal, until a round gains under 1e-5."""
    scatter, previous = z.T @ z / len(z) + ridge * np.eye(z.shape[1]), -np.inf
    for _ in range(rounds):
        scores = mixture.scores(z)
        top = scores.max(axis=0)
        odds = np.exp(np.maximum(scores - top, -30))
        total = odds.sum(axis=0)
        spread = np.linalg.slogdet(mixture.precision)[1] - (mixture.precision * scatter).sum()
        likelihood = (top + np.log(total)).mean(dtype=float) + spread / 2
        odds /= total
        shares = odds.mean(axis=1, dtype=float)
        means = odds @ z / (len(z) * shares[:, None])
        mixture = Mixture(shares, means, np.linalg.inv(scatter - (means.T * shares) @ means), likelihood)
        if likelihood - previous < 1e-5:
            break
        previous = likelihood
    return mixture


def _merging_path(z: np.ndarray, most: int, least: int, rng: np.random.Generator) -> list[Mixture]:
    """Mixtures from `most` clusters down to `least`. Starting with too many finds small, distinct ones."""
    from sklearn.cluster import kmeans_plusplus

    centres = kmeans_plusplus(z, most, random_state=int(rng.integers(2**31)))[0]
    path = [fit_mixture(z, Mixture(np.full(most, 1 / most), centres, np.eye(z.shape[1])), 10)]
    while len(path[-1].shares) > least:
        path.append(fit_mixture(z, path[-1].merged(), 5))
    return path


def mixture_clusters(
    z: np.ndarray, rng: np.random.Generator, n_clusters: int | None = None, restarts: int = 16
) -> np.ndarray:
    """Each point's likeliest cluster. Restarts search samples, and the best is refined on a larger one."""
    z = z - z.mean(axis=0, dtype=float)
    variance, axes = np.linalg.eigh(z.T @ z / len(z))
    z = (z @ (axes / np.sqrt(variance + _FLOOR * variance.mean() + 1e-30))).astype(np.float32)
    size = max(_SEARCH_SPOTS, 3 * (n_clusters or 0))
    many, *few = (z[sample(len(z), n, rng)] for n in [5 * size] + [size] * restarts)
    if n_clusters is None:
        most = min(_MOST_CLUSTERS, 1 + len(z) // 20)
        paths = [_merging_path(points, most, 1, rng)[::-1] for points in few[:3]]
        likelihoods = np.mean([[fit.likelihood for fit in path] for path in paths], axis=0)
        # Smoothed spots are not independent, so BIC never stops. A cluster must gain about as much as the
        # best two did.
        second, first = np.sort(np.r_[0, 0, np.diff(likelihoods)])[-2:]
        price = np.clip(max(0.4 * first, 0.7 * second), 0.15, 0.45)
        n_clusters = 1 + int(np.argmax(likelihoods - price * np.arange(most)))
    most = min(2 * n_clusters + 8, len(z))
    fits = [fit_mixture(many, _merging_path(points, most, n_clusters, rng)[-1], 30) for points in few]
    best = max(fits, key=lambda fit: fit.likelihood - _EVENNESS * fit.shares @ np.log(fit.shares))
    return fit_mixture(many, best, 200).scores(z).argmax(axis=0)


def graph_clusters(
    z: np.ndarray,
    rng: np.random.Generator,
    n_clusters: int | None = None,
    *,
    method: str = "leiden",
    resolution: float = 1.0,
    k: int = 15,
) -> np.ndarray:
    """Communities of the neighbour graph. Beyond a sample, spots join their nearest sampled spot.

    With `n_clusters`, the resolution is bisected; any clusters still too many join their nearest.
    """
    rows = sample(len(z), GRAPH_SPOTS, rng)
    graph = fuzzy_graph(z[rows], k)
    labels = communities(graph, rng, method, resolution)
    low, high, tried = 1e-3, 1e3, resolution
    count = labels.max() + 1
    while n_clusters and count != n_clusters and high / low > 1.05:
        low, high = (tried, high) if count < n_clusters else (low, tried)
        tried = np.sqrt(low * high)
        found = communities(graph, rng, method, tried)
        count = found.max() + 1
        labels = found if count >= n_clusters else labels
    if n_clusters:
        kept = np.isin(labels, np.argsort(-np.bincount(labels), kind="stable")[:n_clusters])
        rows, labels = rows[kept], labels[kept]
    if len(rows) == len(z):
        return labels
    everyone = labels[place(z[rows], z, 1)[:, 0]]
    everyone[rows] = labels
    return everyone
