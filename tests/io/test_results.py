import os
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from stkit import InputError, datasets, io, tl
from stkit.registration.transform import Transform, Warp, rotation

NAMES = ["a/b", "=1+1", "."]
SPOTS = np.array([[40.0, 60], [200, 50], [150, 130], [70, 110]])


@pytest.fixture
def adata(make_slice):
    """Three slices whose images are black, but for a brighter pixel under each further spot."""
    slices = {}
    for number, name in enumerate(NAMES):
        part, image = make_slice(4, seed=number), np.zeros((80, 120, 3), np.uint8)
        part.obsm["spatial"] = SPOTS + 2 * number
        for n, (x, y) in enumerate((part.obsm["spatial"] / 2).astype(int)):
            image[y, x] = 100 + 50 * n
        scales = {"tissue_hires_scalef": 0.5, "spot_diameter_fullres": 5.0}
        part.uns["spatial"] = {"library": {"images": {"hires": image}, "scalefactors": scales}}
        slices[name] = part
    return io.combine(slices)


def move(warped):
    controls = np.random.default_rng(0).normal(0, 0.08, (2, 8, 8))
    warps = (Warp(np.diag([1 / 40, 1 / 40, 1]), controls),) if warped else ()
    return Transform(Transform.similarity(3 * rotation(2, mirror=True), np.array([1e4, -50])).matrix, warps)


@pytest.mark.slow
def test_saved_results_open_in_scanpy_and_squidpy(tmp_path, adata):
    import scanpy

    adata.obsm["spatial_3d"] = np.column_stack([adata.obsm["spatial"], adata.obs["slice"].cat.codes * 10])
    adata.obs["note"] = ["<b>", None, "{x}"] * 4
    adata.obsp["alignment"] = sparse.eye(12, k=4, format="csr")
    adata.raw = adata.copy()
    io.save(adata, tmp_path / "new/results.h5ad")
    assert "format_version" not in adata.uns["stkit"]
    for read in (io.load, scanpy.read_h5ad):
        back = read(tmp_path / "new/results.h5ad")
        assert back.uns["stkit"]["format_version"] == io.FORMAT_VERSION
        assert list(back.obs["slice"].cat.categories) == list(back.uns["stkit"]["genes"]["slice"]) == NAMES
        assert (back.X != adata.X).nnz == (back.obsp["alignment"] != adata.obsp["alignment"]).nnz == 0
        assert back.raw.shape == adata.shape
        for name in NAMES:
            assert_array_equal(io.tissue_image(back, name)[0], io.tissue_image(adata, name)[0])
    again = io.read_slices(tmp_path / "new/results.h5ad")
    assert_array_equal(io.tissue_image(again, "a/b")[0], io.tissue_image(adata, "a/b")[0])
    squidpy = pytest.importorskip("squidpy")
    squidpy.gr.spatial_neighbors_knn(back, spatial_key="spatial_3d", n_neighs=2)
    assert_array_equal(back.obsp["spatial_connectivities"][0].indices, [4, 8])
    assert np.isfinite(squidpy.gr.spatial_autocorr(back, copy=True)["I"]).all()


def test_a_slice_never_shows_anothers_image(adata, make_slice):
    both = io.combine({"A": adata[:4], "B": make_slice()})
    assert io.tissue_image(both, "A") is not None
    assert io.tissue_image(both, "B") is None
    assert io.tissue_image(io.combine({"C": both[4:]}), "C") is None


def test_a_newer_format_is_refused(tmp_path, adata):
    io.save(adata, tmp_path / "a.h5ad")
    with h5py.File(tmp_path / "a.h5ad", "r+") as file:
        file["uns/stkit/format_version"][()] = 99
    for read in (io.load, io.read_slices):
        with pytest.raises(InputError, match=r"a\.h5ad has format version 99.*Upgrade"):
            read(tmp_path / "a.h5ad")


