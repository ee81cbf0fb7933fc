"""Genes keep their names, are genes, and are never zero where they were not measured."""

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from stkit import InputError, _access, io, pp


@pytest.mark.parametrize("min_slices", [1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_the_union_agrees_with_pandas(make_slice, seed, min_slices):
    rng = np.random.default_rng(seed)
    lists = [rng.permutation(["all", *rng.choice(list("abcdefghij"), 4, replace=False)]) for _ in range(3)]
    slices = {f"s{n}": make_slice(5, genes, n) for n, genes in enumerate(lists)}
    adata = io.combine(slices, min_slices=min_slices)
    truth = pd.concat([part.to_df() for part in slices.values()]).dropna(axis=1, thresh=5 * min_slices)
    assert list(adata.var_names) == list(truth)
    assert_array_equal(adata.X.toarray(), truth.fillna(0))
    measured, panel = _access.panels(adata)
    assert_array_equal(measured[panel], truth.notna())

    hollow = {name: ad.AnnData(io.placeholder(part), var=part.var) for name, part in slices.items()}
    columns = io.gene_columns(hollow, min_slices=min_slices)
    blocks = [
        io.into_columns(part.X, own, adata.n_vars) for part, own in zip(slices.values(), columns, strict=True)
    ]
    assert (sparse.vstack(blocks) != adata.X).nnz == 0


def test_saved_results_remember_what_was_measured(tmp_path, make_slice):
    adata = io.combine({"A": make_slice(3, "abc"), "B": make_slice(3, "ab"), "C": make_slice(3, "abc")})
    io.save(adata, tmp_path / "a.h5ad")
    parts = {name: adata[adata.obs["slice"] == name] for name in "ABC"}
    for again in (io.read_slices(tmp_path / "a.h5ad"), io.combine(parts)):
        assert again.varm["measured"].tolist() == [[True, True], [True, True], [True, False]]
        assert list(again.obs["panel"]) == [0, 0, 0, 1, 1, 1, 0, 0, 0]
    assert_array_equal(pp.shared_genes(parts["A"], parts["B"]), [[0, 1], [0, 1]])
    same = io.combine({"A": make_slice(), "B": make_slice(genes="cba")})
    assert "measured" not in same.varm and "panel" not in same.obs


def test_undetected_genes_are_zeros_and_removed_ones_are_not():
    rng = np.random.default_rng(0)
    rates, slices = np.r_[50, rng.lognormal(-3, 1.5, 9000)], {}
    for name in "AB":
        table = pd.DataFrame(rng.poisson(rates, (20, len(rates)))).add_prefix("g").rename(index=str)
        table = table.loc[:, table.any()]
        slices[name] = ad.AnnData(
            table.drop(columns=["g0"] * (name == "B")), obsm={"spatial": rng.random((20, 2))}
        )
    adata = io.combine(slices, min_slices=2)
    assert set(adata.var_names) == {*slices["A"].var_names, *slices["B"].var_names}
    unmeasured = adata.var_names[~adata.varm["measured"].all(axis=1)]
    assert "g0" in unmeasured
    assert len(unmeasured) < 0.01 * len(slices["A"].var_names.symmetric_difference(slices["B"].var_names))


def test_slices_without_shared_or_any_genes(make_slice):
    slices = {"A": make_slice(genes="ab"), "B": make_slice(genes="cd")}
    assert list(io.combine(slices, min_slices=2, allow_disjoint=True).var_names) == list("abcd")
    bare = ad.AnnData(obs=pd.DataFrame(index=["s", "t"]), obsm={"spatial": np.eye(2)})
    assert io.combine({"A": bare, "B": bare}).shape == (4, 0)
    with pytest.raises(InputError, match="numbered"):
        io.combine({"A": make_slice(genes="012"), "B": make_slice(genes="01")})


def test_seuratdisk_keeps_its_gene_names(tmp_path, make_slice):
    adata = make_slice(30, "abcdefgh")
    counts, adata.X = adata.X, pp.log_normalize(adata.X)
    adata.write_h5ad(tmp_path / "a.h5ad")
    with h5py.File(tmp_path / "a.h5ad", "a") as file:
        file.attrs.clear()
        file.pop("raw", None)
        ad.io.write_elem(file.create_group("raw"), "X", counts)
        file["raw/var/_index"] = np.array(list("abcdefgh"), h5py.string_dtype())
        file["raw/var"].attrs["_index"] = "_index"
    back = io.read_slice(tmp_path / "a.h5ad")
    assert (list(back.var_names), (counts != back.X).nnz) == (list("abcdefgh"), 0)


@pytest.mark.parametrize("column", ["feature_name", "real_gene_name", "SYMBOL"])
def test_symbols_are_shown_and_ids_kept(tmp_path, make_slice, column):
    adata = make_slice(genes=["ENSG1", "ENSG2", "ENSG3"])
    adata.var[column] = pd.Categorical(["MBP", None, "MBP"])
    adata.write_h5ad(tmp_path / "a.h5ad")
    var = io.read_slice(tmp_path / "a.h5ad").var
    assert var["gene_ids"].to_dict() == {"MBP": "ENSG1", "ENSG2": "ENSG2", "MBP-1": "ENSG3"}


def test_genes_that_became_dates_are_reported(write, caplog):
    names = ["1-Mar", "Sep-02", "2024-09-07 00:00:00", "01/12/2024", "X9.Sep", "MARCH1", "Oct-4", "Nkx2-1"]
    adata = io.read_slice(write("a.csv", f",{','.join(names)}\n1x1{',1' * 8}\n"))
    assert list(adata.var_names) == names
    assert "dates for 5 gene names, such as '1-Mar'" in caplog.text


def test_controls_proteins_and_glass_are_left_out_of_anndata(tmp_path, make_slice):
    adata = make_slice(4, ["A", "NegControlProbe_1", "CD3", "Blank-2", "B", "spike"])
    adata.var["kind"] = ["Gene Expression"] * 2 + ["Antibody Capture"] + ["Gene Expression"] * 3
    adata.obs["in_tissue"] = pd.Categorical(["1", "0", "1", "1"])
    adata.obsm["global"] = adata.obsm["spatial"] * 2
    adata.write_h5ad(tmp_path / "a.h5ad")
    back, truth = io.read_slice(tmp_path / "a.h5ad", not_genes=["spike"]), adata[[0, 2, 3], ["A", "B"]]
    assert back.to_df().to_dict() == truth.to_df().to_dict()
    assert_array_equal(back.obsm["spatial"], truth.obsm["spatial"])
    assert back.uns["stkit"]["inputs"][["off_tissue", "other_features"]].to_numpy().tolist() == [[1, 4]]


NOTES = {
    "z": lambda rng: rng.integers(200, 900, 40),
    "fov": lambda rng: np.arange(40) // 10,
    "Area": lambda rng: rng.integers(200, 900, 40),
    "nCount_RNA": lambda rng: rng.integers(200, 900, 40),
    "percent.mt": lambda rng: np.r_[np.nan, rng.random(39)],
    "Nucleus: Area µm^2": lambda rng: rng.integers(20, 90, 40),
    "solidity": lambda rng: rng.random(40),
    "offset": lambda rng: rng.integers(-9, 9, 40),
    "kind": lambda rng: rng.choice(["a", "b"], 40),
}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("note", NOTES)
@pytest.mark.slow
def test_measurements_in_a_table_are_not_genes(tmp_path, make_slice, note, side):
    truth = make_slice(40, ["Id1", "Zfx", "Zfy", "Gad1", "size2", "geneA"])
    table = pd.DataFrame(truth.obsm["spatial"], truth.obs_names, ["x", "y"]).join(truth.to_df().astype(int))
    table.insert(2 if side == "left" else 8, note, NOTES[note](np.random.default_rng(0)))
    table.to_csv(tmp_path / "a.csv")
    adata = io.read_slice(tmp_path / "a.csv")
    assert adata.to_df().to_dict() == truth.to_df().to_dict()
    assert note in adata.obs


def test_real_cohort_keeps_genes_that_a_section_lacks(data_dir):
    paths = [data_dir / f"her2/{name}.tsv.gz" for name in ("A1", "G1", "G2")]
    adata, tables = io.read_slices(paths), [pd.read_table(path, index_col=0, nrows=1) for path in paths]
    assert set(adata.var_names) == {gene for table in tables for gene in table}
    assert len(_access.common_genes(adata)) > 0.99 * adata.n_vars
