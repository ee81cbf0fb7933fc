import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import stkit
from stkit import InputError, tl
from stkit.metrics.regions import outlines, surface
from stkit.registration.transform import rotation

LAYOUTS = ["square", "hexagonal", "cells"]


def scatter(layout, pitch, rng):
    """Positions over a disc of radius 1,000."""
    x, y = np.indices((int(3000 / pitch),) * 2).reshape(2, -1)
    xy = np.c_[x + y % 2 / 2, y * np.sqrt(0.75)] if layout == "hexagonal" else np.c_[x, y].astype(float)
    if layout == "cells":
        xy = rng.uniform(0, x.max(), xy.shape)
    xy = (xy - xy.mean(axis=0) + rng.random(2)) @ rotation(rng.random()) * pitch
    return xy[np.hypot(*xy.T) < 1000]


def ball_in_cylinder(layout, heights, pitch=40):
    """A ball of radius 700 µm in a cylinder of radius 1,000, in units of half a micrometre."""
    rng = np.random.default_rng(0)
    slices = [scatter(layout, pitch, rng) for _ in heights]
    xyz = np.vstack([np.c_[xy, np.full(len(xy), z)] for xy, z in zip(slices, heights, strict=True)])
    obs = pd.DataFrame(
        {
            "slice": xyz[:, 2].astype(str),
            "slice_z": xyz[:, 2],
            "um_per_unit": 0.5,
            "domain": np.where(np.linalg.norm(xyz, axis=1) < 700, "ball", "rest"),
        }
    ).rename(index=str)
    return AnnData(obs=obs, obsm={"spatial": 2 * xyz[:, :2] + 1e6, "true": xyz})[
        rng.permutation(len(obs))
    ].copy()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_volumes_of_known_solids(layout):
    heights = [-800, -650, -450, -300, -100, 0, 200, 350, 500, 650, 800]
    table = tl.sizes(ball_in_cylinder(layout, heights))
    assert table.groupby("slice")["area_mm2"].sum().to_numpy() == pytest.approx(np.pi, rel=0.03)
    assert table["volume_mm3"].sum() == pytest.approx(np.pi * 1.75, rel=0.02)
    ball = table[table["group"] == "ball"].set_index("slice")
    assert ball["volume_mm3"].sum() == pytest.approx(4 / 3 * np.pi * 0.7**3, rel=0.03)
    assert ball.loc["800.0", "area_mm2"] == 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_holes_gaps_and_unlabelled_tissue_are_no_area(layout):
    xy = scatter(layout, 25, np.random.default_rng(1))
    ring = xy[np.hypot(*xy.T) > 400]
    island = xy[np.hypot(*xy.T) < 500] + [1700, 0]
    labels = np.r_[np.where(ring[:, 0] < 0, 0, -1), np.ones(len(island), int)]
    areas = outlines(np.vstack([ring, island]), labels)
    assert all(area.is_valid for area in areas.values())
    assert {label: area.area for label, area in areas.items()} == pytest.approx(
        {0: np.pi * (1000**2 - 400**2) / 2, 1: np.pi * 500**2}, rel=0.04
    )


def test_sparse_tissue_has_its_whole_area_and_strays_add_little():
    rng = np.random.default_rng(0)
    xy = np.vstack(
        [rng.random((5000, 2)), rng.random((1000, 2)) + np.array([1, 0]), rng.uniform(-3, 5, (20, 2))]
    )
    areas = outlines(xy, (xy[:, 0] > 1).astype(int))
    assert [areas[0].area, areas[1].area] == pytest.approx([1, 1], rel=0.05)


@pytest.mark.parametrize(
    "xy",
    [
        [[0, 0], [1, 0]],
        [[0, 0], [1, 0], [0, 1]],
        np.c_[np.arange(30), np.zeros(30)],
        np.tile(np.eye(3, 2), (9, 1)),
    ],
)
def test_few_collinear_or_repeated_spots_have_a_finite_area(xy):
    areas = outlines(np.asarray(xy, float), np.arange(len(xy)) % 2)
    assert all(0 < areas[label].area < 1e3 for label in (0, 1))


