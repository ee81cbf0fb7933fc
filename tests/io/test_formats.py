import json
import re
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stkit import InputError, io

MTX = "%%MatrixMarket matrix coordinate integer general\n"


def assert_slice(adata, counts, xy):
    assert_array_equal(adata.X.toarray(), counts)
    assert_allclose(adata.obsm["spatial"], xy)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"header": False},
        {"positions": "tissue_positions_list.csv"},
        {"positions": "tissue_positions_list.csv", "header": False, "image": False},
        {"prefix": "outs/", "counts": "filtered_feature_bc_matrix/", "gz": ".gz"},
        {"prefix": "outs/", "counts": "raw_feature_bc_matrix/"},
        {"counts": "raw_feature_bc_matrix.h5"},
        {"prefix": "GSM1_A1_", "spatial": "", "gz": ".gz"},
        {"prefix": "GSM1_A1.", "spatial": "", "counts": "", "gz": ".gz", "header": False},
        {"prefix": "GSM1_A1_", "counts": "filtered_feature_bc_matrix/"},
        {"counts": "V1_Brain_filtered_feature_bc_matrix.h5"},
        {"prefix": "outs/binned_outputs/square_016um/"},
    ],
    ids=str,
)
def test_visium_layouts(tmp_path, visium, layout):
    counts, xy = visium(**layout)
    adata = io.read_slice(tmp_path)
    assert_slice(adata, counts, xy)
    assert list(adata.var_names) == ["MARCH1", "NA", "TBCE", "TBCE-1"]
    assert_allclose(adata.obs["um_per_unit"], 0.5, rtol=2e-3)
    image = io.tissue_image(adata)
    assert (image and (image[0].shape, image[1])) == (
        ((20, 30, 3), 0.01) if layout.get("image", True) else None
    )


def test_filtered_counts_win_over_raw(tmp_path, visium):
    visium(counts="raw_feature_bc_matrix.h5", seed=1)
    truth = visium(counts="filtered_feature_bc_matrix/")
    assert_slice(io.read_slice(tmp_path), *truth)


def test_geo_samples_in_one_folder_never_borrow_files(tmp_path, visium):
    truth = {name: visium(prefix=f"{name}_", spatial="", seed=len(name)) for name in ("GSM1_A1", "GSM2_A10")}
    paths = [tmp_path / f"{name}_filtered_feature_bc_matrix.h5" for name in truth]
    adata = io.read_slices(paths)
    for name, expected in truth.items():
        assert_slice(adata[adata.obs["slice"] == name], *expected)
    with pytest.raises(InputError, match="several samples"):
        io.read_slice(tmp_path)
    (tmp_path / "GSM1_A1_tissue_positions.csv").unlink()
    with pytest.raises(InputError, match="no table of positions"):
        io.read_slice(paths[0])


def test_visium_hd_bin_sizes(tmp_path, visium):
    truth = {size: visium(prefix=f"binned_outputs/square_{size:03}um/", seed=size) for size in (2, 8, 16)}
    assert_slice(io.read_slice(tmp_path), *truth[8])
    assert_slice(io.read_slice(tmp_path, bin_size=16), *truth[16])
    with pytest.raises(InputError, match=r"\[2, 8, 16\]"):
        io.read_slice(tmp_path, bin_size=32)


@pytest.mark.parametrize("cells", [[1, 2], [b"aa-1", b"ab-1"]])
def test_xenium_with_its_image(tmp_path, write, cells):
    tifffile = pytest.importorskip("tifffile")
    pytest.importorskip("imagecodecs")
    names = [cell.decode() if isinstance(cell, bytes) else str(cell) for cell in cells]
    write("cell_feature_matrix/barcodes.tsv.gz", "\n".join(names))
    write("cell_feature_matrix/features.tsv.gz", "E1\tA\tGene Expression\nN\tN\tNegative Control Probe\n")
    matrix = "%%MatrixMarket matrix coordinate integer general\n2 2 2\n1 2 5\n2 1 1\n"
    write("cell_feature_matrix/matrix.mtx.gz", matrix)
    table = pd.DataFrame({"cell_id": cells[::-1], "x_centroid": [900.0, 3], "y_centroid": [10.0, 4]})
    table.to_parquet(tmp_path / "cells.parquet")
    full = np.zeros((100, 5000), np.uint16)
    full[40, 3600] = 9
    (tmp_path / "morphology_focus").mkdir()
    with tifffile.TiffWriter(tmp_path / "morphology_focus/morphology_focus_0000.ome.tif") as file:
        file.write(full, subifds=1, compression="jpeg2000", metadata={"PhysicalSizeX": 0.25})
        file.write(full[::2, ::2], subfiletype=1, compression="jpeg2000")
    adata = io.read_slice(tmp_path)
    assert_slice(adata, [[0], [5]], [[3, 4], [900, 10]])
    image, scale = io.tissue_image(adata)
    assert (image.shape, image[round(10 * scale), round(900 * scale)]) == ((50, 2500), 9)
    assert adata.obs["um_per_unit"].iloc[0] == 1


