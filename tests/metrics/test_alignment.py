import numpy as np
import pytest

from stkit import metrics


def test_plan_accuracy_ignores_unlabelled_spots():
    plan = np.array([[0.2, 0.1, 0.0], [0.0, 0.3, 0.1], [0.3, 0.0, 0.0]])
    assert metrics.plan_accuracy(plan, ["x", "y", None], ["x", "y", np.nan]) == pytest.approx(0.5 / 0.6)


def test_ceiling_sums_the_smaller_shares():
    assert metrics.accuracy_ceiling(list("xxxy"), [*"xyyzz", None]) == pytest.approx(0.2 + 0.25)


def test_agreement_counts_only_covered_spots():
    a = np.column_stack([np.arange(5.0), np.zeros(5)])
    assert metrics.neighbour_agreement(a, a[:2] + 0.1, list("xyxyy"), list("xy")) == pytest.approx(
        (2 / 3, 0.6)
    )
