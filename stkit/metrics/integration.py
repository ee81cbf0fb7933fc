"""How well an embedding mixes slices and keeps labels apart. Scores run from 0 to 1, and higher is better.

Definitions follow Luecken et al. 2022 (scIB) and Tu and Zhang 2025 (Tacos). Groups are whole numbers from 0.
A score that needs two slices or two labels is NaN without them.
"""

import numpy as np
from scipy import sparse, special
from scipy.sparse.csgraph import connected_components

from stkit._core.neighbours import distance_factors, most_alike
from stkit._core.threads import blocks, one_blas_thread

# Silhouettes, ARI and NMI are computed here because scikit-learn takes 1.5 s to import, ten times their cost.


def batch_entropy(neighbours: np.ndarray, batch: np.ndarray) -> float:
    """Mean entropy of the slices among each spot's neighbours, allowing for slice sizes, over its maximum."""
    sizes = np.bincount(batch)
    if np.count_nonzero(sizes) < 2:
        return np.nan
    shares = _by_group(1 / sizes[batch[neighbours]], batch[neighbours])
    return float(special.entr(shares).sum(axis=1).mean() / np.log(np.count_nonzero(sizes)))


def _by_group(weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each row's share of weight in each group."""
    rows = np.repeat(np.arange(len(weights)), weights.shape[1])
    sums = sparse.coo_matrix((weights.ravel(), (rows, groups.ravel()))).toarray()
    return sums / sums.sum(axis=1, keepdims=True)


# harmonypy's compute_lisi searches for neighbours again for each column: 2.7 s against 0.4 s in a benchmark.
def lisi(distances: np.ndarray, neighbours: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each spot's effective number of groups, with neighbours weighted to a perplexity of a third of them."""
    gap = (distances - distances[:, :1]).astype(np.float32)
    log_rate = np.zeros((len(gap), 1), np.float32)
    for step in 12 * 0.5 ** np.arange(16, dtype=np.float32):  # bisection
        energy = np.minimum(gap * np.exp(log_rate), 50)
        weights = np.exp(-energy)
        total = weights.sum(axis=1, keepdims=True)
        entropy = np.log(total) + (weights * energy).sum(axis=1, keepdims=True) / total
        log_rate += np.where(entropy > np.log(gap.shape[1] / 3), step, -step)
    return 1 / (_by_group(weights, groups[neighbours]) ** 2).sum(axis=1)


def _silhouettes(z: np.ndarray, groups: np.ndarray) -> np.ndarray | None:
    """Each spot's silhouette width, which is 0 in a group of one. None unless there are groups to compare."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if not 1 < len(sizes) < len(z):
        return None
    members, (left, right) = np.equal.outer(groups, np.arange(len(sizes))), distance_factors(z, z)
    sums = np.empty(members.shape)
    for part in blocks(len(z), 128):
        squares = left[part] @ right
        sums[part] = np.sqrt(np.abs(squares, out=squares), out=squares) @ members.astype(z.dtype)
    own = sums[members] / np.maximum(sizes[groups] - 1, 1)
    other = np.where(members, np.inf, sums / sizes).min(axis=1)
    return (sizes[groups] > 1) * (other - own) / np.maximum(np.maximum(own, other), 1e-30)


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
    start, place = np.nonzero(labels[neighbours] == labels[:, None])
    graph = sparse.csr_matrix((np.ones(len(start)), (start, neighbours[start, place])), (len(labels),) * 2)
    piece = connected_components(graph, directed=False)[1]
    pieces = [piece[labels == label] for label in np.unique(labels)]
    return float(np.mean([np.bincount(own).max() / len(own) for own in pieces]))


@one_blas_thread
def integration_scores(z: np.ndarray, batch: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """The six scores, by exact and so quadratic means: pass a sample of large data.

    Parameters
    ----------
    labels
        Negative for spots without one. Those count only towards batch entropy and bLISI.
    """

    def scaled_lisi(groups: np.ndarray) -> float:
        n_groups, median = len(np.unique(groups)), np.median(lisi(distances[:, :90], near[:, :90], groups))
        return float(median - 1) / (n_groups - 1) if n_groups > 1 else np.nan

    scores = dict.fromkeys(["batch_entropy", "bASW", "bLISI", "graph_connectivity", "cASW", "cLISI"], np.nan)
    if len(z) > 1:
        distances, near = most_alike(z, 100)
        scores |= {"batch_entropy": batch_entropy(near, batch), "bLISI": scaled_lisi(batch)}
    known = labels >= 0
    if known.sum() > 1:
        z, batch, labels = z[known], batch[known], labels[known]
        distances, near = (distances, near) if known.all() else most_alike(z, 100)
        scores["bASW"], scores["cASW"] = batch_silhouette(z, labels, batch), label_silhouette(z, labels)
        scores["graph_connectivity"] = graph_connectivity(near[:, :15], labels)
        scores["cLISI"] = 1 - scaled_lisi(labels)
    return scores


def contingency(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """How many spots have each pair of codes. Spots with a negative code are left out."""
    known = (first >= 0) & (second >= 0)
    shape = int(first.max(initial=0)) + 1, int(second.max(initial=0)) + 1
    return sparse.coo_matrix((np.ones(known.sum(), int), (first[known], second[known])), shape).toarray()


def agreement(labels: np.ndarray, clusters: np.ndarray) -> dict[str, float]:
    """ARI and NMI, pooled over the spots where neither is negative."""
    known = (labels >= 0) & (clusters >= 0)
    if not known.any():
        return {"ARI": np.nan, "NMI": np.nan}
    n, table = known.sum(), sparse.csr_matrix((np.ones(known.sum()), (labels[known], clusters[known])))
    counts = table.data, np.bincount(labels[known]), np.bincount(clusters[known])
    both, first, second = (special.comb(sizes, 2).sum() for sizes in counts)
    expected, largest = first * second / max(special.comb(n, 2), 1), (first + second) / 2
    joint, *margins = (special.entr(sizes / n).sum() for sizes in counts)
    return {
        "ARI": float((both - expected) / (largest - expected)) if largest > expected else 1.0,
        "NMI": float(2 - 2 * joint / sum(margins)) if sum(margins) else 1.0,
    }


# scanpy's PAGA gives the same, but needs its import and its neighbour graph: 10.6 s against 0.5 s on 14,000 spots.
def paga_connectivity(neighbours: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Links between each two groups over those expected at random, capped at 1 (Wolf et al. 2019)."""
    sizes, k = np.bincount(groups), neighbours.shape[1]
    found = contingency(groups.repeat(k), groups[neighbours].ravel())
    return np.minimum(
        (found + found.T) * (len(groups) - 1) / np.maximum(2 * k * np.outer(sizes, sizes), 1), 1
    )