@pytest.mark.parametrize("ids", [["112824700230101249", "112824700230101252"], ["0", "1"]])
@pytest.mark.parametrize("heading", ["", "EntityID"])
def test_merscope(tmp_path, write, ids, heading):
    write("r0_cell_by_gene_S1.csv", f"cell,A,Blank-1,B\n{ids[0]},1.0,9,0\n{ids[1]},0,9,2\n")
    header = f"{heading},fov,volume,center_x,center_y,min_x,max_x,min_y,max_y\n"
    write("r0_cell_metadata_S1.csv", f"{header}{ids[1]},,5,3,4,0,0,0,0\n{ids[0]},,5,1,2,0,0,0,0\n")
    adata = io.read_slice(tmp_path)
    assert_slice(adata, [[1, 0], [0, 2]], [[1, 2], [3, 4]])
    assert (list(adata.obs_names), adata.obs["um_per_unit"].iloc[0]) == (ids, 1)


def test_samples_told_apart_by_a_suffix(tmp_path, write):
    for n in (1, 2):
        write(f"cell_by_gene_S{n}.csv", "cell,A\n0,1\n")
        write(f"cell_metadata_S{n}.csv", f",center_x,center_y\n0,{n},9\n")
    adata = io.read_slices(sorted(tmp_path.glob("cell_by_gene*")))
    assert list(adata.obs["slice"]) == ["S1", "S2"]
    assert_slice(adata, [[1], [1]], [[1, 9], [2, 9]])


def test_cosmx_fields_of_view(tmp_path, write):
    counts = "fov,cell_ID,cell,A,Negative1,SystemControl2,B\n1,0,c0,9,9,9,9\n1,1,c1,1,9,9,0\n2,1,c2,0,9,9,2\n"
    write("S_exprMat_file.csv.gz", counts)
    header = "cell_id,fov,cell_ID,Area,Area.um2,CenterX_local_px,CenterY_local_px,"
    rows = (
        "CenterX_global_px,CenterY_global_px\nc_1_2_1,2,1,100,1.44,5,5,4005,5\nc_1_1_1,1,1,200,2.88,5,5,5,5\n"
    )
    write("S_metadata_file.csv.gz", header + rows)
    write("S_fov_positions_file.csv", "fov,x_global_px,y_global_px\n1,0,0\n")
    adata = io.read_slice(tmp_path)
    assert_slice(adata, [[1, 0], [0, 2]], [[5, -5], [4005, -5]])
    assert_allclose(adata.obs["um_per_unit"], 0.12)
    assert adata.uns["stkit"]["inputs"]["without_position"].item() == 0


@pytest.mark.parametrize("name", ["outs/feature_expression/A.tissue.gem.gz", "A.gem", "A_bin1.tsv"])
def test_gem_bins(tmp_path, write, name):
    header = "#FileFormat=GEMv0.2\n#BinSize=1\ngeneID\tgeneName\tx\ty\tMIDCount\tExonCount\n"
    write(name, header + "E1\tNA\t0\t9\t1\t0\nE1\tNA\t9\t0\t2\t0\nE2\tB\t10\t25\t4\t0\n")
    adata = io.read_slice(tmp_path, bin_size=10)
    assert_slice(adata, [[3, 0], [0, 4]], [[4.5, 4.5], [14.5, 24.5]])
    assert (list(adata.var_names), list(adata.var["gene_ids"])) == (["NA", "B"], ["E1", "E2"])
    assert io.read_slice(tmp_path).shape == (1, 2)


def test_gem_cells_and_given_bins(write):
    rows = "A\t0\t0\t1\t7\nA\t2\t4\t2\t7\nA\t9\t9\t5\t0\nA\t90\t9\t5\t0\n"
    assert_slice(io.read_slice(write("c.gem", "geneID\tx\ty\tUMICount\tCellID\n" + rows)), [[3]], [[1, 2]])
    for step in (1, 20):
        binned = write("b.gem", f"#BinSize=20\ngeneID\tx\ty\tMIDCount\nA\t0\t0\t1\nA\t{step}\t0\t2\n")
        assert_slice(io.read_slice(binned), [[1], [2]], [[9.5, 9.5], [29.5, 9.5]])


