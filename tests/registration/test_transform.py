import numpy as np
import pytest
from scipy.linalg import orthogonal_procrustes

from stkit.registration.transform import Lattice, Transform, approximate, procrustes, rotation

POINTS = np.random.default_rng(0).uniform(0, 100, (300, 2))


def random_transform(seed, strength=2.0):
    random, lattice = np.random.default_rng(seed), Lattice.around(POINTS)
    linear = random.uniform(0.5, 2) * rotation(random.uniform(0, 6), mirror=seed % 2)
    bend = lattice.warp(random.normal(0, strength, (2, lattice.modes.shape[2])))
    return Transform.similarity(linear, random.normal(0, 20, 2)) @ bend


@pytest.mark.parametrize("seed", range(6))
def test_even_a_wild_warp_never_folds_and_inverts(seed):
    transform = random_transform(seed, strength=10.0 ** (seed % 3))
    grid = np.stack(np.meshgrid(*[np.linspace(-60, 160, 120)] * 2), axis=-1)
    moved = transform.apply(grid)
    jacobians = np.stack([transform.apply(grid + step) - moved for step in 1e-3 * np.eye(2)], axis=-1)
    assert ((np.linalg.det(jacobians) < 0) == transform.mirrored).all()
    np.testing.assert_allclose(transform.inverse().apply(moved), grid, atol=1e-6)


def test_composition_and_saving_agree_with_applying_in_turn():
    outer, inner = random_transform(1), random_transform(2).inverse()
    composed = Transform.from_arrays((outer @ inner).to_arrays())
    np.testing.assert_allclose(composed.apply(POINTS), outer.apply(inner.apply(POINTS)), atol=1e-7)


def test_one_warp_stands_in_for_a_chain():
    chain = random_transform(4, 0.5) @ random_transform(2, 0.5)
    single = approximate(POINTS, chain.apply(POINTS), like=chain, warp=True)
    assert len(single.warps) == 1
    assert np.abs(single.apply(POINTS) - chain.apply(POINTS)).mean() < 0.02


@pytest.mark.parametrize("mirror", [False, True])
def test_weighted_procrustes_equals_scipy_on_repeated_points(mirror):
    random = np.random.default_rng(1)
    target = POINTS @ rotation(1.0, mirror=mirror).T + random.normal(5, 3, POINTS.shape)
    repeats = random.integers(1, 4, len(POINTS))
    centred = [(side := np.repeat(xy, repeats, axis=0)) - side.mean(axis=0) for xy in (POINTS, target)]
    fitted = procrustes(POINTS, target, repeats)
    np.testing.assert_allclose(fitted.matrix[:2, :2], orthogonal_procrustes(*centred)[0].T, atol=1e-10)
    assert fitted.mirrored == mirror
    assert not procrustes(POINTS, target, mirror=False).mirrored
