import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse, stats

import stkit
from stkit import InputError, tl
from tests.designs import thinned


@pytest.fixture
def adata():
    rng = np.random.default_rng(0)
    labels = rng.choice(["a", "b", "c"], 300)
    rates = np.tile(rng.gamma(0.7, 2, 60), (300, 1))
    rates[labels == "b", 0] += 6
    rates[:, 1] = 0
    counts = rng.poisson(rates).astype(np.float32)
    counts[0] = 0
    return AnnData(sparse.csr_matrix(counts), obs=pd.DataFrame({"kind": labels}, map(str, range(300))))


@pytest.mark.parametrize("members", [["b"], ["a", "c"]])
def test_matches_scipy_with_ties_and_unlabelled_spots(adata, members):
    adata.obs.loc[adata.obs_names[-30:], "kind"] = None
    table = tl.markers(adata, "kind", groups=[members]).set_index("gene").loc[adata.var_names]
    counts = adata.X.toarray()[:-30].astype(float)
    values = np.log1p(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1) * 1e4)
    inside = adata.obs["kind"].isin(members).to_numpy()[:-30]
    expected = stats.mannwhitneyu(values[inside], values[~inside], use_continuity=False, method="asymptotic")
    np.testing.assert_allclose(
        abs(table["score"]), stats.norm.isf(np.nan_to_num(expected.pvalue, nan=1) / 2), atol=1e-6
    )
    np.testing.assert_allclose(table["p_adjusted"], stats.false_discovery_control(table["p_value"]))
    np.testing.assert_allclose(table["auc"], expected.statistic / inside.sum() / (~inside).sum())
    np.testing.assert_allclose(table["fraction_out"], (values[~inside] > 0).mean(axis=0))
    means = [np.expm1(values[side]).mean(axis=0) + 0.01 for side in (inside, ~inside)]
    np.testing.assert_allclose(table["log2_fold_change"], np.log2(means[0] / means[1]), atol=1e-4)


def test_finds_the_planted_marker_from_any_storage(adata):
    table = tl.markers(adata, "kind")
    assert table.query("group == 'b' and rank == 1")["gene"].item() == "0"
    with_zeros = adata.X.copy()
    with_zeros.data[:] = np.where(with_zeros.indices == 0, 0, with_zeros.data)
    pd.testing.assert_frame_equal(
        *(tl.markers(AnnData(x, obs=adata.obs), "kind") for x in (with_zeros, with_zeros.toarray()))
    )


@pytest.mark.parametrize("base", [np.e, 2, 10])
@pytest.mark.parametrize("target_sum", [None, 200, 1e4, 1e6])
def test_logs_of_any_base_give_the_result_of_the_counts(adata, base, target_sum):
    logs = stkit.pp.log_normalize(adata.X, target_sum=target_sum) if target_sum else adata.X.log1p()
    logged = AnnData((logs / np.log(base)).tocsc(), obs=adata.obs)
    expected, found = (
        tl.markers(data, "kind").set_index(["group", "gene"]).sort_index() for data in (adata, logged)
    )
    pd.testing.assert_frame_equal(found.drop(columns="rank"), expected.drop(columns="rank"))


def test_logs_keep_their_normalisation_when_genes_were_dropped(adata):
    logged = AnnData(stkit.pp.log_normalize(adata.X)[:, :30] / np.log(2), obs=adata.obs)
    expected, found = (tl.markers(data, "kind", groups="b").iloc[0] for data in (adata, logged))
    assert found["log2_fold_change"] == pytest.approx(expected["log2_fold_change"], abs=0.01)


@pytest.mark.parametrize(("share", "kept"), [(0.25, 1 / 3), (0.25, 0.01), (0.75, 0.1), (0.02, 0.1)])
def test_depth_makes_no_markers_and_hides_none(share, kept):
    adata = stkit.datasets.layered_tissue(n_slices=1, n_genes=600, depth=300)
    table = tl.markers(thinned(adata, share, kept), "thin", groups=[True])
    assert (table["p_adjusted"] < 0.05).mean() < 0.01
    assert (table["p_value"] < 0.05).mean() < 0.08
    layer = tl.markers(thinned(adata, share, kept), "label", groups="L3").set_index("gene")
    assert (layer["p_adjusted"][adata.var["marker_of"] == "L3"] < 0.01).mean() > 0.8