def test_slide_seq(tmp_path, write):
    write("Puck_1.digital_expression.txt.gz", "GENE\tAAA\tCCC\tGGG\ny\t1\t0\t3\nrow\t0\t2\t0\n")
    write("Puck_1_bead_locations.csv", "NAME,X,Y\nTYPE,numeric,numeric\nGGG,5,6\nAAA,1,2\nCCC,3,4\n")
    assert_slice(io.read_slice(tmp_path), [[1, 0], [0, 2], [3, 0]], [[1, 2], [3, 4], [5, 6]])


@pytest.mark.parametrize("column", ["slice", "library_id"])
@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.slow
def test_several_slices_in_one_store(tmp_path, make_slice, suffix, column):
    whole, path = make_slice(), tmp_path / f"all.{suffix}"
    whole.obs[column] = pd.Categorical(["s2", "007", "s10"] * 4, ["s2", "s10", "007"])
    getattr(whole, f"write_{suffix}")(path)
    adata = io.read_slices([path])
    assert list(adata.obs["slice"].cat.categories) == ["s2", "s10", "007"]
    assert_slice(adata[whole.obs_names], whole.X.toarray(), whole.obsm["spatial"])
    assert_slice(io.sources(path)[2].read(), whole.X[1::3].toarray(), whole.obsm["spatial"][1::3])
    with pytest.raises(InputError, match="holds 3 slices"):
        io.read_slice(path)
    assert len(io.sources(path, slice_key="slice")) == (3 if column == "slice" else 1)
    with pytest.raises(InputError, match="has no 'section'"):
        io.sources(path, slice_key="section")


