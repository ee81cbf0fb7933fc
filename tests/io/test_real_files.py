"""Every spot of the real samples, against the raw files as pandas, h5py and scipy read them."""

import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.io import mmread

from stkit import io

HD = "binned_outputs/square_{:03}um"


def assert_tables(adata, counts, xy):
    assert_array_equal(adata.to_df(), counts.loc[adata.obs_names, adata.var_names])
    assert_allclose(adata.obsm["spatial"], xy.loc[adata.obs_names])


@pytest.mark.parametrize(
    ("name", "inner", "bin_size", "shape"),
    [
        ("visium_v3_cytassist_full", "", None, (2898, 19465)),
        ("visium_v1_h5_scanpy", "", None, (100, 100)),
        ("visium_v1_mtx_h5_visiumio", "outs", None, (22, 49)),
        ("visium_v2_mtx_sfe", "outs", None, (12, 5)),
        ("visium_hd_visiumio", HD.format(2), None, (10, 10)),
        ("visium_hd_seurat", HD.format(8), None, (2695, 100)),
        ("visium_hd_seurat", HD.format(16), 16, (642, 100)),
        ("xenium_sfe", "", None, (526, 27)),
    ],
)
def test_10x(data_dir, name, inner, bin_size, shape):
    adata, folder = (
        io.read_slice(data_dir / "vendor" / name, bin_size=bin_size),
        data_dir / "vendor" / name / inner,
    )
    assert adata.shape == shape
    if h5 := next(folder.glob("*.h5"), None):
        with h5py.File(h5) as file:
            group = file["matrix"]
            values = sparse.csc_matrix(
                tuple(group[k][:] for k in ("data", "indices", "indptr")), group["shape"][:]
            )
            spots, genes = (pd.Index(group[key].asstr()[:]) for key in ("barcodes", "features/id"))
    else:
        values = mmread(next(folder.glob("*/matrix.mtx*"))).tocsc()
        lists = (next(folder.glob(f"*/{key}.tsv*")) for key in ("barcodes", "features"))
        spots, genes = (pd.Index(pd.read_table(path, header=None)[0]) for path in lists)
    expected = values[:, spots.get_indexer(adata.obs_names)][genes.get_indexer(adata.var["gene_ids"])].T
    assert (adata.X - expected).count_nonzero() == 0
    if name.startswith("xenium"):
        xy = pd.read_csv(folder / "cells.csv.gz", index_col=0)[["x_centroid", "y_centroid"]]
    elif (path := next(folder.glob("spatial/tissue_positions*"))).suffix == ".parquet":
        xy = pd.read_parquet(path).set_index("barcode")[["pxl_col_in_fullres", "pxl_row_in_fullres"]]
    else:
        xy = pd.read_csv(path, header=None, index_col=0)[[5, 4]]
    assert_allclose(adata.obsm["spatial"], xy.loc[adata.obs_names].astype(float))
    lost = adata.uns["stkit"]["inputs"]["without_position"].item()
    assert lost == (~spots.isin(xy.index)).sum()


def test_merscope(data_dir):
    folder = data_dir / "vendor/merscope_sfe"
    counts, cells = (
        pd.read_csv(folder / f"cell_{n}.csv", dtype={0: str}, index_col=0) for n in ("by_gene", "metadata")
    )
    adata = io.read_slice(folder)
    assert adata.shape == (1058, 49)
    assert_tables(adata, counts.rename(index=str), cells.rename(index=str)[["center_x", "center_y"]])


def test_cosmx(data_dir):
    folder = data_dir / "vendor/cosmx_sfe"
    counts, cells = (pd.read_csv(next(folder.glob(f"*{name}_file.csv"))) for name in ("exprMat", "metadata"))
    for table in (counts, cells):
        table.index = [f"{cell}_{fov}" for cell, fov in zip(table["cell_ID"], table["fov"], strict=True)]
    adata = io.read_slice(folder)
    assert adata.shape == (27, 950)
    assert_tables(adata, counts, cells[["CenterX_global_px", "CenterY_global_px"]] * [1, -1])


def test_slide_seq(data_dir):
    folder = data_dir / "vendor/slideseq_spacexr"
    counts, xy = (
        pd.read_csv(folder / f"{name}ForR.csv", index_col=0) for name in ("MappedDGE", "BeadLocations")
    )
    adata = io.read_slice(folder)
    assert adata.shape == counts.T.shape
    assert_tables(adata, counts.T, xy)


def test_stereo_seq(data_dir):
    folder = data_dir / "vendor/stereoseq_gem_spateo"
    records = pd.read_table(next(folder.iterdir()))
    corners = records[["x", "y"]] // 20 * 20
    records["bin"] = corners["x"].astype(str) + "_" + corners["y"].astype(str)
    counts = records.groupby(["bin", "geneID"])["MIDCounts"].sum().unstack(fill_value=0)
    adata = io.read_slice(folder, bin_size=20)
    assert adata.shape == counts.shape
    assert_tables(adata, counts, corners.groupby(records["bin"]).first() + 9.5)


def test_legacy_tables(data_dir):
    path = data_dir / "stahl_breast/slice1.csv"
    counts, xy = pd.read_csv(path, index_col=0), np.loadtxt(path.with_name("slice1_coor.csv"), delimiter=",")
    adata = io.read_slice(path)
    assert adata.shape == counts.shape
    assert_tables(adata, counts, pd.DataFrame(xy, counts.index))

    folder = data_dir / "her2"
    adata = io.read_slice(folder / "A1.tsv.gz", labels=folder / "A1_labeled_coordinates.tsv")
    spots, labels = (
        pd.read_table(folder / f"A1_{name}.tsv") for name in ("selection", "labeled_coordinates")
    )
    spots.index = spots["x"].astype(str) + "x" + spots["y"].astype(str)
    assert adata.n_obs == 346
    assert_tables(adata, pd.read_table(folder / "A1.tsv.gz", index_col=0), spots[["new_x", "new_y"]])
    distances = np.linalg.norm(adata.obsm["spatial"][:, None] - labels[["x", "y"]].to_numpy(), axis=2)
    assert list(adata.obs["label"]) == list(labels["label"].iloc[distances.argmin(axis=1)])