def test_a_failed_write_keeps_the_old_file(tmp_path, write):
    path = write("a.txt", "old")
    with pytest.raises(KeyboardInterrupt), io.atomic(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


@pytest.mark.skipif(sys.platform == "win32", reason="needs a cap on file size")
@pytest.mark.slow
def test_running_out_of_room(tmp_path, write):
    code = """
import resource, sys, anndata, numpy, stkit.io
adata = anndata.AnnData(numpy.ones((1000, 10)), obs={"text": list(map(str, range(1000)))})
for cap in range(100, 150_000, 5_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (cap, resource.RLIM_INFINITY))
    try:
        stkit.io.save(adata, sys.argv[1])
    except stkit.InputError as error:
        print(error)
"""
    path = write("a.h5ad", "old")
    # HDF5 reads back where it puts text. Scrambled memory makes it crash if that read comes up short.
    scrambled = os.environ | {"MALLOC_PERTURB_": "165"}
    done = subprocess.run(
        [sys.executable, "-B", "-c", code, path], capture_output=True, text=True, env=scrambled
    )
    assert (done.returncode, done.stderr, done.stdout.count(f"Cannot write {path}")) == (0, "", 30)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    text = ["=A1", "+1", "-x", "@me", " =A1", "a=b"]
    frame = pd.DataFrame({"=h": pd.Categorical(text), "n": -1.5, "mixed": [-2, "-cmd", None, 1, 2, 3]})
    io.write_csv(frame, tmp_path / "a.csv")
    lines = (tmp_path / "a.csv").read_text().splitlines()
    assert lines[:4] == ["'=h,n,mixed", "'=A1,-1.5,-2", "'+1,-1.5,'-cmd", "'-x,-1.5,"]
    assert lines[4:] == ["'@me,-1.5,1", "' =A1,-1.5,2", "a=b,-1.5,3"]
    assert list(frame["=h"]) == text


def test_csv_export(tmp_path, adata):
    adata.obsm["spatial_aligned"] = -adata.obsm["spatial"]
    adata.obs["domain"] = pd.Categorical(["1", "2"] * 6)
    adata.obsp["alignment"] = sparse.csr_matrix(([0.25], ([1], [6])), shape=(12, 12))
    paths = io.export_csv(adata, tmp_path)
    assert sorted(paths) == sorted(tmp_path.rglob("*.csv"))
    assert_allclose(
        pd.read_csv(tmp_path / "coordinates.csv")[["x_aligned", "y_aligned"]], -adata.obsm["spatial"]
    )
    assert (tmp_path / "matches.csv").read_text().splitlines()[1:] == ["a/b,s1,'=1+1,s2,0.25"]
    assert len(pd.read_csv(tmp_path / "domains.csv")) == 12
    assert (tmp_path / "loupe/1_a_b.csv").read_text() == "Barcode,domain\ns0,1\ns1,2\ns2,1\ns3,2\n"
    adata.obs["donor"], adata.obs["domain_confidence"], adata.obs["domain_edited"] = "p", 0.5, "=WM"
    io.export_csv(adata, tmp_path)
    assert (tmp_path / "domains.csv").read_text().splitlines()[1] == "a/b,s0,1,'=WM,0.5,p"
    assert (tmp_path / "loupe/1_a_b.csv").read_text().splitlines()[1] == "s0,1,'=WM"


@pytest.mark.parametrize("warped", [False, True])
def test_a_bright_pixel_stays_under_its_spot(adata, warped):
    transform = move(warped)
    image = io.warp_image(adata, "a/b", transform)
    grey = image.pixels[..., 0].astype(float)
    for n, (x, y) in enumerate((transform.apply(SPOTS) - image.origin) * image.scale):
        rows, columns = np.mgrid[round(y) - 3 : round(y) + 4, round(x) - 3 : round(x) + 4]
        light = grey[rows, columns]
        assert_allclose([np.average(axis, weights=light) for axis in (columns, rows)], [x, y], atol=0.2)
        assert light.sum() == pytest.approx(100 + 50 * n, rel=0.25)


@pytest.mark.slow
def test_images_follow_a_real_alignment(tmp_path):
    adata = datasets.layered_tissue(n_slices=2, n_spots=300, n_genes=60, bend=0.05)
    name = adata.obs["slice"].cat.categories[1]
    rows = np.flatnonzero(adata.obs["slice"] == name)
    adata.obsm["spatial"][rows] -= adata.obsm["spatial"][rows].min(axis=0)
    scale, image = 200 / adata.obsm["spatial"][rows].max(), np.zeros((201, 201), np.uint8)
    image[tuple((adata.obsm["spatial"][rows[99]] * scale).round().astype(int)[::-1])] = 255
    adata.uns["spatial"] = {
        name: {"images": {"hires": image}, "scalefactors": {"tissue_hires_scalef": scale}}
    }
    tl.align(adata)
    io.save(adata, tmp_path / "a.h5ad")
    adata = io.load(tmp_path / "a.h5ad")
    moved = io.warp_image(adata, name, tl.transforms(adata)[name])
    brightest = np.unravel_index(moved.pixels.argmax(), moved.pixels.shape)[::-1]
    assert_allclose(
        brightest, (adata.obsm["spatial_aligned"][rows[99]] - moved.origin) * moved.scale, atol=1.5
    )


@pytest.mark.parametrize("warped", [False, True])
@pytest.mark.slow
def test_spatialdata_round_trip(tmp_path, adata, warped):
    spatialdata = pytest.importorskip("spatialdata")
    transform, kind = move(warped), "1_a_b_warped" if warped else "1_a_b"
    io.to_spatialdata(adata, dict.fromkeys(NAMES, transform)).write(tmp_path / "a.zarr")
    data = spatialdata.read_zarr(tmp_path / "a.zarr")
    aligned = spatialdata.get_centroids(data[f"{kind}_spots"], "aligned").compute().to_numpy()
    assert_allclose(aligned, transform.apply(SPOTS))
    image = data[f"{kind}_image"]
    matrix = spatialdata.transformations.get_transformation(image, "aligned").to_affine_matrix(
        ("x", "y"), ("x", "y")
    )
    columns, rows = Transform(matrix).inverse().apply(aligned).astype(int).T
    assert (image.to_numpy()[0, rows, columns] > 20).all()
    back = io.read_slices(tmp_path / "a.zarr")
    assert list(back.obs["slice"].cat.categories) == NAMES
    assert (back.X != adata.X).nnz == 0


@pytest.mark.slow
def test_spatialdata_tables_without_positions(tmp_path, make_slice):
    spatialdata = pytest.importorskip("spatialdata")
    table, models = make_slice(4), spatialdata.models
    del table.obsm["spatial"]
    table.obs["region"], table.obs["id"] = pd.Categorical(["cells"] * 4), [3, 2, 1, 0]
    shapes = {"cells": models.ShapesModel.parse(SPOTS, geometry=0, radius=1)}
    table = models.TableModel.parse(table, "cells", "region", "id")
    spatialdata.SpatialData(shapes=shapes, tables={"counts": table}).write(tmp_path / "a.zarr")
    assert_allclose(io.read_slice(tmp_path / "a.zarr").obsm["spatial"], SPOTS[::-1])
