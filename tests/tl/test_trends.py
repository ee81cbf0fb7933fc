import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse

import stkit
from stkit import InputError, tl
from stkit._core import points
from tests import designs


def tissue(n_slices=2, n_spots=400, n_genes=60):
    """Scattered cells whose depth grows with x. Gene 0 rises with x, gene 1 peaks at 0.4, gene 2 follows z."""
    rng = np.random.default_rng(0)
    xy, number = rng.random((n_slices * n_spots, 2)), np.arange(n_slices * n_spots) % n_slices
    rates = np.exp(rng.normal(0, 0.1, (n_slices, n_genes)))[number]
    rates[:, 0] *= 0.5 + xy[:, 0]
    rates[:, 1] *= 0.5 + np.exp(-(((xy[:, 0] - 0.4) / 0.15) ** 2))
    rates[:, 2] *= 0.3 + 2 * number / n_slices
    rates[:, 3] = 0
    counts = rng.poisson(rates / rates.mean(axis=1, keepdims=True) * (1 + 8 * xy[:, :1]))
    obs = pd.DataFrame({"slice": pd.Categorical(number), "slice_z": 10.0 * number, "x": xy[:, 0]})
    return AnnData(sparse.csr_matrix(counts, dtype="f4"), obs=obs.rename(index=str), obsm={"spatial": xy})


def test_finds_a_slope_and_a_bump_but_not_depth():
    adata = tissue(n_spots=800)
    adata.obs.loc[adata.obs_names[:30], "x"] = np.nan
    table = tl.trends(adata, "x").set_index("gene")
    assert list(table.index[:2]) == ["1", "0"]
    assert table.loc["1", "p_adjusted"] < 1e-6
    assert table.loc["0", "p_value"] < 0.05  # a straight gradient resembles a very large pattern
    assert (table["p_value"][2:] < 0.05).mean() < 0.07
    assert table.loc["0", "peak"] > 0.8
    assert table.loc["1", "peak"] == pytest.approx(0.4, abs=0.07)
    assert table.loc["3", ["peak", "p_value"]].isna().all()


def test_a_trend_with_z_is_tested_between_slices():
    table = tl.trends(tissue(n_slices=10, n_spots=100), "z").set_index("gene")
    assert table.index[0] == "2" and table["p_value"].iloc[0] < 0.01
    assert table["peak"].iloc[0] >= 70
    assert (table["p_value"][1:] < 0.05).mean() < 0.1
    assert tl.trends(tissue(n_slices=2), "z")["p_value"].isna().all()


def test_curves_follow_the_truth_in_each_group():
    adata = tissue(n_spots=3000)
    curves = tl.trend_curves(adata, "x", genes=["0", "5"], by="slice")
    assert curves.groupby(["gene", "slice"]).ngroups == 4
    for _, curve in curves.query("gene == '0'").groupby("slice"):
        assert (curve["expression"] / (0.5 + curve["x"])).to_numpy() == pytest.approx(1e4 / 59, rel=0.4)
        assert curve["expression"].corr(curve["x"]) > 0.95


def test_an_unmeasured_gene_is_no_zero():
    adata = tissue(n_spots=800)
    adata.obs["panel"] = adata.obs["slice"].astype(int)
    adata.obs["x"] += adata.obs["panel"] / 2
    adata.varm["measured"] = np.c_[np.ones(60, bool), ~np.isin(range(60), [1, 7])]
    adata.X = sparse.csr_matrix(adata.X.toarray() * adata.varm["measured"].T[adata.obs["panel"]])
    table = tl.trends(adata, "x").set_index("gene")
    assert table.loc["1", "p_value"] < 0.001 < table.loc["7", "p_value"]
    curve = tl.trend_curves(adata, "x", genes="7")
    assert curve["x"].max() < 1.05
    assert curve["expression"].min() > 0.6 * curve["expression"].max()


@pytest.mark.slow
@pytest.mark.parametrize("length", [150, 1000])
@pytest.mark.parametrize(("n_slices", "cells"), [(1, False), (3, False), (1, True)])
def test_smooth_genes_are_no_trends(length, n_slices, cells):
    adata = stkit.datasets.layered_tissue(
        n_slices=n_slices, n_spots=1000, n_genes=1, cells=cells, posed=False
    )
    tl.distance(adata, "label", to="WM")
    length *= 0.15 if cells else 1
    smooth = designs.smooth_genes(adata, np.random.default_rng(0), length=length, shared=True, n_genes=400)
    assert (tl.trends(smooth)["p_value"] < 0.05).mean() < 0.07


def test_layers_of_the_cortex_follow_the_distance_from_white_matter(data_dir):
    adata = stkit.io.read_slices(sorted(data_dir.glob("dlpfc/*.h5ad")))
    pitch = points.spacing(adata[adata.obs["slice"] == "151673"].obsm["spatial"].astype(float))
    tl.distance(adata, "label", to="WM", um_per_unit=100 / pitch)
    order = adata.obs["label"].map({"WM": 0} | {f"L{number}": 7 - number for number in range(1, 7)})
    assert adata.obs["distance"].corr(order.astype(float), method="spearman") > 0.9
    table = tl.trends(adata).set_index("gene").loc[["MOBP", "PCP4", "HPCAL1"]]
    assert (table["peak"].diff()[1:] > 0).all()
    assert (table["p_adjusted"] < 0.05).all()


def test_bad_input():
    adata = tissue()
    with pytest.raises(InputError, match="must hold numbers"):
        tl.trends(adata, "slice")
    with pytest.raises(InputError, match="has no 'MOBP'"):
        tl.trend_curves(adata, "x", genes="MOBP")
    adata.obs["specimen"] = adata.obs["slice"]
    with pytest.raises(InputError, match="within any specimen"):
        tl.trends(adata, "z")
