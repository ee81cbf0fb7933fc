"""Clusters of an embedding: a shared-covariance Gaussian mixture, Leiden and Louvain."""

from dataclasses import dataclass

import numpy as np

from stkit.contrastive.graph import GRAPH_SPOTS, communities, fuzzy_graph, place, sample

_SEARCH_SPOTS = 4000
_RESTARTS = 12
_RIDGE = 0.01  # share of the mean variance added to the covariance's diagonal
_MOST_CLUSTERS = 24
_LEAST_GAIN = 0.15  # in mean log-likelihood, for one more cluster


@dataclass(frozen=True)
class Mixture:
    """Gaussians that share one full covariance (mclust's EEE), as a linear classifier of centred points."""

    weights: np.ndarray
    offsets: np.ndarray
    likelihood: float  # mean log-likelihood, up to a constant

    def responsibilities(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Clusters by points, and the log of each point's normaliser."""
        scores = self.weights @ z.T + self.offsets[:, None]
        top = scores.max(axis=0)
        scores = np.exp(np.maximum(scores - top, -40))
        total = scores.sum(axis=0)
        return scores / total, top + np.log(total)


def fit_mixture(z: np.ndarray, start: np.ndarray, rounds: int, ridge: float = _RIDGE) -> Mixture:
    """EM on centred points from the responsibilities `start`, until the likelihood gains under 1e-5."""
    scatter = z.T @ z / len(z)
    scatter += (ridge * np.trace(scatter) / len(scatter) + 1e-12) * np.eye(len(scatter))
    responsibility, likelihood = start, -np.inf
    for _ in range(rounds):
        share = responsibility.mean(axis=1) + 1e-12
        means = responsibility @ z / (len(z) * share[:, None])
        covariance = scatter - (means.T * share) @ means
        precision = np.linalg.inv(covariance)
        weights = means @ precision
        offsets = np.log(share) - (weights * means).sum(axis=1) / 2
        responsibility, normaliser = Mixture(weights, offsets, likelihood).responsibilities(z)
        previous = likelihood
        likelihood = normaliser.mean() - (np.linalg.slogdet(covariance)[1] + (precision * scatter).sum()) / 2
        if likelihood - previous < 1e-5:
            break
    return Mixture(weights, offsets, likelihood)


def _best_mixture(z: np.ndarray, n_clusters: int, restarts: int, rng: np.random.Generator) -> Mixture:
    from sklearn.cluster import kmeans_plusplus

    fits = []
    for _ in range(restarts):
        centres = kmeans_plusplus(z, n_clusters, random_state=int(rng.integers(2**31)))[0]
        for _ in range(8):
            member = np.eye(n_clusters)[:, (z @ centres.T - (centres**2).sum(axis=1) / 2).argmax(axis=1)]
            centres = member @ z / np.maximum(member.sum(axis=1, keepdims=True), 1)
        fits.append(fit_mixture(z, member, 40))
    return max(fits, key=lambda fit: fit.likelihood)


def mixture_clusters(z: np.ndarray, rng: np.random.Generator, n_clusters: int | None = None) -> np.ndarray:
    """Each point's likeliest cluster. Restarts run on a sample, and the best is refined on a larger one."""
    z = z - z.mean(axis=0, dtype=float)
    few, many = (
        z[sample(len(z), size, rng)] for size in (max(_SEARCH_SPOTS, n_clusters or 0), 5 * GRAPH_SPOTS)
    )
    if n_clusters is None:
        counts = np.arange(1, min(_MOST_CLUSTERS, 1 + len(z) // 20) + 1)
        likelihoods = [_best_mixture(few, count, 2, rng).likelihood for count in counts]
        n_clusters = int(counts[np.argmax(likelihoods - _LEAST_GAIN * counts)])
    best = _best_mixture(few, n_clusters, _RESTARTS, rng)
    best = fit_mixture(many, best.responsibilities(many)[0], 200)
    return (z @ best.weights.T + best.offsets).argmax(axis=1)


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
