"""A spot gets its own position and label, or the files are refused."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stkit import InputError, io

RNG = np.random.default_rng(0)
COUNTS = pd.DataFrame(RNG.poisson(3, (30, 4)), columns=list("ABCD"))
XY = pd.DataFrame(RNG.uniform(0, 100, (30, 2)), columns=["x", "y"])
NAMES, SHUFFLED = np.array([f"c{n}" for n in range(30)]), RNG.permutation(30)


@pytest.fixture
def read(tmp_path):
    def read(counts, positions, **options):
        counts.to_csv(tmp_path / "counts.csv", index=False)
        positions.to_csv(tmp_path / "p.csv", index=False)
        return io.read_slice(tmp_path / "counts.csv", coordinates=tmp_path / "p.csv", **options)

    return read


def first(table, **columns):
    return pd.DataFrame(columns).join(table)


def assert_whole(adata):
    assert_array_equal(adata.X.toarray(), COUNTS)
    assert_allclose(adata.obsm["spatial"], XY)


ROWS, IDS = np.arange(30), 1000 + 7 * RNG.permutation(30)
JOINED = {
    "no names, and numbers from 1": (COUNTS, first(XY, **{"Cell ID": ROWS + 1})),
    "no names, and numbers that restart": (COUNTS, first(XY, fov=ROWS // 10, cell=ROWS % 10 + 1)),
    "no names, and a depth": (COUNTS, XY.assign(z=SHUFFLED)),
    "no names, and areas that never repeat": (COUNTS, XY.assign(Area=IDS)),
    "numbers from 0 and from 1": (first(COUNTS, id=ROWS), first(XY, id=ROWS + 1)),
    "the same numbers": (first(COUNTS, id=ROWS + 1), first(XY, id=ROWS + 1).iloc[SHUFFLED]),
    "any heading": (first(COUNTS, w=NAMES), XY.assign(id=ROWS, tag=NAMES).iloc[SHUFFLED]),
    "numbers under any heading": (first(COUNTS, ObjNo=IDS), XY.assign(label=IDS).iloc[SHUFFLED]),
    "numbers after row numbers": (
        first(COUNTS, **{"": ROWS, "ObjNo": IDS}),
        XY.assign(ObjNo=IDS).iloc[SHUFFLED],
    ),
    "names after row numbers": (
        first(COUNTS, **{"": ROWS, "tag": NAMES}),
        first(XY.assign(tag=NAMES).iloc[SHUFFLED].reset_index(drop=True), **{"": ROWS}),
    ),
    "a column of row numbers too": (
        first(COUNTS, cell=ROWS),
        first(XY.assign(tag=ROWS).iloc[SHUFFLED].reset_index(drop=True), id=ROWS),
    ),
    "a wide table": (
        first(COUNTS, id=NAMES),
        XY.assign(**dict.fromkeys("abcdefgh", 1), w=NAMES).iloc[SHUFFLED],
    ),
}
REFUSED = {
    "no names, and numbers in another order": (COUNTS, first(XY, id=ROWS + 1).iloc[SHUFFLED]),
    "numbers from 0 and from 1, shuffled": (first(COUNTS, id=ROWS), first(XY, id=ROWS + 1).iloc[SHUFFLED]),
    "numbers from 0 and from 1, fewer": (first(COUNTS, id=ROWS), first(XY, id=ROWS + 1).iloc[:27]),
    "numbers from 1 and from 0, more": (
        first(COUNTS, id=ROWS + 1).iloc[:27],
        first(XY, id=ROWS).iloc[SHUFFLED[:20]],
    ),
    "no names, and fewer rows": (COUNTS, first(XY, id=ROWS + 1).iloc[:29]),
    "half of the spots": (first(COUNTS, id=NAMES), first(XY, id=NAMES).iloc[:15]),
    "other spots": (first(COUNTS, id=IDS), first(XY, id=IDS + 35)),
}


@pytest.mark.parametrize("case", JOINED)
def test_spots_get_their_own_positions(read, case):
    assert_whole(read(*JOINED[case]))


@pytest.mark.parametrize("case", REFUSED)
def test_doubtful_joins_are_refused(read, case):
    with pytest.raises(InputError, match=r"p\.csv.*barcode"):
        read(*REFUSED[case])


def test_a_join_by_order_is_reported(read, caplog):
    assert_whole(read(first(COUNTS, id=NAMES), XY))
    assert "in order" in caplog.text


def test_options_say_what_is_meant(read):
    assert read(*REFUSED["half of the spots"], barcode_key="id").n_obs == 15
    assert_whole(
        read(first(COUNTS, id=NAMES), first(XY.set_axis(["u", "v"], axis=1), id=NAMES), spatial_key="u,v")
    )


@pytest.mark.parametrize(
    ("x", "y", "unit"),
    [
        ("X.X", "Y.Y", np.nan),
        ("Centroid X µm", "Centroid Y µm", 1),
        ("x (mm)", "y (mm)", 1000),
        ("X [microns]", "Y [microns]", 1),
        ("Location_Center_X", "Location_Center_Y", np.nan),
        ("Cell X Position", "Cell Y Position", np.nan),
        ("AreaShape_X (nm)", "AreaShape_Y (nm)", 0.001),
        ("sdimx", "sdimy", np.nan),
        ("imagecol", "imagerow", np.nan),
    ],
)
def test_headings_of_positions(read, x, y, unit):
    positions = pd.DataFrame({"id": NAMES, "min_x": 0, "min_y": 0, y: XY["y"], x: XY["x"]})
    adata = read(first(COUNTS, id=NAMES), positions)
    assert_whole(adata)
    assert_array_equal(adata.obs["um_per_unit"], unit)


@pytest.mark.parametrize(
    ("counts", "positions"),
    [
        ("w1raw_expression_pd.csv", "w1_spatial.csv"),
        ("expression.csv", "cellcentroids.csv"),
        ("dge.txt", "geometry.txt"),
        ("A_counts.csv", "A_meta.csv"),
        ("brain.csv", "coordinates.csv"),
        ("A_counts.xlsx", "A_positions.xlsx"),
        ("counts_A.csv", "positions_A.csv"),
    ],
)
@pytest.mark.slow
def test_positions_beside_the_counts(tmp_path, counts, positions):
    for name, table in ((counts, COUNTS), (positions, XY)):
        getattr(table.set_axis(NAMES), "to_excel" if name.endswith("xlsx") else "to_csv")(tmp_path / name)
    pd.DataFrame({"label": "a"}, NAMES).to_csv(tmp_path / "labels.csv")
    for path in (tmp_path, tmp_path / counts):
        assert_whole(io.read_slice(path))


@pytest.mark.parametrize("place", ["obs", "obsm", "frame", "beside", "named"])
def test_positions_of_an_h5ad_as_text_or_elsewhere(tmp_path, make_slice, place):
    adata = make_slice()
    xy = pd.DataFrame(adata.obsm.pop("spatial"), adata.obs_names, ["imagecol", "imagerow"])
    if place == "obs":
        adata.obs = xy.astype(str).astype("category")
    elif place == "beside":
        xy.to_csv(tmp_path / "a_coordinates.csv")
    else:
        stored = xy.iloc[:, ::-1] if place == "frame" else xy.to_numpy(str).astype(object)
        adata.obsm["w" if place == "named" else "spatial"] = stored
    adata.write_h5ad(tmp_path / "a.h5ad")
    back = io.read_slice(tmp_path / "a.h5ad", spatial_key="w" if place == "named" else None)
    assert_allclose(back.obsm["spatial"], xy)


def test_labels_numbered_from_1_do_not_join_rows_numbered_from_0(read, write):
    labels = write("l.csv", "cell,label\n" + "".join(f"{n + 1},{n % 2}\n" for n in range(30)))
    with pytest.raises(InputError, match=r"l\.csv names 29"):
        read(COUNTS, XY, labels=labels)
    assert list(read(COUNTS, first(XY, cell=ROWS + 1), labels=labels).obs["label"]) == ["0", "1"] * 15
