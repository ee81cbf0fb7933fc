from collections import Counter

import numpy as np
import pytest
from scipy import stats
from scipy.spatial import Delaunay
from scipy.spatial.distance import cdist

from stkit import InputError
from stkit.metrics.coherence import adjacent_pairs, coherence_scores, spatial_coherence
from stkit.registration.transform import rotation


def grid(hexagonal):
    x, y = np.indices((16, 16)).reshape(2, -1)
    return np.c_[x + y % 2 / 2, y * np.sqrt(0.75)] if hexagonal else np.c_[x, y].astype(float)


def touching(xy):
    return np.argwhere(np.triu(cdist(xy, xy) < 1.01, 1))


@pytest.mark.parametrize("hexagonal", [False, True])
def test_edges_of_a_turned_grid_with_holes_join_touching_spots(hexagonal):
    rng = np.random.default_rng(0)
    xy = rng.permutation(grid(hexagonal))[:220]
    moved = (xy + rng.normal(0, 0.02, xy.shape)) @ rotation(0.4) * 137 + 1e6
    np.testing.assert_array_equal(adjacent_pairs(moved), touching(xy))


def test_edges_of_cells_are_short_delaunay_edges():
    xy = np.random.default_rng(0).random((1000, 2))
    triangles = np.sort(Delaunay(xy).simplices)
    delaunay = {tuple(pair) for sides in ([0, 1], [1, 2], [0, 2]) for pair in triangles[:, sides]}
    edges = adjacent_pairs(xy)
    assert set(map(tuple, edges)) <= delaunay
    assert 2.5 < 2 * len(edges) / len(xy) < 5


@pytest.mark.parametrize("hexagonal", [False, True])
def test_score_follows_the_definition(hexagonal):
    rng, xy = np.random.default_rng(1), grid(hexagonal)
    labels, edges = np.digitize(xy[:, 0] + rng.normal(0, 2, len(xy)), [4, 9]), touching(xy)

    def entropy(own):
        return stats.entropy(list(Counter(map(frozenset, own[edges].tolist())).values()))

    shuffled = [entropy(rng.permutation(labels)) for _ in range(2000)]
    expected = abs(entropy(labels) - np.mean(shuffled)) / np.std(shuffled)
    assert spatial_coherence(xy, labels, n_permutations=4000) == pytest.approx(expected, rel=0.1)


def test_cells_score_high_in_bands_and_low_when_shuffled():
    rng = np.random.default_rng(0)
    xy = rng.random((2000, 2))
    bands = np.digitize(xy[:, 0], [0.3, 0.6])
    assert spatial_coherence(xy, bands) > 30
    assert spatial_coherence(xy, rng.permutation(bands)) < 4


def test_kappa_of_two_halves_and_of_a_chessboard():
    xy = grid(False)  # 16 of its 480 edges cross the middle
    assert coherence_scores(xy, xy[:, 0] < 8, 2, 0)[1] == pytest.approx(1 - 2 * 16 / 480)
    assert coherence_scores(xy, xy.sum(axis=1) % 2, 2, 0)[1] == pytest.approx(-1)


def test_unlabelled_spots_are_no_label_of_their_own():
    xy = grid(False)
    labels = np.where(xy[:, 0] < 8, np.random.default_rng(0).choice(["a", "b"], len(xy)), None)
    assert spatial_coherence(xy, labels) < 4


def test_degenerate_input():
    assert np.isnan(spatial_coherence(grid(False), ["a"] * 256))
    assert np.isnan(spatial_coherence([[0, 0], [0, 1]], ["a", "b"]))
    assert np.isfinite(spatial_coherence(np.repeat(grid(False), 2, axis=0), np.arange(512) // 100))
    with pytest.raises(InputError, match="finite"):
        spatial_coherence([[0, np.nan], [0, 1]], ["a", "b"])


def test_shuffled_labels_of_a_large_slice_score_as_chance():
    rng, xy = np.random.default_rng(0), np.indices((200, 200)).reshape(2, -1).T
    scores = [spatial_coherence(xy, rng.integers(20, size=len(xy))) for _ in range(4)]
    assert 0.1 < np.mean(scores) < 2
