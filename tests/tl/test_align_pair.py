"""The defaults: overlap, warp, scale and verdicts, against known truth."""

from itertools import pairwise, product

import numpy as np
import pytest
from anndata import AnnData
from scipy import sparse

import stkit
from stkit import InputError
from stkit._core import points
from stkit.tl import align_pair
from tests import cases
from tests.cases import PASTE, moved

SPACING = 100


def error(pair, b):
    return (
        np.linalg.norm(pair.transform.apply(b.obsm["spatial"]) - b.obsm["spatial_true"], axis=1).mean()
        / SPACING
    )


def on_grid(rates, xy, seed):
    return AnnData(
        sparse.csr_matrix(np.random.default_rng(seed).poisson(rates).astype(np.float32)), obsm={"spatial": xy}
    )


def square(side=24):
    return np.indices((side, side)).reshape(2, -1).T - (side - 1) / 2


@pytest.fixture(scope="module")
def slices():
    return cases.simulated(n_spots=600, posed=False)


@pytest.mark.parametrize("scale", [1, 1.07, 1000, 1e-3, 0.6])
@pytest.mark.parametrize("cells", [False, True])
def test_mirror_and_scale_are_found_and_reported(scale, cells):
    a, b = cases.simulated(n_spots=1500 if cells else 600, cells=cells, depth=600, posed=False)
    b = moved(b, 3, mirror=True, scale=scale, shift=400)[0]
    b.obs["um_per_unit"] = np.nan
    pair = align_pair(a, b)
    assert pair.verdict == "good"
    assert pair.transform.mirrored
    assert pair.transform.scale * scale == pytest.approx(1, rel=0.025 if cells and scale != 1 else 1e-4)
    assert error(pair, b) < (0.15 if cells else 0.3)


def test_spots_align_with_cells_in_other_units():
    a, b = (cases.simulated(n_spots=size, cells=size > 1000, rng=1)[k] for k, size in enumerate((500, 4000)))
    b.obs["um_per_unit"] = np.nan
    pair = align_pair(a, b)
    assert pair.verdict == "good"
    assert stkit.metrics.plan_accuracy(pair.plan, a.obs["label"], b.obs["label"]) > 0.85


@pytest.mark.parametrize("seed", range(3))
def test_crops_land_in_place_and_their_overlap_is_estimated(seed):
    a, b = cases.simulated(n_spots=1000, crop=0.25, batch=0.3, rng=seed)
    pair = align_pair(a, b)
    covered = points.nearest(b.obsm["spatial_true"], a.obsm["spatial"])[0][:, 0] < 0.9 * SPACING
    assert error(pair, b) < 0.6
    assert pair.overlap == pytest.approx(covered.mean(), abs=0.05)
    assert np.mean(pair.matched_a == covered) > 0.93
    assert not pair.confidence_a[~pair.matched_a].any()


def test_a_warp_undoes_a_bend_and_moves_held_out_spots():
    a, b = cases.simulated(n_spots=1500, bend=0.08, tear=0.15)
    seen = np.random.default_rng(0).random(b.n_obs) < 0.8
    bent, rigid = align_pair(a, b[seen]), align_pair(a, b[seen], warp=False)
    assert not rigid.transform.warps
    assert error(bent, b[~seen]) < min(0.5, 0.6 * error(rigid, b[~seen]))
    np.testing.assert_allclose(
        bent.transform.inverse().apply(bent.transform.apply(b.obsm["spatial"])), b.obsm["spatial"], atol=1e-5
    )


def test_a_region_in_one_slice_is_left_unmatched():
    a, b = cases.simulated(n_spots=1500, lesion=[1])
    pair, in_lesion = align_pair(a, b), (b.obs["label"] == "lesion").to_numpy()
    assert error(pair, b) < 0.4
    assert pair.matched_b[in_lesion].mean() < 0.3
    assert pair.matched_b[~in_lesion].mean() > 0.95


def test_a_slice_matches_its_own_copy_spot_for_spot(slices):
    a = slices[0]
    b = moved(a, 5)[0]
    pair = align_pair(a, b)
    assert pair.plan.diagonal().sum() > 0.999
    assert error(pair, b) < 1e-3


