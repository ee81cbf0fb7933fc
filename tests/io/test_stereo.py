"""GEM and GEF files, written as SAW's manual lays them out."""

import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stkit import InputError, io

RNG = np.random.default_rng(0)
RECORDS = pd.DataFrame({"gene": np.sort(RNG.integers(3, size=200)), "count": RNG.integers(1, 5, 200)})
RECORDS[["x", "y"]] = RNG.integers(1000, 1200, (200, 2))
RECORDS["cell"] = (RECORDS["x"] - 1000) // 100 * 2 + (RECORDS["y"] - 1000) // 100
GENES = np.rec.fromarrays([[b"E0", b"E1", b"E2"], [b"A", b"B", b"C"]], names="geneID,geneName")


def gem(header="", records=RECORDS, cells=False):
    table = records.assign(gene=np.array(list("ABC"))[records["gene"]])[["gene", "x", "y", "count", "cell"]]
    table.columns = ["geneID", "x", "y", "MIDCount", "CellID"]
    return header + table.iloc[:, : 4 + cells].to_csv(sep="\t", index=False)


def summed(*groups):
    return RECORDS.pivot_table("count", list(groups), "gene", "sum", fill_value=0)


def test_a_saw_folder_of_gef_files(tmp_path):
    (folder := tmp_path / "outs/feature_expression").mkdir(parents=True)
    sizes = np.bincount(RECORDS["gene"])
    with h5py.File(folder / "C01.tissue.gef", "w") as file:
        file["geneExp/bin1/expression"] = RECORDS[["x", "y", "count"]].to_records(index=False)
        file["geneExp/bin1/expression"].attrs["resolution"] = [715]
        columns = [GENES["geneID"], GENES["geneName"], np.cumsum(sizes) - sizes, sizes]
        file["geneExp/bin1/gene"] = np.rec.fromarrays(columns, names="geneID,geneName,offset,count")
    by_cell = summed("cell")
    with h5py.File(folder / "C01.cellbin.gef", "w") as file:
        columns = [np.arange(4), [1, 2, 3, 4], [5, 6, 7, 8], np.arange(4) * 3, [3] * 4]
        file["cellBin/cell"] = np.rec.fromarrays(columns, names="id,x,y,offset,geneCount")
        file["cellBin/cellExp"] = np.rec.fromarrays(
            [[0, 1, 2] * 4, by_cell.to_numpy().ravel()], names="geneID,count"
        )
        file["cellBin/gene"], file.attrs["resolution"] = GENES, [500]
    (folder / "C01.raw.gef").write_bytes(b"not read")
    bins, truth = io.read_slice(tmp_path), summed(RECORDS["x"] // 50, RECORDS["y"] // 50)
    assert_array_equal(bins.X.toarray(), truth)
    assert_allclose(bins.obsm["spatial"], truth.index.to_frame() * 50 + 24.5)
    assert bins.var["gene_ids"].to_dict() == {"A": "E0", "B": "E1", "C": "E2"}
    cells = io.read_slice(folder / "C01.cellbin.gef")
    assert_array_equal(cells.X.toarray(), by_cell)
    assert_array_equal(cells.obsm["spatial"], [[1, 5], [2, 6], [3, 7], [4, 8]])
    assert [part.obs["um_per_unit"].iloc[0] for part in (bins, cells)] == [0.715, 0.5]


@pytest.mark.parametrize(
    ("name", "chip", "pitch"),
    [
        ("a", "DP8400015286BL_B5", 0.715),
        ("a", "DP800000000", 0.85),
        ("a", "CL100000000", 0.9),
        ("a", "C03427A1", 0.5),
        ("GSM1_FP100000123TL_A1", "", 0.6),
        ("S1_V3", "", 0.5),
    ],
)
def test_pitch_follows_the_chip(write, name, chip, pitch):
    adata = io.read_slice(write(f"{name}.gem", gem(f"#Stereo-seqChip={chip}\n")))
    assert adata.obs["um_per_unit"].iloc[0] == pitch


def test_cell_0_is_a_cell(write):
    adata = io.read_slice(write("a.gem", gem(cells=True)))
    assert_array_equal(adata[list("0123")].X.toarray(), summed("cell"))


@pytest.mark.parametrize("header", ["#BinSize=20\n", ""])
def test_bins_are_whole_multiples_of_the_files(write, header):
    path = write("a.gem", gem(header, RECORDS.assign(x=RECORDS["x"] // 20 * 20, y=RECORDS["y"] // 20 * 20)))
    for given, size in ((None, 20), (40, 40)):
        assert_array_equal(
            io.read_slice(path, bin_size=given).X.toarray(),
            summed(RECORDS["x"] // size, RECORDS["y"] // size),
        )
    with pytest.raises(InputError, match="multiple of 20"):
        io.read_slice(path, bin_size=50)
