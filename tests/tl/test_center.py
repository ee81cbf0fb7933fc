import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special, stats
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

from stkit import InputError, datasets, io, metrics, pp, tl
from stkit._core import points
from stkit.registration import pair
from stkit.transport import center as solver


def tissue(**options):
    return datasets.layered_tissue(**{"n_slices": 3, "n_spots": 400, "n_genes": 80} | options)


def rows(adata, name):
    return np.flatnonzero(adata.obs["slice"] == name)


def block(adata, centre, name):
    return adata.obsp["center"][rows(adata, record(centre)["template"])][:, rows(adata, name)]


def record(centre):
    return centre.uns["stkit"]["center"]


def shuffle(adata, name):
    adata.obsm["spatial"][rows(adata, name)] = np.random.default_rng(int(name[1])).permutation(
        adata.obsm["spatial"][rows(adata, name)]
    )
    return adata


@pytest.fixture(scope="module")
def aligned():
    adata = tissue(n_spots=600, crop=0.15)
    adata = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    tl.align(adata)
    return adata


@pytest.fixture
def adata(aligned):
    return aligned.copy()


@pytest.mark.parametrize("cost", ["kl", "euclidean"])
def test_x_is_the_weighted_average_over_the_stored_plans(adata, cost):
    adata.obs["cells"] = np.random.default_rng(0).integers(1, 4, adata.n_obs)
    shares, before = {"s1": 1, "s2": 2, "s3": 5}, adata.X.copy()
    centre = tl.center(adata, template="s2", slice_weights=shares, weights="cells", cost=cost, rank=6)
    plans = {name: block(adata, centre, name).toarray() for name in shares}
    sums = sum(share * plans[name] @ adata.X[rows(adata, name)] for name, share in shares.items())
    mass = sum(share * plans[name].sum(axis=1, keepdims=True) for name, share in shares.items())
    assert sparse.issparse(centre.X)
    np.testing.assert_allclose(centre.X.toarray(), sums / mass, rtol=1e-4, atol=1e-5)
    assert list(centre.obs_names) == list(adata.obs_names[rows(adata, "s2")])
    assert list(centre.obs["n_slices"]) == list(sum(plan.any(axis=1) for plan in plans.values()))
    assert centre.obs["n_slices"].min() < centre.obs["n_slices"].max() == 3
    cells = centre.obs["cells"] / centre.obs["cells"].sum()
    assert (plans["s1"].sum(axis=1) <= cells * (1 + 1e-6)).all()
    assert (centre.obsm["X_nmf"].shape, centre.varm["nmf"].shape) == ((centre.n_obs, 6), (80, 6))
    target = centre.X if cost == "kl" else pp.log_normalize(centre.X)
    assert (
        np.corrcoef((centre.obsm["X_nmf"] @ centre.varm["nmf"].T).ravel(), target.toarray().ravel())[0, 1]
        > 0.85
    )
    assert (before != adata.X).nnz == 0


def test_slices_land_on_their_true_places_and_survive_saving(adata, tmp_path, monkeypatch):
    monkeypatch.delattr(pair, "align")  # the stored alignment must do
    centre = tl.center(adata, template="s3")
    for name, data in (("slices", adata), ("centre", centre)):
        io.save(data, tmp_path / f"{name}.h5ad")
    adata, centre = io.load(tmp_path / "slices.h5ad"), io.load(tmp_path / "centre.h5ad")
    truth, spacing = adata.obsm["spatial_true"], points.spacing(centre.obsm["spatial"])
    for name in ("s1", "s2"):
        plan, own = block(adata, centre, name).tocoo(), rows(adata, name)
        moved = tl.center_transforms(centre)[name].apply(adata.obsm["spatial"][own])
        for gaps in (
            truth[rows(adata, "s3")][plan.row] - truth[own][plan.col],
            centre.obsm["spatial"][plan.row] - moved[plan.col],
        ):
            assert np.average(np.hypot(*gaps.T), weights=plan.data) < 1.2 * spacing
    tl.center_clusters(adata, centre, n_clusters=6)
    assert adata.obs["center_cluster"].notna().all()
    assert tl.check_center(adata, centre)["merging_helps"].item()


