"""Redraw the borders between domains from each spot's own expression.

Wide averaging lets a strongly marked domain spread into a faint neighbour. The spots themselves show where it ends.
"""

import numpy as np
from scipy import sparse

from stkit.contrastive.graph import links
from stkit.contrastive.smoothing import best_size
from stkit.transport.points import nearest

_ROUNDS = 4
_OBJECTION = 4.0  # most log-likelihood that one spot holds against a domain in its neighbours' vote
_CONFORMITY = 4.0  # power of the neighbours' shares, as the prior of a spot's own last word
_BORROWED = 300  # spots' worth of a domain's overall mean in each slice's mean of it


def redraw(xy: np.ndarray, own: np.ndarray, slices: list[np.ndarray], labels: np.ndarray) -> np.ndarray:
    """Move each border to where the unaveraged features `own` fit best. Spots only join domains beside them."""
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
