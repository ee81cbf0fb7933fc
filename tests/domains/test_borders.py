import numpy as np
import pytest

from stkit.domains.borders import redraw


@pytest.fixture
def bands():
    """Noisy cells in three bands, on two slices with a batch effect."""
    rng = np.random.default_rng(0)
    xy, slices = rng.random((4000, 2)), [np.arange(0, 4000, 2), np.arange(1, 4000, 2)]
    truth = np.digitize(xy[:, 0], [0.3, 0.6])
    own = 1.5 * np.eye(3, 8)[truth] + rng.normal(size=(4000, 8))
    own[slices[1], 0] += 1
    return xy, np.float32(own), slices, truth


def test_misplaced_borders_return(bands):
    xy, own, slices, truth = bands
    given = np.digitize(xy[:, 0], [0.37, 0.53])
    assert (given == truth).mean() < 0.87 and (redraw(xy, own, slices, given) == truth).mean() > 0.96


def test_no_domain_is_lost_or_appears_far_from_where_it_was(bands):
    xy, own, slices, truth = bands
    given = np.where(np.arange(4000) == 0, 3, truth)
    own[xy[:, 0] > 0.95] = own[truth == 0].mean(axis=0)
    found = redraw(xy, own, slices, given)
    assert set(found) == {0, 1, 2, 3} and not (found[xy[:, 0] > 0.8] == 0).any()
