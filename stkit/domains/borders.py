"""Guard the borders between domains, which averaging over neighbours blurs, with each spot's own expression."""

import numpy as np
from scipy import sparse, special

from stkit._core.neighbours import links
from stkit._core.points import nearest
from stkit._core.sampling import sample
from stkit.domains.clustering import mixture_clusters
from stkit.embedding.graph import GRAPH_SPOTS
from stkit.embedding.smoothing import best_size

_TRIAL_CLUSTERS = 7
_GAINS = 0.35, 0.7  # in nats a spot, from where detail starts to come back to where half does
_MINGLED = 0.55  # unlike neighbours, as a share of those in a shuffled slice
_ROUNDS = 4
_OBJECTION = 4.0  # most log-likelihood that one spot holds against a domain in its neighbours' vote
_CONFORMITY = 4.0  # power of the neighbours' shares, as the prior of a spot's own last word
_BORROWED = 300  # spots' worth of a domain's overall mean in each slice's mean of it


def share_to_restore(averaged: np.ndarray, detail: np.ndarray, neighbours: np.ndarray) -> float:
    """How much of `detail` to give back: up to half, if the domains are so thin and distinct that averaging hurts.

    Trial clusters, with and without it, compete to predict each spot from the clusters of its `neighbours`.
    """
    rng, own, fits = np.random.default_rng(0), averaged + detail, []
    rows = sample(len(own), GRAPH_SPOTS, rng)
    for share in (0, 0.5):
        labels = mixture_clusters(averaged + share * detail, rng, min(_TRIAL_CLUSTERS, len(own)), restarts=2)
        labels = np.unique(labels, return_inverse=True)[1]
        members = np.eye(labels.max() + 1, dtype=np.float32)[labels]
        shares, around = members.mean(axis=0), members[neighbours[rows]].mean(axis=1)
        means = members.T @ own / members.sum(axis=0)[:, None]
        precision, gaps = _precision(own[rows] - means[labels[rows]]), own[rows, None] - means
        likelihoods = (np.linalg.slogdet(precision)[1] - (gaps @ precision * gaps).sum(axis=2)) / 2
        fits.append(special.logsumexp(likelihoods, axis=1, b=around + 0.1 * shares).mean())
    # Clusters that mingle in space are cell types, which predict well too.
    unlike = 1 - (around * members[rows]).sum(axis=1).mean()
    are_regions = unlike < _MINGLED * (1 - shares @ shares)
    return float(np.interp(fits[1] - fits[0], _GAINS, [0, 0.5])) if are_regions else 0.0


def redraw(xy: np.ndarray, own: np.ndarray, slices: list[np.ndarray], labels: np.ndarray) -> np.ndarray:
    """Move each border to where the unaveraged features `own` fit best. Spots only join domains beside them.

    Wide averaging lets a strongly marked domain spread into a faint neighbour. The spots show where it ends.
    """
    labels = np.unique(labels, return_inverse=True)[1]
    sizes, steps = np.bincount(labels), []
    for rows in slices:
        size = best_size(xy[rows], own[rows], np.ones(len(rows)), np.random.default_rng(0))[0]
        near = nearest(xy[rows], xy[rows], size)[1]
        steps.append(links(near, 1 / near.shape[1], len(rows)))
    for number in range(_ROUNDS + 1):
        members = np.eye(len(sizes), dtype=np.float32)[labels]
        means = members.T @ own / members.sum(axis=0)[:, None]
        precision, redrawn = _precision(own - means[labels]), labels.copy()
        for rows, step in zip(slices, steps, strict=True):
            fits = _fits(own[rows], members[rows], means, precision)
            redrawn[rows] = (_vote if number < _ROUNDS else _last_word)(fits, step @ members[rows], step)
        # A thin domain must not be voted away.
        while (lost := np.bincount(redrawn, minlength=len(sizes)) < np.bincount(labels) / 2).any():
            redrawn[lost[labels]] = labels[lost[labels]]
        labels = redrawn
    return labels


def _precision(residuals: np.ndarray) -> np.ndarray:
    covariance = residuals.T @ residuals / len(residuals)
    ridge = 1e-3 * covariance.diagonal().mean() + 1e-6
    return np.linalg.inv(covariance + ridge * np.eye(len(covariance), dtype=np.float32))


def _fits(own: np.ndarray, members: np.ndarray, means: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Log-likelihood of one slice's spots in each domain, less that in their likeliest."""
    residuals = own - members @ means
    offset = residuals.mean(axis=0)
    means = means + offset + members.T @ (residuals - offset) / (members.sum(axis=0)[:, None] + _BORROWED)
    weights = means @ precision
    fits = own @ weights.T - (weights * means).sum(axis=1) / 2
    return fits - fits.max(axis=1, keepdims=True)


def _vote(fits: np.ndarray, around: np.ndarray, step: sparse.csr_matrix) -> np.ndarray:
    return np.where(around > 0, step @ (step @ np.maximum(fits, -_OBJECTION)), -np.inf).argmax(axis=1)


def _last_word(fits: np.ndarray, around: np.ndarray, step: sparse.csr_matrix) -> np.ndarray:
    return (np.maximum(fits, -2 * _OBJECTION) + _CONFORMITY * np.log(step @ around + 1e-9)).argmax(axis=1)