def test_slabs_stay_within_a_specimen_and_need_heights():
    adata = ball_in_cylinder("square", [0, 10, 30], pitch=100)
    adata.obs["specimen"] = np.where(adata.obs["slice_z"] < 20, "pair", "lone")
    table = tl.sizes(adata).set_index("specimen")
    assert table.loc["lone", "volume_mm3"].isna().all()
    np.testing.assert_allclose(table.loc["pair", "volume_mm3"], table.loc["pair", "area_mm2"] * 0.01)
    del adata.obs["slice_z"]
    assert tl.sizes(adata)["volume_mm3"].isna().all()


def test_unknown_units_are_refused_with_the_remedy():
    adata = ball_in_cylinder("square", [0], pitch=100)
    expected = tl.sizes(adata)
    adata.obs["um_per_unit"] = np.nan
    with pytest.raises(InputError, match="um_per_unit"):
        tl.sizes(adata)
    with pytest.raises(InputError, match="um_per_unit"):
        tl.distance(adata, to="ball")
    pd.testing.assert_frame_equal(tl.sizes(adata, um_per_unit=0.5), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_distance_from_a_circle(layout, caplog):
    adata = ball_in_cylinder(layout, [0, 800])
    tl.distance(adata, to="ball")
    cut = (adata.obs["slice_z"] == 0).to_numpy()
    errors = adata.obs["distance"][cut] - (np.hypot(*adata.obsm["true"][cut, :2].T) - 700)
    assert errors.abs().mean() < 20  # half the pitch
    assert ((adata.obs["distance"] < 0) == (adata.obs["domain"] == "ball")).all()
    assert adata.obs["distance"][~cut].isna().all()
    assert "800.0" in caplog.text


def test_the_edge_of_the_tissue_is_no_border():
    xy = np.indices((20, 20)).reshape(2, -1).T * 10.0
    adata = AnnData(
        obs=pd.DataFrame({"domain": xy[:, 0] // 40}).astype(int).rename(index=str), obsm={"spatial": xy}
    )
    tl.distance(adata, to=[0, "1"], um_per_unit=1)
    np.testing.assert_allclose(adata.obs["distance"], xy[:, 0] - 75, atol=0.3)
    with pytest.raises(InputError, match="No slice has a border"):
        tl.distance(adata, to=range(5), um_per_unit=1)
    with pytest.raises(InputError, match="has no '7'"):
        tl.distance(adata, to=7, um_per_unit=1)


@pytest.mark.parametrize("group", ["ball", "rest"])
def test_a_surface_is_closed_and_holds_the_volume(group):
    adata = ball_in_cylinder("hexagonal", np.arange(-800, 801, 160), pitch=60)
    vertices, faces = surface(adata.obsm["true"], adata.obs["domain"] == group)
    sides = faces[:, [[0, 1], [1, 2], [2, 0]]].reshape(-1, 2)
    assert set(map(tuple, sides)) == set(map(tuple, sides[:, ::-1]))
    ball = 4 / 3 * np.pi * 700**3
    expected = ball if group == "ball" else np.pi * 1000**2 * 1760 - ball
    assert np.linalg.det(vertices[faces]).sum() / 6 == pytest.approx(expected, rel=0.05)


@pytest.mark.slow
def test_heights_and_units_given_to_a_stack_are_used():
    adata = stkit.datasets.layered_tissue(n_slices=2, n_spots=200, n_genes=60)
    expected = tl.sizes(adata, "label")
    adata.obs["um_per_unit"] = np.nan
    tl.stack(adata, z=[0, 50], um_per_unit=2)
    np.testing.assert_allclose(tl.sizes(adata, "label")["volume_mm3"], 20 * expected["volume_mm3"], rtol=0.05)