def test_objective_is_the_papers_and_settles():
    adata = tissue(n_spots=200)
    tl.align(adata, warp=False, scale=1.0)
    centre = tl.center(adata, template="s1", overlap=1.0, slice_weights=[1, 1, 1], smoothing=0)
    fitted = centre.obsm["X_nmf"] @ centre.varm["nmf"].T + 0.01
    unit, total = points.spacing(centre.obsm["spatial"]), 0
    for name in ("s1", "s2", "s3"):
        plan, section = block(adata, centre, name).tocoo(), adata[rows(adata, name)]
        np.testing.assert_allclose(plan.sum(axis=0), 1 / section.n_obs, rtol=1e-6)
        u, v = (side / side.sum(axis=1, keepdims=True) for side in (section.X.toarray() + 0.01, fitted))
        a, b = centre.obsm["spatial"][plan.row] / unit, section.obsm["spatial"][plan.col] / unit
        total += 0.9 * plan.data @ special.rel_entr(u[plan.col], v[plan.row]).sum(axis=1)
        total += 0.1 * plan.data @ (cdist(a, a) - cdist(b, b)) ** 2 @ plan.data
    objective = record(centre)["objective"]
    assert record(centre)["converged"]
    assert objective[-1] == pytest.approx(total / 3, abs=2e-3)
    assert objective[-1] < objective[0]
    assert not record(tl.center(adata, max_rounds=1))["converged"]


def test_clusters_find_the_layers_in_every_slice_even_beyond_the_overlap(adata):
    centre = tl.center(adata)
    tl.center_clusters(adata, centre, n_clusters=6)
    beyond = adata.obsp["center"].getnnz(axis=0) == 0
    assert beyond.sum() > 30
    assert adjusted_rand_score(adata.obs["label"], adata.obs["center_cluster"]) > 0.55
    usual = (
        adata.obs[~beyond].groupby("label", observed=True)["center_cluster"].agg(lambda own: own.mode()[0])
    )
    assert np.mean(usual[adata.obs["label"][beyond]].to_numpy() == adata.obs["center_cluster"][beyond]) > 0.7
    assert list(centre.obs["center_cluster"]) == list(adata.obs["center_cluster"][centre.obs_names])
    table = tl.coherence(adata, "center_cluster").set_index("slice")
    section = adata[rows(adata, "s2")]
    assert table.loc["s2", "median_counts"] == np.median(np.ravel(section.X.sum(axis=1)))
    assert table.loc["s2", "coherence"] == metrics.spatial_coherence(
        section.obsm["spatial"], section.obs["center_cluster"]
    )


@pytest.mark.slow
def test_the_number_of_clusters_is_found_and_logs_find_the_layers_too():
    adata = datasets.layered_tissue(n_slices=3, n_spots=900)
    centre = tl.center(adata)
    for normalize in ("shares", "log"):
        tl.center_clusters(adata, centre, normalize=normalize)
        assert 4 <= centre.obs["center_cluster"].nunique() <= 8  # there are six layers
    tl.center_clusters(adata, centre, normalize="log", n_clusters=6)
    assert adjusted_rand_score(centre.obs["label"], centre.obs["center_cluster"]) > 0.4


def test_same_result_whatever_the_row_order(adata):
    first, second = tl.center(adata), tl.center(adata[::-1].copy())
    np.testing.assert_allclose(first.X.toarray(), second[first.obs_names].X.toarray(), atol=1e-4)
    np.testing.assert_allclose(
        first.obsm["X_nmf"], second[first.obs_names].obsm["X_nmf"], rtol=1e-2, atol=1e-2
    )


@pytest.mark.slow
def test_a_pooled_centre_averages_the_right_spots_and_finds_the_layers(monkeypatch):
    for name, value in {"_MOST_VALUES": 1, "_POOLS": 400, "_GENES": 50, "_VALUES": 1}.items():
        monkeypatch.setattr(solver, name, value)
    adata = tissue(n_slices=2, n_spots=4000, crop=0.15)
    centre = tl.center(adata, template="s1")
    assert record(centre)["pooled"]
    plan, truth = block(adata, centre, "s2").tocoo(), adata.obsm["spatial_true"]
    gaps = np.hypot(*(truth[rows(adata, "s1")][plan.row] - truth[rows(adata, "s2")][plan.col]).T)
    assert np.median(gaps) < 2 * points.spacing(truth[rows(adata, "s1")])
    assert 0.6 < plan.sum() < 0.98
    fitted = centre.obsm["X_nmf"] @ centre.varm["nmf"].T
    np.testing.assert_allclose(fitted.sum(axis=0), np.ravel(centre.X.sum(axis=0)), rtol=0.05)
    tl.center_clusters(adata, centre, n_clusters=6)
    assert adjusted_rand_score(adata.obs["label"], adata.obs["center_cluster"]) > 0.5
    assert tl.check_center(adata, centre)["merging_helps"].item()