def test_depth_makes_no_markers_in_a_real_section(data_dir):
    section = stkit.io.read_slice(data_dir / "dlpfc/151673.h5ad")
    table = tl.markers(thinned(section, 0.25, 1 / 3), "thin", groups=[True])
    assert (table["score"].abs() > 3).mean() > 0.3  # the ranks do move
    assert (table["p_adjusted"] < 0.05).mean() < 0.01


def test_a_gene_is_tested_only_over_the_spots_that_measured_it(adata):
    panel = ((adata.obs["kind"] == "c") | (np.arange(300) % 3 == 0)).to_numpy(int)
    adata.varm["measured"], adata.obs["panel"] = np.c_[np.ones(60, bool), np.arange(60) >= 20], panel
    adata.X = sparse.csr_matrix(adata.X.toarray() * adata.varm["measured"].T[panel])
    table = tl.markers(adata, "kind").set_index(["group", "gene"])
    assert set(table.loc["c"].index) == set(adata.var_names[20:])
    assert (table.loc["c", "p_adjusted"] > 0.01).all()
    alone = tl.markers(adata[panel == 0], "kind").set_index(["group", "gene"])
    columns = ["score", "auc", "fraction_in", "fraction_out", "log2_fold_change", "p_value"]
    pd.testing.assert_frame_equal(
        *(t.loc["b"].loc[adata.var_names[:20], columns] for t in (table, alone)), atol=0.01
    )


@pytest.mark.slow
def test_refuses_low_rank_denoised_and_scaled_values():
    adata = stkit.datasets.layered_tissue(n_slices=2, n_spots=300, n_genes=120)
    centre = tl.center(adata)
    best = tl.markers(centre, "label").query("rank == 1")
    assert list(adata.var.loc[best["gene"], "marker_of"]) == list(best["group"])
    centre.layers["fitted"] = centre.obsm["X_nmf"] @ centre.varm["nmf"].T
    centre.layers["logged"] = stkit.pp.log_normalize(sparse.csr_matrix(centre.layers["fitted"]))
    adata.obsm["X_tacos"] = np.asarray(adata.obsm["spatial_true"], np.float32)
    denoised = tl.denoise(adata)
    adata.layers["denoised"] = denoised[:, adata.var_names].X
    for data, layer in (
        (centre, "fitted"),
        (centre[:, :12], "fitted"),
        (centre, "logged"),
        (denoised[:, :3], None),
        (adata, "denoised"),
    ):
        with pytest.raises(InputError, match="low-rank or denoised"):
            tl.markers(data, "label", layer=layer)
    adata.layers["scaled"] = stats.zscore(adata.X.toarray())
    with pytest.raises(InputError, match="negative"):
        tl.markers(adata, "label", layer="scaled")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": ["d"]}, "no 'd'"),
        ({"groups": [["a", "b", "c"]]}, "leave out"),
        ({"groups": []}, "leave out"),
    ],
)
def test_bad_groups(adata, options, message):
    with pytest.raises(InputError, match=message):
        tl.markers(adata, "kind", **options)


def test_one_group_is_refused(adata):
    with pytest.raises(InputError, match="2 to 1,000 groups"):
        tl.markers(adata[adata.obs["kind"] == "a"], "kind")


def test_counts_in_one_slice_and_logs_in_another_are_refused(adata):
    adata.obs["slice"] = np.repeat(["raw", "logged"], 150)
    adata.X = sparse.vstack([adata.X[:150], stkit.pp.log_normalize(adata.X[150:])])
    with pytest.raises(InputError, match="slice 'logged' is log-transformed"):
        tl.markers(adata, "kind")
