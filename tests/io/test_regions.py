import json

import numpy as np
import pandas as pd
import pytest
import shapely
from anndata import AnnData

import stkit
from stkit import InputError, io


@pytest.fixture
def adata():
    xy = np.tile(np.indices((10, 10)).reshape(2, -1).T + 0.5, (2, 1))
    return AnnData(
        obs=pd.DataFrame({"slice": np.repeat(["A", "B"], 100)}).rename(index=str), obsm={"spatial": xy}
    )


def feature(shape, **properties):
    return {"type": "Feature", "geometry": shape.__geo_interface__, "properties": properties}


def saved(folder, content, encoding="utf-8"):
    (folder / "regions.geojson").write_text(json.dumps(content, ensure_ascii=False), encoding)
    return folder / "regions.geojson"


@pytest.mark.parametrize("cells", [False, True])
@pytest.mark.parametrize("shuffled", [False, True])
def test_round_trip_keeps_every_label(tmp_path, cells, shuffled):
    adata = stkit.datasets.layered_tissue(n_slices=2, n_spots=600, n_genes=10, cells=cells, tear=0.4)
    labels = (
        adata.obs["label"].cat.rename_categories({"L1": '=<b>"é/{', "L2": "007"}).cat.remove_categories("L4")
    )
    adata.obs["label"] = labels.sample(frac=1, random_state=0).array if shuffled else labels
    for name in ("s1", "s2"):
        io.write_regions(adata, "label", tmp_path / "a.geojson", slice=name, scale=3)
        io.read_regions(adata, tmp_path / "a.geojson", slice=name, scale=3)
    pd.testing.assert_series_equal(adata.obs["region"], adata.obs["label"], check_names=False)
    for written in json.loads((tmp_path / "a.geojson").read_text())["features"]:
        assert written["geometry"]["type"] in ("Polygon", "MultiPolygon")
        assert shapely.geometry.shape(written["geometry"]).is_valid
        assert written["properties"]["objectType"] == "annotation"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("collection", [False, True])
def test_qupath_classes_nesting_and_holes(adata, tmp_path, encoding, collection):
    features = [
        feature(shapely.box(0, 0, 2, 2), name="first", classification={"names": ["Tumor", "Nécrose"]}),
        feature(shapely.box(0, 0, 5, 10) - shapely.box(1, 5, 3, 8), classification={"name": "Tumor"}),
        feature(shapely.box(6, 0, 7, 3), name="vessel"),
        feature(shapely.Polygon([(8, 0), (10, 8), (8, 8), (10, 0)])),  # crosses itself
        feature(shapely.Point(5.5, 0.5), name="a count"),
    ]
    content = {"type": "FeatureCollection", "features": features} if collection else features
    io.read_regions(adata, saved(tmp_path, content, encoding), slice="B")
    assert adata.obs["region"][:100].isna().all()
    counts = adata.obs["region"].value_counts().to_dict()
    assert counts == {"Tumor: Nécrose": 4, "Tumor": 40, "vessel": 3, "Unclassified": 8}


def test_reading_again_replaces_only_that_slice(adata, tmp_path):
    for name, label, width in (("A", "old", 9), ("B", "old", 5), ("A", "new", 2)):
        io.read_regions(adata, saved(tmp_path, feature(shapely.box(0, 0, width, 10), name=label)), slice=name)
    assert adata.obs[["slice", "region"]].value_counts().loc[lambda n: n > 0].to_dict() == {
        ("A", "new"): 20,
        ("B", "old"): 50,
    }


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (feature(shapely.box(0, 0, 5, 5)), {}, "Name it with `slice`"),
        (feature(shapely.box(0, 0, 5, 5)), {"slice": "C"}, "has no 'C'"),
        (feature(shapely.box(50, 50, 90, 90)), {"slice": "A"}, "`scale`"),
        (feature(shapely.LineString([(0, 0), (5, 5)])), {"slice": "A"}, "no polygon"),
        ({"type": "FeatureCollection", "features": []}, {"slice": "A"}, "no polygon"),
        ({"spots": [1, 2]}, {"slice": "A"}, "cannot be read as.*GeoJSON"),
        ([1, 2], {"slice": "A"}, "cannot be read as.*GeoJSON"),
    ],
)
def test_bad_input_changes_nothing(adata, tmp_path, content, options, message):
    with pytest.raises(InputError, match=message):
        io.read_regions(adata, saved(tmp_path, content), **options)
    assert "region" not in adata.obs
