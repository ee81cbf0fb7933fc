import hashlib
import pickle
import time

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from stkit import InputError, io, pp

TABLE = ",A,B\n1x1,1,2\n1x2,3,4\n"


def test_default_names(tmp_path, write, visium):
    visium(prefix="a/outs/")
    visium(prefix="GSM1_B_", spatial="")
    paths = [tmp_path / "a/outs", tmp_path / "GSM1_B_filtered_feature_bc_matrix.h5"]
    paths += [
        write(name, TABLE) for name in ("007.csv", "b+0.21.tsv.gz", "p/s.csv", "q/s.csv", "r/counts.csv")
    ]
    names = [source.name for source in io.sources([*paths, paths[2]])]
    assert names == ["a", "GSM1_B", "007_3", "b+0.21", "p_s", "q_s", "r", "007_8"]


def test_options_and_record(write):
    paths = [write("s10.csv", TABLE), write("s2.csv", ",B,C\n5x5,7,8\n")]
    adata = io.read_slices(paths, z=[0, 10], um_per_unit=200, min_slices=1)
    assert adata.to_df().to_dict("list") == {"A": [1, 3, 0], "B": [2, 4, 7], "C": [0, 0, 8]}
    assert list(adata.obs["slice"].cat.categories) == ["s10", "s2"]
    assert (list(adata.obs["slice_z"]), set(adata.obs["um_per_unit"])) == ([0, 0, 10], {200})
    record = adata.uns["stkit"]
    assert record["inputs"].iloc[0].tolist() == [
        "s10",
        "s10.csv",
        hashlib.sha256(TABLE.encode()).hexdigest(),
        *(0, 0, 0),
    ]
    assert record["genes"].to_numpy().tolist() == [["s10", 2, 0, 1, 1], ["s2", 2, 0, 1, 1]]
    for options in ({"z": [0]}, {"names": ["a", "a"]}, {"um_per_unit": -1}, {"bin_size": 2.5}):
        with pytest.raises(InputError, match=next(iter(options)).removesuffix("s")):
            io.read_slices(paths, **options)


def test_digest_covers_exactly_the_files_that_are_read(tmp_path, visium, write):
    visium()
    (source,) = io.sources(tmp_path)
    seen = {source.digest()}
    write("spatial/aligned_fiducials.jpg", "unused")
    assert source.digest() in seen
    for file in source.files().values():
        file.write_bytes(file.read_bytes() + b"\0 not parsed")
        seen.add(source.digest())
    assert len(seen) == 5


def test_sheet(write, tmp_path, monkeypatch):
    write("data/a.csv", TABLE)
    write("data/l.csv", "barcode,label\n1x2,WM\n")
    rows = "007;data/a.csv;brain;1;data/l.csv;0;0,5\nNA;data\\a.csv;brain;1;;10\n007;data/a.csv;liver;2\n"
    sheet = write("sheet.csv", "Name;Path;Dataset;Specimen;Labels;Z;um per unit\n" + rows)
    monkeypatch.chdir(tmp_path / "data")
    datasets = pickle.loads(pickle.dumps(io.read_sheet(sheet)))
    assert {name: [s.name for s in found] for name, found in datasets.items()} == {
        "brain": ["007", "NA"],
        "liver": ["007"],
    }
    obs = io.read_slices(datasets["brain"]).obs
    assert (list(obs["specimen"]), list(obs["slice_z"])) == (["1"] * 4, [0, 0, 10, 10])
    assert_array_equal(obs["um_per_unit"], [0.5, 0.5, np.nan, np.nan])
    assert obs["label"].dropna().to_dict() == {"1x2-007": "WM"}
    assert list(datasets["liver"][0].read().obs["specimen"]) == ["2", "2"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *(
            (f"name,path,dataset\ns,a.csv,{name}\n", "cannot name a folder")
            for name in ("..", "/tmp", "a/../..", "C:x")
        ),
        ("name,path,dataset\ns,a.csv,A\nt,a.csv,a\n", "line 3.*also spelt"),
        ("name,path,specimen\ns,a.csv,A\nt,a.csv,\n", "line 3: specimen is empty"),
        ("name,path\ns,a.csv\ns,a.csv\n", "'s' is used 2 times"),
        ("name,path\ns,gone.csv\n", "line 2.*gone.csv does not exist"),
        ("name,path,labels\ns,a.csv,gone.csv\n", "line 2.*gone.csv does not exist"),
        ("name,path,speciman\ns,a.csv,A\n", "Did you mean 'specimen'"),
        ("name,file\ns,a.csv\n", "lacks the column"),
        ("name,path,z\ns,a.csv,ten\n", "line 2: 'ten'"),
    ],
)
def test_bad_sheets(write, text, cause):
    write("a.csv", TABLE)
    with pytest.raises(InputError, match=f"sheet.csv.*{cause}"):
        io.read_sheet(write("sheet.csv", text))