def test_a_fit_on_some_genes_keeps_the_markers_and_gives_loadings_for_all(adata, monkeypatch):
    for name, value in {"_GENES": 40, "_VALUES": 1}.items():
        monkeypatch.setattr(solver, name, value)
    centre = tl.center(adata)
    assert (record(centre)["genes"], len(centre.varm["nmf"])) == (40, 80)
    fitted = centre.obsm["X_nmf"] @ centre.varm["nmf"].T
    np.testing.assert_allclose(fitted.sum(axis=1), np.ravel(centre.X.sum(axis=1)), rtol=0.1)
    assert np.corrcoef(fitted.ravel(), centre.X.toarray().ravel())[0, 1] > 0.85
    tl.center_clusters(adata, centre, n_clusters=6)
    assert adjusted_rand_score(adata.obs["label"], adata.obs["center_cluster"]) > 0.55


def test_a_gene_is_averaged_only_over_the_slices_that_measured_it(adata):
    whole = tl.center(adata, template="s1")
    adata.obs["panel"] = (adata.obs["slice"] != "s1").astype(int)
    adata.varm["measured"] = np.arange(adata.n_vars)[:, None] != [0, 1]  # s1 lacks gene 0, the others gene 1
    adata.X = sparse.csr_matrix(adata.X.multiply(adata.varm["measured"].T[adata.obs["panel"]]))
    centre = tl.center(adata, template="s1")
    np.testing.assert_allclose(
        centre.X[:, 1].toarray(), adata.X[rows(adata, "s1")][:, 1].toarray(), rtol=1e-4
    )
    assert not centre.varm["measured"][0, centre.obs["panel"]].any()
    assert centre.X[:, 2:].sum() == pytest.approx(whole.X[:, 2:].sum(), rel=0.02)


def test_check_says_when_merging_blurs():
    adata = tissue()
    rng = np.random.default_rng(0)  # every spot gets a strong pattern of its own
    adata.X = sparse.csr_matrix(
        rng.poisson(adata.X.toarray() * 5 * rng.gamma(4, 0.25, adata.shape)), dtype="f4"
    )
    centre = tl.center(adata)
    row = tl.check_center(adata, centre).iloc[0]
    assert row["center"] < row["template_alone"]
    assert not row["merging_helps"]
    assert record(centre)["slices"]["weight"].max() == pytest.approx(0.5)
    adata.X = adata.X / 3
    assert tl.check_center(adata, centre).empty


@pytest.mark.parametrize(
    "options", [{"n_genes": 10}, {"n_slices": 2}, {"n_slices": 1}, {"cells": True, "n_spots": 1500}]
)
@pytest.mark.slow
def test_small_panels_few_slices_and_cells(options):
    adata = tissue(**options)
    centre = tl.center(adata, smoothing=0.5 if "cells" in options else 0.1)
    tl.center_clusters(adata, centre, n_clusters=6)
    assert centre.obsm["X_nmf"].shape[1] == min(15, adata.n_vars)
    assert record(centre)["slices"]["merged"].all()
    assert adjusted_rand_score(adata.obs["label"], adata.obs["center_cluster"]) > 0.3


@pytest.mark.slow
def test_a_slice_that_does_not_match_is_left_out(caplog):
    adata = shuffle(tissue(n_slices=4), "s2")
    centre = tl.center(adata)
    assert list(record(centre)["slices"]["merged"]) == [True, False, True, True]
    assert "Left out" in caplog.text
    assert block(adata, centre, "s2").nnz == 0
    tl.center_clusters(adata, centre)
    assert (adata.obs["center_cluster"].isna() == (adata.obs["slice"] == "s2")).all()
    with pytest.raises(InputError, match="No other slice matches 's2'"):
        tl.center(adata, template="s2")
    assert record(tl.center(adata, keep_unmatched=True))["slices"]["merged"].all()


@pytest.mark.slow
def test_a_slice_cut_off_by_bad_neighbours_still_joins_the_template():
    adata = shuffle(shuffle(tissue(n_slices=5), "s3"), "s4")
    assert list(tl.center_transforms(tl.center(adata, template="s1"))) == ["s1", "s2", "s5"]


def test_a_stale_alignment_is_redone(adata):
    with pytest.raises(InputError, match="No other slice matches"):
        tl.center(shuffle(adata[adata.obs["slice"] != "s3"].copy(), "s2"))


@pytest.mark.slow
def test_centres_stay_within_a_specimen():
    adata = tissue(n_slices=4)
    adata.obs["specimen"] = np.where(adata.obs["slice"].isin(["s1", "s2"]), "P", "Q")
    with pytest.raises(InputError, match="`specimen`: P, Q"):
        tl.center(adata)
    first, second = tl.center(adata, specimen="P"), tl.center(adata, template="s3")
    for centre in (first, second, first):
        tl.center_clusters(adata, centre, n_clusters=3)
    assert list(record(second)["slices"]["slice"]) == ["s3", "s4"]
    assert (adata.obs["center_cluster"].str[0] == adata.obs["specimen"]).all()
    tl.center(adata, template="s4")
    with pytest.raises(InputError, match="not the latest"):
        tl.center_clusters(adata, second)


