"""Bringing batches together, by mutual nearest neighbours and by alignment plans."""

import numpy as np
from scipy import sparse

from stkit._core.neighbours import mutual_neighbours
from stkit._core.rows import row_shares, row_sums
from stkit._core.sampling import sample

_ROUNDS = 3
_MATCHED = 600  # spots of a batch that are matched with as many from the others
_RIDGE = 0.3  # on a batch's linear map, as a share of the mean variance
_PRIOR_PAIRS = 400  # matches' worth of further ridge, which keeps small batches from being reshaped
_PARTNER_WEIGHT = 0.3  # of a spot's aligned partners, against its own


def match_batches(x: np.ndarray, batches: np.ndarray, usable: np.ndarray, rng: np.random.Generator) -> None:
    """Move each batch, in place, by the affine map that takes it towards its mutual neighbours in the others.

    One map serves a whole batch, and unmatched spots have no say in it, so a region of its own stays apart.
    The first rounds only shift, because a stretch could make up for a wrong offset by collapsing the batch.
    """
    members = [np.flatnonzero(batches == number) for number in np.unique(batches[usable])]
    candidates = [rows[usable[rows]] for rows in members]
    if len(members) < 2:
        return
    for stretches in [False] * _ROUNDS + [True] * _ROUNDS:
        drawn = [rows[sample(len(rows), _MATCHED, rng)] for rows in candidates]
        for number, rows in enumerate(members):
            others = np.concatenate(drawn[:number] + drawn[number + 1 :])
            own, others = x[drawn[number]], x[others[sample(len(others), _MATCHED, rng)]]
            forward, backward = mutual_neighbours(own, others, 15)
            a, b = np.c_[forward, backward[::-1]]
            if stretches:
                x[rows] += (x[rows] - own[a].mean(axis=0)) @ _stretch(own[a], others[b])
            x[rows] += (others[b] - own[a]).mean(axis=0)


def _stretch(own: np.ndarray, partners: np.ndarray) -> np.ndarray:
    """Ridge regression of the gaps between matched spots on their midpoints, damped as the partners move too."""
    middle = (own + partners) / 2
    middle -= middle.mean(axis=0)
    scatter = middle.T @ middle
    ridge = (_RIDGE + _PRIOR_PAIRS / len(own)) * scatter.diagonal().mean() + 1e-6
    scatter += ridge * np.eye(len(scatter))
    return 0.7 * np.linalg.solve(scatter, middle.T @ (partners - own))


def average_partners(x: np.ndarray, plans: sparse.csr_matrix) -> np.ndarray:
    """Average each spot with those aligned to it, unless they differ far more than such spots usually do."""
    both_ways = plans + plans.T
    mass, partner = row_sums(both_ways), row_shares(both_ways) @ x
    unlike = ((x - partner) ** 2).sum(axis=1)
    trust = (mass > 0) / (1 + (unlike / (4 * np.median(unlike[mass > 0]) + 1e-6)) ** 4)
    return x + np.float32(_PARTNER_WEIGHT * trust[:, None]) * (partner - x)