def test_mirroring_can_be_forbidden(slices):
    b = moved(slices[1], 0, mirror=True)[0]
    for options in ({}, PASTE):
        assert not align_pair(slices[0], b, allow_mirror=False, **options).transform.mirrored


@pytest.mark.parametrize("options", [{}, PASTE], ids=["default", "paste"])
@pytest.mark.parametrize(("pattern", "seed"), list(product(["stripes", "rings"], range(3))))
def test_a_symmetric_tissue_keeps_its_orientation_and_says_so(pattern, seed, options):
    xy = square()
    level = xy[:, 1] if pattern == "stripes" else 2 * np.hypot(*xy.T) - 12
    rates = 1 + 6 * np.exp(-((level[:, None] - np.linspace(-12, 12, 40)) ** 2) / 12)
    pair = align_pair(on_grid(rates, xy, seed), on_grid(rates, xy + 50, seed + 10), **options)
    assert np.linalg.norm(pair.transform.apply(xy + 50) - xy, axis=1).max() < 0.7
    assert (pair.verdict, "symmetric" in pair.reason) == ("doubtful", True)


def test_landmarks_settle_a_symmetric_tissue():
    xy = square()
    rates = 1 + 6 * np.exp(-((xy[:, 1:] - np.linspace(-12, 12, 40)) ** 2) / 12)
    flipped, marks = xy * [-1, 1], [0, 100, 500]
    pair = align_pair(
        on_grid(rates, xy, 0), on_grid(rates, flipped, 1), landmarks=(xy[marks] + 0.2, flipped[marks])
    )
    assert np.linalg.norm(pair.transform.apply(flipped) - xy, axis=1).mean() < 0.5


@pytest.mark.parametrize("seed", range(6))
def test_unrelated_smooth_tissues_are_never_good(seed):
    """They share their gene programmes and their outline, but not their pattern."""
    random, xy = np.random.default_rng(seed), square()
    programmes = random.normal(0, 0.4, (1 + seed, 60))

    def tissue():
        waves = np.cos(
            xy @ random.normal(0, 0.1 + 0.04 * seed, (2, 8 * len(programmes)))
            + random.uniform(0, 7, 8 * len(programmes))
        )
        return on_grid(
            4 * np.exp(waves.reshape(len(xy), -1, 8).sum(axis=2) / 2 @ programmes), xy, random.integers(99)
        )

    assert align_pair(tissue(), tissue()).verdict != "good"


def test_shuffled_expression_is_no_match(slices):
    for a, b in ((slices[0], cases.shuffled(slices[1])), (cases.shuffled(slices[0]), slices[1])):
        pair = align_pair(a, b)
        assert pair.verdict == "no match"
        assert not pair.confidence_a.any()


@pytest.mark.parametrize("options", [{}, PASTE], ids=["default", "paste"])
@pytest.mark.parametrize(
    "fault",
    [
        "empty spots",
        "empty gene",
        "huge count",
        "repeats",
        "line",
        "stray",
        "one gene",
        "constant",
        "three spots",
    ],
)
def test_odd_input_gives_a_finite_result(slices, fault, options):
    a, b = (side[::2].copy() for side in slices)
    for side in (a, b):
        side.X = side.X.toarray()
        xy = side.obsm["spatial"]
        if fault == "empty spots":
            side.X[:30] = 0
        elif fault == "empty gene":
            side.X[:, 0] = 0
        elif fault == "huge count":
            side.X[3, 3] = 1e6
        elif fault == "repeats":
            xy[:200] = xy[:8].repeat(25, axis=0)
        elif fault == "line":
            xy[:, 1] = 0
        elif fault == "stray":
            xy[0] = 1e8
        elif fault == "constant":
            side.X[:] = 1
    a, b = {"one gene": (a[:, :1], b[:, :1]), "three spots": (a[:3], b[:3])}.get(fault, (a, b))
    pair = align_pair(a, b, **options)
    assert np.isfinite(
        [
            pair.objective,
            *pair.plan.data,
            *pair.confidence_a,
            *pair.transform.apply(b.obsm["spatial"]).ravel(),
        ]
    ).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 1.5}, "from 0 to 1"),
        ({"overlap": 0}, "overlap"),
        ({"scale": -1}, "scale"),
        ({"cost": "euclidian"}, "Did you mean 'euclidean'"),
        ({"use_rep": "spatial", "cost": "kl"}, "needs counts"),
        ({"init": np.ones((2, 2))}, "init"),
        ({"weights": "label"}, "numbers"),
        ({"landmarks": ([[0, 0]], [[1, 1]])}, "two different"),
    ],
)
def test_wrong_options_are_named(slices, options, message):
    with pytest.raises(InputError, match=message):
        align_pair(*slices, **options)


