"""The parts of the domain model, against independent oracles and known truth."""

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

from stkit._core.neighbours import most_alike, spatial_graph
from stkit._core.pca import principal_axes
from stkit.domains.clustering import fit_mixture
from stkit.embedding import genes, smoothing


def grid(side):
    xy = np.indices((side, side)).reshape(2, -1).T.astype(float)
    return xy, [np.arange(len(xy))]


@pytest.mark.parametrize("n", [30, 1501])
def test_nearest_points_match_brute_force(n):
    points = np.random.default_rng(n).normal(100, 1, (n, 6))
    distances, rows = most_alike(points, 5)
    expected = cdist(points, points)
    np.testing.assert_array_equal(rows, np.argsort(expected)[:, 1:6])
    np.testing.assert_allclose(distances, np.sort(expected)[:, 1:6])


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix])
def test_principal_axes_match_the_svd(storage):
    x = np.float32(np.random.default_rng(0).normal(5, 0.7 ** np.arange(40), (300, 40)))
    axes = principal_axes(storage(x), None, 3, np.random.default_rng(1))
    expected = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)[2][:3]
    np.testing.assert_allclose(abs(expected @ axes), np.eye(3), atol=1e-3)


def test_the_mixture_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    z = np.float32(rng.normal(3, [1, 1.5], (600, 2)) + np.repeat([[0, 0], [4, 3]], [400, 200], axis=0))
    expected = GaussianMixture(2, covariance_type="tied", tol=1e-6, random_state=0).fit(z)
    labels, likelihood = fit_mixture(z.T, 2, 100, rng)
    assert adjusted_rand_score(labels, expected.predict(z)) > 0.98
    assert likelihood - np.log(2 * np.pi) == pytest.approx(expected.score(z), abs=0.05)


def test_morans_i_matches_its_formula():
    rng, (xy, slices) = np.random.default_rng(0), grid(12)
    x, graph = np.float32(rng.poisson(1 + np.outer(xy[:, 0], [0, 0.2, 1]))), spatial_graph(xy, slices)
    degrees = graph.toarray().sum(axis=1)
    centred = x - np.average(x, axis=0, weights=degrees)
    expected = np.diag(centred.T @ graph @ centred) / (degrees @ centred**2)
    found = genes.morans_i(sparse.csr_matrix(x), graph, np.zeros(len(x), int))[1]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_heavy_tailed_noise_is_not_spatial_but_a_faint_gradient_is():
    rng, (xy, slices) = np.random.default_rng(0), grid(30)
    graph, noise = spatial_graph(xy, slices), rng.lognormal(0, 3, (900, 500))
    assert graph.copy().has_canonical_format  # threads share it, so scipy must find nothing to sort
    assert not smoothing.is_spatial(noise - noise.mean(axis=0), graph, 500)
    faint = rng.normal(size=(900, 1)) + (xy[:, :1] - 14.5) / 15
    assert smoothing.is_spatial(faint, graph, 500)


def test_smoothing_covers_the_same_area_however_finely_a_tissue_is_binned():
    shares = []
    for side in (50, 100):
        xy, slices = grid(side)
        signal = np.sin(xy * 6 / side).repeat(8, axis=1)
        x = signal + np.random.default_rng(side).normal(0, side / 60, signal.shape)
        shares.append(smoothing.neighbourhood_sizes(x, smoothing.pool(xy, slices))[0] / side**2)
    assert shares[0] == pytest.approx(shares[1], rel=0.2)


def test_smoothing_stays_within_slices_and_fills_spots_without_weight():
    xy = np.tile(grid(6)[0], (2, 1))
    x, weights = np.repeat([[1.0], [5.0]], 36, axis=0), np.r_[1e-9, np.ones(71)]
    x[0] = 100
    found = smoothing.smooth(x, spatial_graph(xy, np.split(np.arange(72), 2)), 5.5, weights)
    np.testing.assert_allclose(found[:, 0], np.repeat([1, 5], 36), rtol=1e-4)
