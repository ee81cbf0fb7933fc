"""Scores of an alignment against labels. Spots without a label are ignored."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from stkit._core import points


def _codes(labels_a: Any, labels_b: Any) -> list[np.ndarray]:
    both = np.concatenate([np.asarray(labels, dtype=object) for labels in (labels_a, labels_b)])
    return np.split(pd.factorize(both)[0], [len(labels_a)])


def plan_accuracy(plan: Any, labels_a: Any, labels_b: Any) -> float:
    """The share of the plan's mass that joins spots with the same label. Quote the overlap beside it."""
    entries = sparse.coo_matrix(plan)
    codes_a, codes_b = _codes(labels_a, labels_b)
    first, second = codes_a[entries.row], codes_b[entries.col]
    mass = entries.data * ((first >= 0) & (second >= 0))
    return float(mass @ (first == second) / mass.sum()) if mass.any() else np.nan


def accuracy_ceiling(labels_a: Any, labels_b: Any) -> float:
    """The best plan accuracy at full overlap: the sum over labels of the smaller of the slices' shares."""
    shares = [
        pd.Series(codes[codes >= 0]).value_counts(normalize=True) for codes in _codes(labels_a, labels_b)
    ]
    return float(pd.concat(shares, axis=1).fillna(0).min(axis=1).sum()) if all(map(len, shares)) else np.nan


def neighbour_agreement(
    xy_a: np.ndarray, moved_b: np.ndarray, labels_a: Any, labels_b: Any
) -> tuple[float, float]:
    """Agreement and coverage.

    Coverage is the share of a's spots with a moved spot of b within 1.5 spacings. Agreement is the share of those
    whose nearest such spot has their label.
    """
    codes_a, codes_b = _codes(labels_a, labels_b)
    if not ((codes_a >= 0).any() and (codes_b >= 0).any()):
        return np.nan, np.nan
    distances, nearest = points.nearest(moved_b[codes_b >= 0], xy_a[codes_a >= 0])
    covered = distances[:, 0] <= 1.5 * points.spacing(xy_a)
    same = codes_a[codes_a >= 0] == codes_b[codes_b >= 0][nearest[:, 0]]
    return float(same[covered].mean()) if covered.any() else np.nan, float(covered.mean())