def test_transformed_values_need_the_euclidean_cost(slices):
    a, b = (side.copy() for side in slices)
    for side in (a, b):
        side.X = stkit.pp.log_normalize(side.X)
    with pytest.raises(InputError, match=r"log-transformed.*raw counts"):
        align_pair(a, b)
    assert error(align_pair(a, b, cost="euclidean"), b) < 0.4
    b.X = b.X.toarray() - 1
    with pytest.raises(InputError, match="negative"):
        align_pair(slices[0], b)


def test_dlpfc_layers_agree(data_dir):
    scores = []
    for seed, (a, b) in enumerate(pairwise(cases.dlpfc(data_dir))):
        b = moved(b, seed)[0]
        pair, labels = align_pair(a, b), (a.obs["label"], b.obs["label"])
        agreement = stkit.metrics.neighbour_agreement(
            a.obsm["spatial"], pair.transform.apply(b.obsm["spatial"]), *labels
        )
        scores.append([stkit.metrics.plan_accuracy(pair.plan, *labels), pair.overlap, *agreement])
        assert pair.verdict == "good"
    assert (np.mean(scores, axis=0) > [0.885, 0.85, 0.885, 0.85]).all()


def test_baristaseq_returns_to_its_shared_frame(data_dir):
    for (a, b), mirror in product(pairwise(cases.baristaseq(data_dir)), (False, True)):
        posed = moved(b, 4, mirror=mirror)[0]
        landed = align_pair(a, posed).transform.apply(posed.obsm["spatial"])
        assert np.linalg.norm(landed - b.obsm["spatial"], axis=1).mean() < 30
        assert (
            stkit.metrics.neighbour_agreement(a.obsm["spatial"], landed, a.obs["label"], b.obs["label"])[0]
            > 0.95
        )


def test_her2_verdicts(data_dir):
    patient_a, patient_g = cases.her2(data_dir, "A")[:3], cases.her2(data_dir, "G")
    assert {align_pair(*link).verdict for link in (*pairwise(patient_a), *pairwise(patient_g))} == {"good"}
    assert "good" not in {align_pair(*link).verdict for link in zip(patient_a, patient_g, strict=True)}


def three_regions(seed, side):
    """Two noisy sections of a tissue with only three regions, on a square grid."""
    random, xy = np.random.default_rng(seed), np.indices((side, side), dtype=float).reshape(2, -1).T
    regions = points.nearest(random.random((3, 2)) * side, xy)[1][:, 0]
    rates = 3 * random.lognormal(0, 0.4, (3, 60))[regions]
    return [AnnData(np.float32(random.poisson(rates)), obsm={"spatial": xy}) for _ in range(2)]


def test_a_simple_tissue_is_still_matched_and_posed():
    reasons = set()
    for seed in range(6):
        a, b = three_regions(seed, 24)
        posed = moved(b, seed)[0]
        pair = align_pair(a, posed)
        reasons.add(pair.reason)
        assert pair.verdict != "no match"
        assert np.abs(pair.transform.apply(posed.obsm["spatial"]) - b.obsm["spatial"]).mean() < 0.5
    assert any("so simple" in reason for reason in reasons)


def test_tiny_slices_keep_their_scale():
    def rings():
        xy = random.random((140, 2))
        layers = (np.linalg.norm((xy - 0.2) * [1, 1.5], axis=1) * 4).astype(int)
        return AnnData(np.float32(random.poisson(rates[layers])), obsm={"spatial": xy})

    for seed in range(12):
        random = np.random.default_rng(seed)
        rates = 50 * random.lognormal(0, 0.3, (6, 20))
        assert align_pair(rings(), rings()).transform.scale == pytest.approx(1)
