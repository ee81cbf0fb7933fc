import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse, stats

import stkit
from stkit import InputError, tl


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
    values = stkit.pp.log_normalize(adata.X).toarray()[:-30].astype(float)
    inside = adata.obs["kind"].isin(members).to_numpy()[:-30]
    expected = stats.mannwhitneyu(values[inside], values[~inside], use_continuity=False, method="asymptotic")
    p_values = np.nan_to_num(expected.pvalue, nan=1)
    np.testing.assert_allclose(table["p_value"], p_values, rtol=1e-6)
    np.testing.assert_allclose(table["p_adjusted"], stats.false_discovery_control(p_values), rtol=1e-6)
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
    logged = AnnData(stkit.pp.log_normalize(adata.X).tocsc(), obs=adata.obs)
    pd.testing.assert_frame_equal(tl.markers(logged, "kind"), table)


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
