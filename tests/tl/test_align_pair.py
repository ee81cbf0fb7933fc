"""The defaults: overlap, warp, scale and verdicts, against known truth."""

from itertools import pairwise, product

import numpy as np
import pytest
from anndata import AnnData
from scipy import sparse

import stkit
from stkit import InputError
from stkit._core import points
from stkit.registration.transform import Transform, rotation
from stkit.tl import align_pair
from tests import cases
from tests.benchmarks import hard_pairs
from tests.cases import PASTE, moved
from tests.oracles import DenseProblem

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


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1.07, 1000, 0.6])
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


@pytest.mark.slow
def test_spots_align_with_cells_in_other_units():
    a, b = (cases.simulated(n_spots=size, cells=size > 1000, rng=1)[k] for k, size in enumerate((500, 4000)))
    b.obs["um_per_unit"] = np.nan
    pair = align_pair(a, b)
    assert pair.verdict == "good"
    assert stkit.metrics.plan_accuracy(pair.plan, a.obs["label"], b.obs["label"]) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_crops_land_in_place_and_their_overlap_is_estimated(seed):
    a, b = cases.simulated(n_spots=1000, crop=0.25, batch=0.3, rng=seed)
    pair = align_pair(a, b)
    covered = points.nearest(b.obsm["spatial_true"], a.obsm["spatial"])[0][:, 0] < 0.9 * SPACING
    assert error(pair, b) < 0.6
    assert pair.overlap == pytest.approx(covered.mean(), abs=0.05)
    assert np.mean(pair.matched_a == covered) > 0.93
    assert not pair.confidence_a[~pair.matched_a].any()


@pytest.mark.slow
def test_a_warp_undoes_a_bend_and_moves_held_out_spots():
    a, b = cases.simulated(n_spots=1500, bend=0.08, tear=0.15)
    seen = np.random.default_rng(0).random(b.n_obs) < 0.8
    bent, rigid = align_pair(a, b[seen]), align_pair(a, b[seen], warp=False)
    assert not rigid.transform.warps
    assert error(bent, b[~seen]) < min(0.5, 0.6 * error(rigid, b[~seen]))
    np.testing.assert_allclose(
        bent.transform.inverse().apply(bent.transform.apply(b.obsm["spatial"])), b.obsm["spatial"], atol=1e-5
    )


@pytest.mark.slow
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


@pytest.mark.slow
def test_mirroring_can_be_forbidden(slices):
    b = moved(slices[1], 0, mirror=True)[0]
    for options in ({}, PASTE):
        assert not align_pair(slices[0], b, allow_mirror=False, **options).transform.mirrored


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, PASTE], ids=["default", "paste"])
@pytest.mark.parametrize(("pattern", "seed"), list(product(["stripes", "rings"], range(2))))
def test_a_symmetric_tissue_keeps_its_orientation_and_says_so(pattern, seed, options):
    xy = square()
    level = xy[:, 1] if pattern == "stripes" else 2 * np.hypot(*xy.T) - 12
    rates = 1 + 6 * np.exp(-((level[:, None] - np.linspace(-12, 12, 40)) ** 2) / 12)
    pair = align_pair(on_grid(rates, xy, seed), on_grid(rates, xy + 50, seed + 10), **options)
    assert np.linalg.norm(pair.transform.apply(xy + 50) - xy, axis=1).mean() < 1.5  # stripes may slide a step
    assert (pair.verdict, "symmetric" in pair.reason) == ("doubtful", True)


def test_landmarks_settle_a_symmetric_tissue():
    xy = square()
    rates = 1 + 6 * np.exp(-((xy[:, 1:] - np.linspace(-12, 12, 40)) ** 2) / 12)
    flipped, marks = xy * [-1, 1], [0, 100, 500]
    pair = align_pair(
        on_grid(rates, xy, 0), on_grid(rates, flipped, 1), landmarks=(xy[marks] + 0.2, flipped[marks])
    )
    assert np.linalg.norm(pair.transform.apply(flipped) - xy, axis=1).mean() < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(0, 6, 2))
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


@pytest.mark.slow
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


@pytest.mark.slow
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
    for (a, b), mirror in zip(pairwise(cases.baristaseq(data_dir)), (True, False), strict=True):
        posed = moved(b, 4, mirror=mirror)[0]
        landed = align_pair(a, posed).transform.apply(posed.obsm["spatial"])
        assert np.linalg.norm(landed - b.obsm["spatial"], axis=1).mean() < 30
        assert (
            stkit.metrics.neighbour_agreement(a.obsm["spatial"], landed, a.obs["label"], b.obs["label"])[0]
            > 0.95
        )