@pytest.mark.parametrize("place", ["obs", "X_spatial", "spatial_fov", "global"])
def test_positions_of_other_programs(tmp_path, make_slice, place):
    adata = make_slice()
    xy = adata.obsm.pop("spatial")
    if place == "obs":
        adata.obs[["x", "y"]] = xy
    else:
        adata.obs["fov"] = (xy[:, 0] // 10).astype(int)
        adata.obsm.update({place: xy} | ({} if place == "X_spatial" else {"spatial": xy % 10}))
    adata.write_h5ad(tmp_path / "a.h5ad")
    assert_allclose(io.read_slice(tmp_path / "a.h5ad").obsm["spatial"], xy)


@pytest.mark.slow
def test_h5ad_needs_no_heavy_imports(tmp_path, make_slice):
    make_slice().write_h5ad(tmp_path / "a.h5ad")
    code = "import sys, stkit; stkit.io.read_slices(sys.argv[1:]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path / "a.h5ad"], text=True).split()
    assert "anndata" in modules
    assert not {"numba", "scanpy", "squidpy", "torch"} & set(modules)


@pytest.mark.parametrize("damage", ["empty", "truncated", "text", "binary"])
@pytest.mark.slow
def test_each_damaged_file_is_named(tmp_path, visium, write, make_slice, damage):
    visium(prefix="h5/")
    visium(prefix="mtx/", counts="filtered_feature_bc_matrix/", gz=".gz")
    make_slice().write_h5ad(write("h5ad/a.h5ad", ""))
    write("gem/a.gem.gz", "geneID\tx\ty\tMIDCount\n" + "A\t1\t2\t3\n" * 99)
    write("table/a.csv", ",A,B,C\n1x1,100,200,300\n1x2,100,200,300\n")
    write("parquet/a.csv", ",A\ns,1\n")
    pd.DataFrame({"barcode": ["s"], "x": 1, "y": 2}).to_parquet(tmp_path / "parquet/a_positions.parquet")
    for file in [path for path in tmp_path.rglob("*") if path.is_file()]:
        whole, folder = file.read_bytes(), tmp_path / file.relative_to(tmp_path).parts[0]
        io.read_slice(folder)
        damaged = {
            "empty": b"",
            "truncated": whole[: len(whole) * 2 // 5],
            "text": b"<html>\nNot found\n</html>",
        }
        file.write_bytes(damaged.get(damage, bytes(range(256))))
        with pytest.raises(InputError, match=re.escape(file.name)) as caught:
            io.read_slice(folder)
        assert "\n" not in str(caught.value)
        file.write_bytes(whole)


def test_wrong_kinds_of_path(tmp_path, write):
    (tmp_path / "folder").mkdir()
    causes = {tmp_path / "gone.h5ad": "does not exist", tmp_path / "folder": "no count file"}
    for path, cause in (causes | {write("a.xls", "PK"): "CSV UTF-8"}).items():
        with pytest.raises(InputError, match=f"{path.name}.*{cause}"):
            io.read_slice(path)


def test_segmented_cells_lie_at_their_outlines_centroids(tmp_path, write):
    folder = "outs/segmented_outputs/"
    write(folder + "filtered_feature_cell_matrix/barcodes.tsv", "cellid_000000002-1\ncellid_000000010-1\n")
    write(folder + "filtered_feature_cell_matrix/features.tsv", "E1\tA\tGene Expression\n")
    write(folder + "filtered_feature_cell_matrix/matrix.mtx", MTX + "1 2 1\n1 2 5\n")
    write(folder + "spatial/scalefactors_json.json", '{"microns_per_pixel": 0.27}')
    triangle = np.array([[0, 0], [1, 0], [2, 0], [9, 0], [0, 6], [0, 0]])
    cells = [
        {
            "properties": {"cell_id": n},
            "geometry": {"type": "Polygon", "coordinates": [(triangle + n).tolist()]},
        }
        for n in (10, 2, 3)
    ]
    for name in ("cell", "graphclust_annotated_cell"):
        write(f"{folder}{name}_segmentations.geojson", json.dumps({"features": cells}))
    adata = io.read_slice(tmp_path)
    assert_slice(adata, [[0], [5]], [[5, 4], [13, 12]])
    assert adata.obs["um_per_unit"].iloc[0] == 0.27


@pytest.mark.parametrize("entries", ["2 3 1\n1 3 5\n", "3 2 1\n3 1 5\n"])
@pytest.mark.parametrize("lists", [("a\nb\nc\n", "G\nH\n"), (",x\n1,a\n2,b\n3,c\n", "gene\nG\nH\n")])
def test_an_mtx_either_way_round(tmp_path, write, entries, lists):
    write("counts.mtx", MTX + entries)
    write("barcodes.csv", lists[0])
    write("genes.csv", lists[1])
    write("spots.csv", "name,x,y\nc,5,6\nb,3,4\na,1,2\n")
    adata = io.read_slice(tmp_path)
    assert_slice(adata, [[0, 0], [0, 0], [5, 0]], [[1, 2], [3, 4], [5, 6]])
    assert list(adata.var_names) == ["G", "H"]


def test_loom(tmp_path):
    with h5py.File(tmp_path / "a.loom", "w") as file:
        file["matrix"], file["row_attrs/Gene"] = [[1, 0, 2], [0, 3, 0]], [b"A", b"B"]
        file["col_attrs/CellID"], file["col_attrs/X"], file["col_attrs/Y"] = (
            [b"p", b"q", b"r"],
            [1, 3, 5],
            [2, 4, 6],
        )
    adata = io.read_slice(tmp_path)
    assert_slice(adata, [[1, 0], [0, 3], [2, 0]], [[1, 2], [3, 4], [5, 6]])
    assert (list(adata.obs_names), list(adata.var_names)) == (list("pqr"), ["A", "B"])


def test_loom_as_its_specification_allows(tmp_path, write):
    counts = np.array([[1, 0, 2], [0, 3, 0]])
    with h5py.File(tmp_path / "a.loom", "w") as file:
        file["matrix"], file["layers/counts"] = np.float16(counts - 1.5), counts
        file["row_attrs/Name"], file["col_attrs/CellID"] = np.array([b"A", b"TNF&#945;"]), [7, 8, 9]
        file["col_attrs/Spatial"] = [[1, 2], [3, 4], [5, 6]]
    adata = io.read_slice(write("a.loom.gz", (tmp_path / "a.loom").read_bytes()))
    assert_slice(adata, counts.T, [[1, 2], [3, 4], [5, 6]])
    assert (list(adata.obs_names), list(adata.var_names)) == (list("789"), ["A", "TNFα"])


def test_a_gzipped_h5ad(tmp_path, write, make_slice):
    (adata := make_slice()).write_h5ad(tmp_path / "a.h5ad")
    back = io.read_slices(write("a.h5ad.gz", (tmp_path / "a.h5ad").read_bytes()))
    assert_slice(back, adata.X.toarray(), adata.obsm["spatial"])


def test_a_whole_file_is_not_called_truncated(tmp_path, write):
    write("a_positions.csv", "barcode,x,y\ns,1,2\n")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["something"] = [1]
    for path in (tmp_path / "a.h5", write("b.csv", ",A\n1x1,1,2\n1x2,1\n")):
        with pytest.raises(InputError, match=path.name) as caught:
            io.read_slice(path)
        assert "truncated" not in str(caught.value).replace(str(tmp_path), "")
