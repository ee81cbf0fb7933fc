"""Single clusterings of an embedding: a shared-covariance Gaussian mixture, Leiden and Louvain."""

import numpy as np
from scipy.linalg import lapack

from stkit._core.sampling import sample
from stkit.embedding.graph import GRAPH_SPOTS, communities, fuzzy_graph, place

_FITTED_SPOTS = 2000
_RESTARTS = 16
_RIDGE = 0.01  # on the covariance, as a share of the mean variance


# scikit-learn's GaussianMixture takes 1.5 s to import, which is longer than all the consensus's fits.
def fit_mixture(
    z: np.ndarray, n_clusters: int, rounds: int, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Labels under Gaussians with one shared covariance (mclust's EEE), and the fit's mean log-likelihood.

    `z` is dimensions × spots. The fit runs k-means on a sample, and then `rounds` of EM.
    """
    columns = z.take(sample(z.shape[1], max(_FITTED_SPOTS, n_clusters), rng), axis=1)
    centre, n = columns.mean(axis=1), columns.shape[1]
    columns -= centre[:, None]
    points = columns.T.copy()
    means = points[sample(n, n_clusters, rng)]
    for _ in range(6):
        nearest = _best_rows(means @ columns - (means**2).sum(axis=1, keepdims=True) / 2)
        members = (nearest == np.arange(len(means), dtype=nearest.dtype)[:, None]).astype(z.dtype)
        means = members @ points / (members.sum(axis=1, keepdims=True) + 1e-3)
    scatter = columns @ points / n
    scatter += (_RIDGE * scatter.diagonal().mean() + 1e-20) * np.eye(len(scatter))
    for _ in range(rounds):
        sizes = members.sum(axis=1, keepdims=True) + 1e-3
        means = members @ points / sizes
        covariance = scatter - means.T @ (means * sizes / n)
        slopes = lapack.sposv(covariance, means.T)[1].T  # np.linalg.solve took a fifth of the fit
        offsets = np.log(sizes / n) - (slopes * means).sum(axis=1, keepdims=True) / 2
        scores = slopes @ columns + offsets
        top = scores.max(axis=0)
        members = np.exp(np.maximum(scores - top, -30))  # smaller numbers are slow to compute with
        totals = members.sum(axis=0)
        members /= totals
    shared_terms = np.linalg.slogdet(covariance)[1] + np.linalg.solve(covariance, scatter).trace()
    likelihood = (top + np.log(totals)).mean() - shared_terms / 2
    return _best_rows(slopes @ z + (offsets - slopes @ centre[:, None])), float(likelihood)


def _best_rows(scores: np.ndarray) -> np.ndarray:
    """`scores.argmax(axis=0)`, which is several times slower on a few long rows."""
    numbers = np.arange(len(scores), dtype=np.min_scalar_type(len(scores)))
    return ((scores == scores.max(axis=0)) * numbers[:, None]).max(axis=0)


def mixture_clusters(z: np.ndarray, rng: np.random.Generator, n_clusters: int) -> np.ndarray:
    """Labels under the likeliest of several mixtures."""
    fits = (fit_mixture(z.T.copy(), n_clusters, 60, rng) for _ in range(_RESTARTS))
    return max(fits, key=lambda fit: fit[1])[0]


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