def test_combine_keeps_order_columns_and_its_inputs(make_slice):
    a, b = make_slice(3, "abc"), make_slice(2, "CAD", seed=1)
    a.obs["label"], b.obs["label"], a.obs["depth"] = pd.Categorical(["x", None, "y"]), [1, 2], [1, 2, 3]
    a.obsm["rep"], b.obsm["rep"], a.obsm["only"] = np.ones((3, 4)), np.zeros((2, 4)), np.ones((3, 1))
    adata = io.combine({"s10": a, "007": b})
    assert adata.obs["slice"].cat.ordered
    assert list(adata.obs["slice"].cat.categories) == ["s10", "007"]
    assert_array_equal(
        adata[:, ["a", "c"]].X.toarray(), np.vstack([a.X.toarray()[:, [0, 2]], b.X.toarray()[:, [1, 0]]])
    )
    assert adata.obs["label"].dropna().to_dict() == {
        "s0-s10": "x",
        "s2-s10": "y",
        "s0-007": "1",
        "s1-007": "2",
    }
    assert list(adata.obs["barcode"]) == ["s0", "s1", "s2", "s0", "s1"]
    assert_array_equal(adata.obs["depth"], [1, 2, 3, np.nan, np.nan])
    assert set(adata.obsm) == {"spatial", "rep"}
    assert "slice" not in a.obs


@pytest.mark.parametrize("place", ["layer", "raw"])
@pytest.mark.parametrize("storage", ["dense", "csc", "view", "backed"])
def test_combine_finds_counts_in_any_storage(tmp_path, make_slice, place, storage):
    import anndata

    adata = make_slice(30, "abcdefgh")
    truth = adata.X.toarray()
    if place == "raw":
        adata.raw = adata.copy()
        adata = adata[:, :5].copy()
    else:
        adata.layers["counts"] = adata.X.copy()
    adata.X = pp.log_normalize(adata.X)
    if storage == "backed":
        adata.write_h5ad(tmp_path / "a.h5ad")
        adata = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")
    elif storage == "view":
        adata = adata[:30]
    else:
        adata.X = adata.X.toarray() if storage == "dense" else adata.X.tocsc()
    assert_array_equal(io.combine({"A": adata}).X.toarray(), truth)
    assert_allclose(pp.counts(adata).toarray(), truth[:, : adata.n_vars])


def test_combine_takes_depths_of_some_slices_and_sparse_arrays(make_slice):
    a, b = make_slice(3), make_slice(2)
    a.obsm["spatial"] = np.c_[a.obsm["spatial"], [7, 7, 7]]
    a.obsm["rep"], b.obsm["rep"] = sparse.csc_matrix(np.ones((3, 4))), sparse.csc_matrix((2, 4))
    adata = io.combine({"A": a, "B": b})
    assert_array_equal(adata.obsm["spatial"], np.vstack([a.obsm["spatial"][:, :2], b.obsm["spatial"]]))
    assert adata.obsm["rep"].sum(axis=1).ravel().tolist() == [[4, 4, 4, 0, 0]]


def test_combine_refusals(make_slice):
    lost, several = make_slice(), make_slice(2)
    del lost.obsm["spatial"]
    several.obs["slice"] = ["p", "q"]
    for slices, cause in (
        ({}, "no named"),
        ({"A": lost}, "'A' has no 'spatial'"),
        ({"A": several}, "several"),
    ):
        with pytest.raises(InputError, match=cause):
            io.combine(slices)