def test_her2_verdicts(data_dir):
    patient_a, patient_g = (hard_pairs.load(data_dir, f"her2 {name}")[:3] for name in "AG")
    assert {align_pair(*link).verdict for link in (*pairwise(patient_a), *pairwise(patient_g))} == {"good"}
    assert {align_pair(*link).verdict for link in zip(patient_a, patient_g, strict=True)} == {"no match"}


def three_regions(seed, side):
    """Two noisy sections of a tissue with only three regions, on a square grid."""
    random, xy = np.random.default_rng(seed), np.indices((side, side), dtype=float).reshape(2, -1).T
    regions = points.nearest(random.random((3, 2)) * side, xy)[1][:, 0]
    rates = 3 * random.lognormal(0, 0.4, (3, 60))[regions]
    return [AnnData(np.float32(random.poisson(rates)), obsm={"spatial": xy}) for _ in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_simple_tissue_is_still_matched_and_posed(seed):
    a, b = three_regions(seed, 24)
    posed = moved(b, seed)[0]
    pair = align_pair(a, posed)
    assert pair.verdict != "no match"
    assert np.abs(pair.transform.apply(posed.obsm["spatial"]) - b.obsm["spatial"]).mean() < 0.5


@pytest.mark.slow
def test_tiny_slices_keep_their_scale():
    def rings():
        xy = random.random((140, 2))
        layers = (np.linalg.norm((xy - 0.2) * [1, 1.5], axis=1) * 4).astype(int)
        return AnnData(np.float32(random.poisson(rates[layers])), obsm={"spatial": xy})

    for seed in range(4):
        random = np.random.default_rng(seed)
        rates = 50 * random.lognormal(0, 0.3, (6, 20))
        assert align_pair(rings(), rings()).transform.scale == pytest.approx(1)


def test_known_units_fix_the_scale_whatever_expression_says():
    a, b = cases.simulated(n_spots=500, cells=True, depth=600, posed=False)
    b.obsm["spatial"] = b.obsm["spatial"] * 0.9 / 4
    b.obs["um_per_unit"] = 4.0
    assert align_pair(a, b).transform.scale == pytest.approx(4, rel=1e-9)


def test_holes_in_an_array_do_not_change_its_scale(slices):
    a, b = slices[0], slices[1][np.random.default_rng(0).random(slices[1].n_obs) > 0.25].copy()
    b.obsm["spatial"], b.obs["um_per_unit"] = 3 * b.obsm["spatial"], np.nan
    assert align_pair(a, b).transform.scale == pytest.approx(1 / 3, rel=1e-3)


@pytest.mark.parametrize("in_first", [False, True])
def test_a_remounted_piece_moves_on_its_own(in_first):
    a, b = cases.simulated(n_spots=900, posed=False)
    xy = b.obsm["spatial"]
    right = xy[:, 0] > np.quantile(xy[:, 0], 0.6)
    middle = xy[right].mean(axis=0)
    xy[right] = (xy[right] - middle) @ rotation(np.pi / 3) + middle + [0.7 * np.ptp(xy[:, 0]), 0]
    found = align_pair(b, a).transform.inverse() if in_first else align_pair(a, b).transform
    transform = Transform.from_arrays(found.to_arrays())
    assert np.linalg.norm(transform.apply(xy) - b.obsm["spatial_true"], axis=1).mean() < 0.5 * SPACING
    assert np.linalg.norm(transform.rigid.apply(xy) - b.obsm["spatial_true"], axis=1).mean() < 0.5 * SPACING
    np.testing.assert_allclose(transform.inverse().apply(transform.apply(xy)), xy, atol=1e-4)


def test_labels_are_a_representation_even_if_each_slice_orders_them_its_own_way(slices):
    a, b = slices[0][:, :0].copy(), moved(slices[1][:, :0], 1, mirror=False)[0]
    b.obs["label"] = b.obs["label"].cat.reorder_categories(b.obs["label"].cat.categories[::-1])
    pair = align_pair(a, b, use_rep="label")
    assert stkit.metrics.plan_accuracy(pair.plan, a.obs["label"], b.obs["label"]) > 0.9
    assert error(pair, b) < 1


def with_image(side, seed):
    """A copy with a noisy picture of its labels, in a stain of its own."""
    random, copy = np.random.default_rng(seed), side.copy()
    copy.obsm["spatial"] = side.obsm["spatial"] - side.obsm["spatial"].min(axis=0) + 200
    scale = 6 / SPACING
    size = int(copy.obsm["spatial"].max() * scale) + 12
    pixels = np.indices((size, size))[::-1].reshape(2, -1).T
    distances, nearest = points.nearest(copy.obsm["spatial"] * scale, pixels)
    darkness = np.where(distances < 5, 0.2 + 0.37 * side.obs["label"].cat.codes.to_numpy()[nearest] % 1, 0)
    image = np.exp(-darkness * random.uniform(0.5, 1.5, 3) * random.gamma(8, 1 / 8, (len(pixels), 1)))
    entry = {
        "images": {"lowres": image.reshape(size, size, 3)},
        "scalefactors": {"tissue_lowres_scalef": scale},
    }
    copy.uns = {"spatial": {"image": entry}}
    stkit.pp.image_features(copy)
    return copy


@pytest.mark.slow
def test_images_align_slices_that_share_no_genes_and_rescue_ones_without_a_pattern(slices):
    a, b = with_image(slices[0], 0), with_image(moved(slices[1], 2, mirror=False)[0], 1)
    a.obsm["spatial"] = slices[0].obsm["spatial"]
    assert error(align_pair(a[:, :40], b[:, 40:], use_rep="X_image"), b) < 1
    b.X = b.X[np.random.default_rng(0).permutation(b.n_obs)]
    assert error(align_pair(a, b, use_rep=["X", "X_image"]), b) < 1


def test_image_features_name_a_slice_without_an_image_or_off_it(slices):
    with pytest.raises(InputError, match="'s1' has no tissue image"):
        stkit.pp.image_features(slices[0].copy())
    a = with_image(slices[0], 0)
    a.obsm["spatial"] *= 3
    with pytest.raises(InputError, match="outside its image"):
        stkit.pp.image_features(a)


@pytest.mark.slow
def test_fine_arrays_are_pooled_and_matched_bin_by_bin(monkeypatch):
    monkeypatch.setattr("stkit.registration.constants.FINE_ARRAY", 1000)
    monkeypatch.setattr("stkit.registration.constants.MAX_SITES", 700)
    a, b = cases.simulated(n_spots=2500, depth=100)
    pair = align_pair(a, b)
    assert error(pair, b) < 0.7
    assert stkit.metrics.plan_accuracy(pair.plan, a.obs["label"], b.obs["label"]) > 0.85
    np.testing.assert_allclose(pair.plan.sum(axis=1).A1[pair.matched_a], 1 / a.n_obs)
    assert pair.objective == pytest.approx(DenseProblem(a, b).objective(pair.plan), rel=0.1)


def test_known_traps_are_right_or_not_good(data_dir):
    for case in hard_pairs.known_traps(data_dir):
        # A brain's two sides are as alike as neighbouring sections, so only the side up can tell them apart.
        pair = align_pair(case.a, case.b, allow_mirror=case.tissue != "hypothalamus")
        is_right = case.error(pair.transform.apply(case.b.obsm["spatial"])) < 0.1
        assert is_right or pair.verdict != "good"


def test_rigid_copies_with_other_outlines_are_not_bent(data_dir):
    whole = hard_pairs.load(data_dir, "dlpfc")[0]
    in_a, in_b = cases.opposite_crops(whole, whole.obsm["spatial"], 70)
    posed = moved(whole[in_b], 0)[0]
    landed = align_pair(whole[in_a], posed).transform.apply(posed.obsm["spatial"])
    assert np.abs(landed - whole.obsm["spatial"][in_b]).max() < points.spacing(whole.obsm["spatial"])


def test_histology_aligns_the_hardest_cortex_pair(data_dir):
    a, b = hard_pairs.histology(data_dir, 151508), moved(hard_pairs.histology(data_dir, 151509), 0)[0]
    landed = align_pair(a, b, use_rep="X_image").transform.apply(b.obsm["spatial"])
    assert (
        stkit.metrics.neighbour_agreement(a.obsm["spatial"], landed, a.obs["label"], b.obs["label"])[0] > 0.8
    )