def test_log_values_need_the_euclidean_cost(adata):
    adata.X = pp.log_normalize(adata.X)
    with pytest.raises(InputError, match="log-transformed"):
        tl.center(adata)
    centre = tl.center(adata, cost="euclidean")
    assert centre.X.max() <= adata.X.max()
    assert tl.markers(centre, "label")["p_adjusted"].min() < 1e-10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": "s11"}, "Did you mean 's1'"),
        ({"specimen": "nobody"}, "specimens has no"),
        ({"rank": 0}, "rank is 0"),
        ({"cost": "gkl"}, "Did you mean 'kl'"),
        ({"smoothing": 2}, "smoothing is 2"),
        ({"slice_weights": [1, 1]}, "3 numbers"),
        ({"slice_weights": {"s1": -1}}, "0 or more"),
        ({"slice_weights": [0, 0, 0]}, "all have weight 0"),
    ],
)
def test_bad_options(adata, options, message):
    with pytest.raises(InputError, match=message):
        tl.center(adata, **options)


def test_dlpfc_layers_and_held_out_counts(data_dir):
    adata = io.read_slices([data_dir / f"dlpfc/{number}.h5ad" for number in range(151673, 151677)])
    centre = tl.center(adata)
    tl.center_clusters(adata, centre, n_clusters=7)
    known = centre.obs.dropna(subset="label")
    assert adjusted_rand_score(known["label"], known["center_cluster"]) > 0.55
    assert tl.check_center(adata, centre)["merging_helps"].item()
    ranks = tl.markers(centre, "label").set_index(["group", "gene"])["rank"]
    assert (ranks[pd.MultiIndex.from_tuples([("L5", "PCP4"), ("WM", "MOBP"), ("L5", "TRABD2A")])] < 60).all()


@pytest.mark.slow
def test_counts_in_a_layer_other_keys_and_backed_files_give_the_same_centre(adata, tmp_path):
    def merge(data, **keys):
        centre = tl.center(data, **keys)
        tl.center_clusters(data, centre, n_clusters=5)
        return centre.X.toarray(), list(data.obs["center_cluster"])

    expected = merge(adata.copy())
    adata.write_h5ad(tmp_path / "slices.h5ad")
    scaled = adata.copy()
    scaled.layers["counts"], scaled.X = adata.X.tocsc(), stats.zscore(adata.X.toarray())
    adata.obs, adata.obsm["xy"] = adata.obs.rename(columns={"slice": "section"}), adata.obsm.pop("spatial")
    backed = anndata.read_h5ad(tmp_path / "slices.h5ad", backed="r")
    for found in (merge(scaled), merge(backed), merge(adata, slice_key="section", spatial_key="xy")):
        np.testing.assert_array_equal(found[0], expected[0])
        assert found[1] == expected[1]


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 0},
        {"alpha": 1},
        {"overlap": 0.5},
        {"rank": 1},
        {"slice_weights": [0, 1, 0], "template": "s1"},
    ],
)
@pytest.mark.slow
def test_extreme_options_and_empty_spots_give_a_finite_centre(adata, options):
    adata.X = sparse.diags(np.float32(np.arange(adata.n_obs) % 50 > 0)) @ adata.X
    centre = tl.center(adata, **options)
    tl.center_clusters(adata, centre)
    assert np.isfinite([centre.X.sum(), centre.obsm["X_nmf"].sum(), *record(centre)["objective"]]).all()
    assert adata.obs["center_cluster"].notna().all()
    assert centre.X[centre.obs["n_slices"].to_numpy() == 0].nnz == 0
    if "overlap" in options:
        np.testing.assert_allclose(np.sort(record(centre)["slices"]["overlap"]), [0.5, 0.5, 1])


def test_simulated_copies_of_a_real_slice(data_dir):
    folder = data_dir / "stahl_breast"
    source = io.read_slice(folder / "slice2.csv", coordinates=folder / "slice2_coor.csv")
    copies = {str(n): datasets.replicate(source, angle=n, pseudocount=2, rng=n) for n in (30, 60, 120)}
    adata = io.combine({"source": source} | copies)
    centre = tl.center(adata, slice_weights={"source": 0})
    for name, copy in copies.items():
        assert (
            block(adata, centre, name)[copy.obs["source_row"].to_numpy(), np.arange(copy.n_obs)].sum() > 0.7
        )