@pytest.mark.slow
def test_a_huge_nearly_empty_matrix_stays_sparse():
    from anndata import AnnData

    values = sparse.csr_matrix(([7.0], ([499_999], [4_999])), shape=(500_000, 5_000))
    adata = io.combine({"A": AnnData(values, obsm={"spatial": np.zeros((500_000, 2))})})
    assert (pp.counts(adata).nnz, adata.X[499_999, 4_999]) == (1, 7)


def test_limits(write, monkeypatch):
    write("m/barcodes.tsv", "a\n")
    write("m/features.tsv", "g\n")
    write("m/tissue_positions.csv", "a,1,0,0,1,1\n")
    for size, cause in (("1 30000000 1", "limit is 20,000,000"), ("1 1 9000000000000", "GB of memory")):
        with pytest.raises(InputError, match=f"matrix.mtx.*{cause}.*larger bins"):
            io.read_slice(
                write("m/matrix.mtx", f"%%MatrixMarket matrix coordinate integer general\n{size}\n")
            )
    monkeypatch.setattr("stkit.io._limits.free_memory", lambda: 4_000_000_000)
    io.check_memory(20_000, 20_000, 40_000_000)
    with pytest.raises(InputError, match=r"4\.0 GB is free"):
        io.check_memory(5_000_000, 20_000, 900_000_000)
    with pytest.raises(InputError, match="3,000 slices"):
        io.check_memory(1, 1, 1, slices=3000)


def test_awkward_columns_survive_combining_and_saving(tmp_path, make_slice):
    a, b = make_slice(2), make_slice(2)
    a.obs["n"], a.obs["flag"], b.obs["flag"] = pd.array([1, None], "Int64"), True, False
    a.obs["only"], a.obs["none"], a.obs["CD4/CD8"] = [True, False], None, 0.5
    for part in (a, b):
        part.obs["text"] = pd.array(["x", None], "string")
        part.obsm["table"] = pd.DataFrame({"kind": ["p", "q"], "n": [1, 2]}, part.obs_names)
    io.save(io.combine({"A": a, "B": b}), tmp_path / "a.h5ad")
    back = io.load(tmp_path / "a.h5ad")
    assert list(back.obs["flag"]) == [True, True, False, False]
    assert list(back.obs[["n", "only", "none", "CD4/CD8", "text"]].count()) == [1, 2, 0, 2, 2]
    assert list(back.obsm["table"]["kind"]) == ["p", "q", "p", "q"]


def test_a_workbook_with_donors_conditions_and_options(tmp_path, write):
    write("a.csv", ",u,v,A,spike\ns,1,2,3,4\n")
    sheet = pd.DataFrame(
        {"Name": [151673, 2, 3], "Path": "a.csv", "Z (mm)": [0, 0.01, 0.02], "Donor": list("qqp")}
    )
    sheet = sheet.assign(Condition=["wild", "ko", "wild"], spatial_key="u,v", not_genes="spike")
    with pd.ExcelWriter(tmp_path / "s.xlsx") as book:
        pd.DataFrame(["Notes"]).to_excel(book, sheet_name="Read me", index=False)
        sheet.to_excel(book, startrow=1, startcol=1, index=False)
    adata = io.read_slices(io.read_sheet(tmp_path / "s.xlsx")[""])
    assert adata.obs[["slice", "donor", "slice_z"]].to_numpy().tolist() == [
        ["151673", "q", 0],
        ["2", "q", 10],
        ["3", "p", 20],
    ]
    assert (list(adata.obs["condition"].cat.categories), list(adata.var_names)) == (["wild", "ko"], ["A"])


def test_a_file_is_hashed_once_until_it_changes(write, monkeypatch):
    hashed, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *given: hashed.append(1) or file_digest(*given))
    (source,) = io.sources(write("a.csv", TABLE))
    time.sleep(0.06)
    before = source.digest()
    assert (source.read().uns["stkit"]["inputs"]["sha256"][0], len(hashed)) == (before, 1)
    write("a.csv", TABLE.replace("4", "5"))
    assert source.digest() != before
