"""The PASTE problem, against a dense solve with POT."""

from itertools import pairwise

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

import stkit
from stkit.tl import align_pair
from stkit.transport import tiles
from tests import cases
from tests.cases import PASTE, moved
from tests.oracles import DenseProblem


@pytest.fixture(scope="module")
def small():
    return cases.simulated(n_spots=150, bend=0.03, posed=False)


@pytest.fixture(scope="module")
def medium():
    return cases.simulated(n_spots=900, bend=0.03, posed=False)


def assert_marginals(plan, rows, columns):
    for axis, weights in ((1, rows), (0, columns)):
        np.testing.assert_allclose(
            np.ravel(plan.sum(axis=axis)), weights / weights.sum(dtype=float), rtol=1e-6
        )


@pytest.mark.slow
@pytest.mark.parametrize("cost", ["kl", "gkl", "euclidean"])
@pytest.mark.parametrize("alpha", [0, 0.1, 0.9, 1])
def test_objective_is_exact_and_as_low_as_pot(small, cost, alpha):
    a, b = small
    pair, oracle = (
        align_pair(a, moved(b, 1)[0], alpha=alpha, cost=cost, **PASTE),
        DenseProblem(a, b, alpha, cost),
    )
    assert pair.converged
    assert pair.objective == pytest.approx(oracle.objective(pair.plan), rel=1e-4)
    assert pair.objective <= 1.01 * oracle.best(a, b)


@pytest.mark.slow
@pytest.mark.parametrize(("alpha", "slack"), [(0, 1.0001), (0.002, 1.005), (0.1, 1.005)])
def test_sparse_support_reaches_the_dense_optimum(medium, alpha, slack):
    a, b = medium
    pair, oracle = align_pair(a, moved(b, 2)[0], alpha=alpha, **PASTE), DenseProblem(a, b, alpha)
    assert oracle.objective(pair.plan) <= slack * oracle.best(a, b)
    assert pair.plan.nnz < a.n_obs + b.n_obs


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [1.0, 0.7, "auto"])
def test_tiles_come_close_to_one_exact_solve(medium, monkeypatch, overlap):
    options = PASTE | {"overlap": overlap}
    whole = align_pair(*medium, **options)
    monkeypatch.setattr(tiles, "_ONE_TILE", 100)
    monkeypatch.setattr(tiles, "_TILE", 150)
    tiled = align_pair(*medium, **options)
    assert tiled.objective <= 1.05 * whole.objective
    assert tiled.overlap == pytest.approx(whole.overlap)
    assert tiled.plan.sum(axis=1).max() <= (1 + 1e-6) / medium[0].n_obs


def test_representation_is_compared_by_squared_distance(small):
    import ot

    a, b = (side.copy() for side in small)
    for side in (a, b):
        side.obsm["rep"] = np.sqrt(side.X[:, :9].toarray()) - 50
    pair = align_pair(a, b, use_rep="rep", alpha=0, **PASTE)
    assert pair.objective == pytest.approx(
        ot.emd2([], [], cdist(a.obsm["rep"], b.obsm["rep"], "sqeuclidean")), rel=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(5, 960), (960, 5), (900, 800)])
def test_marginals_hold_for_any_weights(sizes):
    random = np.random.default_rng(0)
    a, b = (side[:size] for side, size in zip(cases.simulated(n_spots=1000), sizes, strict=True))
    weights = random.uniform(1, 30, a.n_obs).astype(np.float32), random.integers(1, 9, b.n_obs)
    assert_marginals(align_pair(a, b, weights=weights, **PASTE).plan, *weights)


@pytest.mark.slow
@pytest.mark.parametrize("options", [PASTE, {}], ids=["paste", "default"])
@pytest.mark.parametrize("size", ["small", "medium"])
def test_pose_row_order_and_units_do_not_change_the_matches(request, options, size):
    a, b = request.getfixturevalue(size)
    seed = a.n_obs
    random = np.random.default_rng(seed)
    order_a, order_b = random.permutation(a.n_obs), random.permutation(b.n_obs)
    unit = 10.0 ** random.uniform(-3, 3)
    changed = align_pair(
        moved(a[order_a], seed, scale=unit)[0],
        moved(b[order_b], seed + 9, scale=unit, shift=300)[0],
        **options,
    )
    assert abs(changed.plan - align_pair(a, b, **options).plan[order_a][:, order_b]).sum() < 1e-3


def test_a_starting_plan_keeps_its_own_basin(small):
    a, b = small
    upside_down = b.copy()
    upside_down.obsm["spatial"] = -b.obsm["spatial"]
    centred = [side.obsm["spatial"] - side.obsm["spatial"].mean(axis=0) for side in (a, upside_down)]
    start = np.exp(-cdist(*centred, "sqeuclidean") / 200**2)
    assert abs(align_pair(a, b, init=start, **PASTE).transform.angle) > 120
    assert (
        abs(align_pair(a, b, init=sparse.csr_matrix(align_pair(a, b, **PASTE).plan), **PASTE).transform.angle)
        < 10
    )


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [0.01, 0.99, 1.0])
@pytest.mark.parametrize("order", [1, -1])
def test_a_given_overlap_is_the_matched_share(medium, overlap, order):
    a, b = [medium[0], medium[1][:700]][::order]
    pair = align_pair(a, b, overlap=overlap)
    assert pair.overlap == pytest.approx(overlap)
    assert pair.plan.sum(axis=1).max() <= (1 + 1e-6) / a.n_obs
    assert stkit.metrics.plan_accuracy(pair.plan, a.obs["label"], b.obs["label"]) > 0.5


def test_dlpfc_reaches_the_published_objectives_and_accuracy(data_dir):
    published = [(1.5577, 0.859), (2.0998, 0.828), (2.1871, 0.828)]
    for seed, ((a, b), (objective, accuracy)) in enumerate(
        zip(pairwise(cases.dlpfc(data_dir)), published, strict=True)
    ):
        pair = align_pair(a, moved(b, seed)[0], **PASTE)
        assert DenseProblem(a, b).objective(pair.plan) == pytest.approx(objective, rel=0.005)
        assert stkit.metrics.plan_accuracy(pair.plan, a.obs["label"], b.obs["label"]) == pytest.approx(
            accuracy, abs=0.01
        )


def test_tumour_sections_are_within_a_percent_of_pot(data_dir):
    for seed, (a, b) in enumerate(pairwise(cases.stahl(data_dir))):
        oracle = DenseProblem(a, b)
        assert oracle.objective(align_pair(a, moved(b, seed)[0], **PASTE).plan) <= 1.01 * oracle.best(a, b)


def test_the_papers_simulation(data_dir):
    source = cases.stahl(data_dir)[0]
    copy = stkit.datasets.replicate(source, pseudocount=4)
    fused, expression = (
        cases.simulation_accuracy(source, copy, align_pair(source, copy, alpha=alpha, **PASTE).plan)
        for alpha in (0.1, 0)
    )
    assert copy.n_obs == 220
    assert fused > 0.787 - 0.01 > expression
