"""How well an embedding mixes slices and keeps labels apart. Scores run from 0 to 1, and higher is better.

Definitions follow Luecken et al. 2022 (scIB) and Tu and Zhang 2025 (Tacos). Groups are whole numbers from 0.
A score that needs two slices or two labels is NaN without them.
"""

import numpy as np
from scipy import sparse


def batch_entropy(neighbours: np.ndarray, batch: np.ndarray) -> float:
    """Mean entropy of the slices among each spot's neighbours, allowing for slice sizes, over its maximum."""
    from scipy.special import entr

    sizes = np.bincount(batch)
    if np.count_nonzero(sizes) < 2:
        return np.nan
    shares = _by_group(1 / sizes[batch[neighbours]], batch[neighbours])
    return float(entr(shares).sum(axis=1).mean() / np.log(np.count_nonzero(sizes)))


def _by_group(weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each row's share of weight in each group."""
    rows = np.repeat(np.arange(len(weights)), weights.shape[1])
    sums = sparse.coo_matrix((weights.ravel(), (rows, groups.ravel()))).toarray()
    return sums / sums.sum(axis=1, keepdims=True)


def lisi(distances: np.ndarray, neighbours: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each spot's effective number of groups, with neighbours weighted to a perplexity of a third of them."""
    gap = distances - distances[:, :1]
    low, high = np.full((len(gap), 1), -25.0), np.full((len(gap), 1), 25.0)
    for _ in range(20):
        middle = (low + high) / 2
        energy = np.minimum(gap * np.exp(middle), 50)
        weights = np.exp(-energy)
        total = weights.sum(axis=1, keepdims=True)
        flat = np.log(total) + (weights * energy).sum(axis=1, keepdims=True) / total > np.log(
            gap.shape[1] / 3
        )
        low, high = np.where(flat, middle, low), np.where(flat, high, middle)
    return 1 / (_by_group(weights, groups[neighbours]) ** 2).sum(axis=1)


def _silhouettes(z: np.ndarray, groups: np.ndarray) -> np.ndarray | None:
    from sklearn import config_context
    from sklearn.metrics import silhouette_samples

    with config_context(working_memory=16):
        return silhouette_samples(z, groups) if 1 < len(np.unique(groups)) < len(z) else None


def label_silhouette(z: np.ndarray, labels: np.ndarray) -> float:
    """cASW: (1 + mean silhouette of the labels) / 2."""
    widths = _silhouettes(z, labels)
    return np.nan if widths is None else float(1 + widths.mean()) / 2


def batch_silhouette(z: np.ndarray, labels: np.ndarray, batch: np.ndarray) -> float:
    """bASW: the mean over labels of the mean of 1 − |silhouette of the slices| within that label."""
    widths = [_silhouettes(z[labels == label], batch[labels == label]) for label in np.unique(labels)]
    means = [1 - np.abs(width).mean() for width in widths if width is not None]
    return float(np.mean(means)) if means else np.nan


def graph_connectivity(neighbours: np.ndarray, labels: np.ndarray) -> float:
    """Mean over labels of the share of its spots in its largest piece of the symmetrised neighbour graph."""
    from scipy.sparse.csgraph import connected_components

    start, place = np.nonzero(labels[neighbours] == labels[:, None])
    graph = sparse.csr_matrix((np.ones(len(start)), (start, neighbours[start, place])), (len(labels),) * 2)
    piece = connected_components(graph, directed=False)[1]
    pieces = [piece[labels == label] for label in np.unique(labels)]
    return float(np.mean([np.bincount(own).max() / len(own) for own in pieces]))


def integration_scores(z: np.ndarray, batch: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """The six scores, by exact and so quadratic means: pass a sample of large data.

    Parameters
    ----------
    labels
        Negative for spots without one. Those count only towards batch entropy and bLISI.
    """
    from sklearn.neighbors import NearestNeighbors

    def search(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (
            NearestNeighbors(n_neighbors=min(100, len(points) - 1), algorithm="brute")
            .fit(points)
            .kneighbors()
        )

    def spread(groups: np.ndarray) -> float:
        n = len(np.unique(groups))
        return (
            (float(np.median(lisi(distances[:, :90], near[:, :90], groups))) - 1) / (n - 1)
            if n > 1
            else np.nan
        )

    scores = dict.fromkeys(["batch_entropy", "bASW", "bLISI", "graph_connectivity", "cASW", "cLISI"], np.nan)
    if len(z) > 1:
        distances, near = search(z)
        scores |= {"batch_entropy": batch_entropy(near, batch), "bLISI": spread(batch)}
    known = labels >= 0
    if known.sum() > 1:
        z, batch, labels = z[known], batch[known], labels[known]
        distances, near = (distances, near) if known.all() else search(z)
        scores["bASW"], scores["cASW"] = batch_silhouette(z, labels, batch), label_silhouette(z, labels)
        scores["graph_connectivity"], scores["cLISI"] = (
            graph_connectivity(near[:, :15], labels),
            1 - spread(labels),
        )
    return scores


def agreement(labels: np.ndarray, clusters: np.ndarray) -> dict[str, float]:
    """ARI and NMI, pooled over the spots where neither is negative."""
    from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

    known = (labels >= 0) & (clusters >= 0)
    measures = {"ARI": adjusted_rand_score, "NMI": normalized_mutual_info_score}
    return {
        name: float(f(labels[known], clusters[known])) if known.any() else np.nan
        for name, f in measures.items()
    }


def paga_connectivity(neighbours: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Links between each two groups over those expected at random, capped at 1 (Wolf et al. 2019)."""
    sizes, k = np.bincount(groups), neighbours.shape[1]
    pairs = groups[:, None] * len(sizes) + groups[neighbours]
    found = np.bincount(pairs.ravel(), minlength=len(sizes) ** 2).reshape(len(sizes), -1)
    connectivity = np.minimum(
        (found + found.T) * (len(groups) - 1) / np.maximum(2 * k * np.outer(sizes, sizes), 1), 1
    )
    np.fill_diagonal(connectivity, 0)
    return connectivity
