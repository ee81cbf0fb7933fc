"""The embedding verbs on simulated truth, awkward inputs and real tissue."""

import logging
import random
import subprocess
import sys
import tracemalloc

import anndata
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

import stkit
from stkit import InputError, tl
from stkit.datasets import layered_tissue


def small(**options):
    return layered_tissue(**{"n_slices": 2, "n_spots": 300, "n_genes": 40} | options)


def ari(adata):
    known = adata.obs.dropna(subset="label")
    return adjusted_rand_score(known["label"], known["domain"])


@pytest.fixture(scope="module")
def fitted():
    """Two healthy and two diseased specimens, with rows shuffled."""
    adata = layered_tissue(lesion=[2, 3], batch=0.4)
    adata = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    adata.obs["condition"] = np.where(adata.obs["slice"].isin(["s3", "s4"]), "disease", "healthy")
    tl.embed(adata)
    tl.domains(adata)
    return adata


def test_domains_and_their_number_are_recovered(fitted):
    assert list(fitted.obs["domain"].cat.categories) == list("1234567")
    assert fitted.obs["domain"].value_counts(sort=False).is_monotonic_decreasing
    assert ari(fitted) > 0.9


def test_a_region_found_only_in_disease_is_reported_as_such(fitted):
    lesion = fitted.obs["domain"][fitted.obs["label"] == "lesion"].mode()[0]
    table = tl.domain_sharing(fitted, by="condition")
    specific = table[(table["status"] != "shared") & table["present"]]
    assert specific[["domain", "group", "status"]].to_numpy().tolist() == [[lesion, "disease", "specific"]]
    assert set(tl.domain_sharing(fitted).query("domain == @lesion")["status"]) == {"partial"}


@pytest.mark.parametrize("share", [0.04, 0.3])
def test_a_domain_of_one_slice_survives(share):
    adata = layered_tissue(n_slices=2, batch=0.4)
    x = adata.obsm["spatial_true"][:, 0]
    own = (adata.obs["slice"] == "s2").to_numpy() & (x < np.quantile(x, share))
    counts, rng = adata.X.toarray(), np.random.default_rng(0)
    counts[own] = rng.poisson(counts.mean(axis=0) * rng.lognormal(0, 0.7, 200), (own.sum(), 200))
    adata.X = counts
    tl.embed(adata)
    tl.domains(adata, n_domains=7)
    found = adata.obs["domain"] == adata.obs["domain"][own].mode()[0]
    assert (found & own).sum() / (found | own).sum() > 0.85


def test_cells_give_regions_even_from_an_embedding_of_cell_types():
    adata = layered_tissue(n_slices=1, n_spots=3000, cells=True)
    tl.embed(adata)
    tl.domains(adata, n_domains=6)
    assert ari(adata) > 0.8
    x = stkit.pp.log_normalize(adata.X).toarray()
    adata.obsm["X_pca"] = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)[0][:, :15]
    tl.domains(adata, n_domains=6, embedding_key="X_pca", spatial_key=None)
    as_it_is = ari(adata)
    tl.domains(adata, n_domains=6, embedding_key="X_pca")
    assert as_it_is < 0.5 and ari(adata) > 0.75


def test_only_good_couplings_are_used_and_they_help_shallow_slices():
    adata = layered_tissue(n_slices=3, n_spots=1000, depth=40)
    tl.align(adata)
    scores = []
    for use in (True, False):
        tl.embed(adata, use_alignment=use, steps=25, key_added=str(use))
        tl.domains(adata, n_domains=6, embedding_key=str(use))
        scores.append(ari(adata))
    assert scores[0] > scores[1]
    adata.uns["stkit"]["alignment"]["pairs"]["verdict"] = "doubtful"
    tl.embed(adata, steps=25)
    np.testing.assert_array_equal(adata.obsm["X_tacos"], adata.obsm["False"])


def test_storage_and_labels_change_nothing_and_global_state_is_kept(tmp_path):
    adata = small()
    adata.write_h5ad(tmp_path / "a.h5ad")
    copies = [adata[:], anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")]
    for x in (adata.X.toarray(), adata.X.tocsc()):
        copies.append(anndata.AnnData(x, obs=adata.obs[["slice"]], obsm={"spatial": adata.obsm["spatial"]}))
    counts, states = adata.X.toarray(), (torch.get_rng_state(), random.getstate())
    for copy in [*copies, adata]:
        tl.embed(copy, steps=10)
        np.testing.assert_array_equal(copy.obsm["X_tacos"], copies[0].obsm["X_tacos"])
        assert "embeddings" in copy.uns["stkit"]
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    np.testing.assert_array_equal(adata.X.toarray(), counts)


@pytest.mark.parametrize(
    "change",
    [
        {"communities": "none"},
        {"communities": "expression"},
        {"communities": "embedding", "first_stage_steps": 5},
        {"spatial_weight": 0},
        {"triplet_weight": 0},
        {"reconstruction_weight": 0},
    ],
)
def test_every_part_reaches_the_result(change):
    adata = small()
    tl.embed(adata, steps=8)
    tl.embed(adata, steps=8, key_added="changed", **change)
    assert 1e-4 < abs(adata.obsm["changed"] - adata.obsm["X_tacos"]).max() < np.inf


def test_the_papers_preset_learns_and_training_stops_early():
    adata = small(n_genes=100)
    tl.embed(adata, preset="paper", steps=75)
    loss = adata.uns["stkit"]["embeddings"]["X_tacos"]["loss"]
    assert adata.obsm["X_tacos"].shape[1] == 50 and (np.diff(loss) < 0).all()
    tl.embed(adata, learning_rate=1e-9, steps=5000, min_steps=0, patience=1, batch_size=16)
    assert adata.uns["stkit"]["embeddings"]["X_tacos"]["steps"] < 500


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_slices_whose_variable_genes_barely_intersect_get_a_full_gene_set(preset):
    rng, slices = np.random.default_rng(0), {}
    for number in range(12):
        xy, rate = rng.random((60, 2)), np.tile(rng.uniform(3, 9, 400), (60, 1))
        rate[:, 10 * number : 10 * number + 10] *= 2 * (xy[:, :1] > 0.5)
        slices[f"s{number}"] = anndata.AnnData(np.float32(rng.poisson(rate)), obsm={"spatial": xy})
    adata = stkit.io.combine(slices)
    tl.embed(adata, preset=preset, n_genes=120, steps=2)
    genes = adata.uns["stkit"]["embeddings"]["X_tacos"]["genes"].astype(int)
    assert len(genes) == 120 and (genes < 120).mean() > 0.8


def awkward(case):
    adata = small(n_genes={"10 genes": 10, "1 gene": 1}.get(case, 40))
    counts, first = adata.X.toarray(), (adata.obs["slice"] == "s1").sum()
    if case == "identical rows":
        counts[:] = counts[0]
    elif case == "empty spots":
        counts[::3], counts[:, 0], counts[1, 1] = 0, 0, 1e6
    elif case == "an empty slice":
        counts[first:] = 0
    elif case == "one position":
        adata.obsm["spatial"][:first] = 5
    elif case == "collinear":
        adata.obsm["spatial"][:, 1] = 0
    adata.X = counts
    rows = {
        "20 spots": slice(first + 20),
        "1 spot": slice(first + 1),
        "3 in all": slice(first - 2, first + 1),
    }
    return adata[rows.get(case, slice(None))].copy()


@pytest.mark.parametrize(
    "case",
    [
        "20 spots",
        "1 spot",
        "3 in all",
        "10 genes",
        "1 gene",
        "identical rows",
        "empty spots",
        "an empty slice",
        "one position",
        "collinear",
    ],
)
def test_awkward_slices_give_every_spot_a_finite_result(case):
    adata = awkward(case)
    tl.embed(adata, preset="paper", steps=2, key_added="paper")
    tl.embed(adata, steps=5)
    tl.domains(adata, method="leiden")
    tl.domains(adata)
    tl.umap(adata)
    assert adata.obs["domain"].notna().all()
    for values in (
        *adata.obsm.values(),
        tl.denoise(adata).X,
        tl.benchmark(adata, embeddings=["paper"])["ARI"],
    ):
        assert np.isfinite(values).all()


def test_a_huge_nearly_empty_matrix_is_never_made_dense():
    rng, n = np.random.default_rng(0), 500_000
    places = rng.integers(n, size=20_000), rng.integers(5000, size=20_000)
    adata = anndata.AnnData(sparse.csr_matrix((np.ones(20_000, np.float32), places), (n, 5000)))
    adata.obsm["spatial"] = rng.random((n, 2))
    tracemalloc.start()
    tl.embed(adata, steps=2, communities="none")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.isfinite(adata.obsm["X_tacos"]).all() and peak < 2e9  # dense would be 10 GB


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: tl.embed(a, stpes=3), "Did you mean 'steps'"),
        (lambda a: tl.embed(a, preset="papre"), "Did you mean 'paper'"),
        (lambda a: tl.embed(a, temperature=0), "temperature is 0"),
        (lambda a: tl.embed(a, steps=1.5), "whole number"),
        (lambda a: tl.embed(a, drop_rates=(0.1, 1)), "two numbers"),
        (lambda a: tl.embed(a, device="abacus"), "device 'abacus'"),
        (lambda a: tl.domains(small()), "Run stkit.tl.embed"),
        (lambda a: tl.domains(a, n_domains=0), "n_domains is 0"),
        (lambda a: tl.domains(a, resolution=1), "resolution"),
        (lambda a: tl.denoise(a, genes=["gene1", "gnee2"]), "Did you mean 'gene2'"),
        (lambda a: tl.decode(small(), "gene1"), "no decoder"),
        (lambda a: tl.label_flows(a, source="s1", target="s9"), "has no 's9'"),
        (lambda a: tl.benchmark(a, label_key="lable"), "Did you mean 'label'"),
    ],
)
def test_bad_input_is_named(fitted, call, message):
    with pytest.raises(InputError, match=message):
        call(fitted)


def test_too_many_domains_for_identical_spots_is_logged(caplog):
    adata = anndata.AnnData(obs=pd.DataFrame(index=list("abcdef")), obsm={"X_tacos": np.ones((6, 2))})
    with caplog.at_level(logging.WARNING):
        tl.domains(adata, n_domains=3)
    assert "only 1 of 3" in caplog.text


def test_denoising_predicts_held_out_counts(fitted):
    first, counts = fitted.copy(), fitted.X.toarray().astype(int)
    first.X = np.float32(np.random.default_rng(0).binomial(counts, 0.5))
    seen, held_out = (np.log1p(1e4 * x / x.sum(axis=1, keepdims=True)) for x in (first.X, counts - first.X))
    tl.embed(first, steps=25)
    u, s, v = np.linalg.svd(seen - seen.mean(axis=0), full_matrices=False)
    guesses = tl.denoise(first).X, u[:, :15] * s[:15] @ v[:15] + seen.mean(axis=0), seen
    errors = [((guess - held_out) ** 2).mean() for guess in guesses]
    assert errors == sorted(errors)
    check = tl.check_denoising(fitted, max_spots=fitted.n_obs).set_index("method")["error"]
    np.testing.assert_allclose(check[["stkit", "Rank-15 PCA", "No denoising"]], errors, rtol=0.02)
    first.X *= 0.37
    assert tl.check_denoising(first).empty


def test_saved_results_decode_any_gene_without_torch(fitted, tmp_path):
    adata = fitted.copy()
    denoised = tl.denoise(adata, genes=["gene9", "gene2"])
    with pytest.raises(InputError):
        tl.embed(denoised)
    stkit.io.save(adata, tmp_path / "results.h5ad")
    script = (
        "import sys, numpy, stkit; a = stkit.io.load('results.h5ad')[::2, 5:];"
        "numpy.save('gene', stkit.tl.decode(a, 'gene2')); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "gene.npy"), denoised[::2, "gene2"].X, atol=1e-4)


def test_paga_matches_scanpy():
    import scanpy

    rng = np.random.default_rng(0)
    z = rng.normal(size=(600, 3))
    adata = anndata.AnnData(z, obsm={"X_tacos": z})
    adata.obs["band"] = pd.cut(z[:, 0], [-9, -1, 0, 0.5, 9], labels=list("abcd"))
    scanpy.pp.neighbors(adata, use_rep="X_tacos", method="gauss", transformer="sklearn")
    scanpy.tl.paga(adata, "band")
    table, expected = tl.paga(adata, "band"), adata.uns["paga"]["connectivities"].toarray()
    np.testing.assert_allclose(table["connectivity"], expected[np.triu_indices(4, 1)])
    assert list((table["source"] + table["target"])[table["in_tree"]]) == ["ab", "bc", "cd"]


def test_labels_flow_to_themselves(fitted):
    flows = tl.label_flows(fitted, source="s1", target="s3")
    assert flows["spots"].sum() == (fitted.obs["slice"] == "s1").sum()
    assert (flows.query("source == target")["fraction"] > 0.7).sum() == 6


def test_the_benchmark_ranks_known_embeddings(fitted):
    adata = fitted.copy()
    adata.obsm["noise"] = np.random.default_rng(0).normal(size=(adata.n_obs, 5))
    table = tl.benchmark(adata, embeddings=["noise"], max_spots=1000).set_index("method")
    assert table.loc["stkit", "ARI"] > 0.9 and abs(table.loc["noise", "ARI"]) < 0.01
    assert table.loc["PCA", "bLISI"] < 0.1 < 0.6 < table.loc[["Harmony", "stkit"], "bLISI"].min()
    scores = tl.integration_scores(adata, max_spots=1000).set_index("score")["value"]
    assert scores["ARI"] == pytest.approx(ari(adata))
    assert set(tl.integration_scores(adata, label_key=None, max_spots=500)["score"]) == {
        "batch_entropy",
        "bLISI",
    }


def test_dlpfc_layers_are_found_and_linked_in_order(data_dir):
    adata = stkit.io.read_slices([data_dir / "dlpfc" / f"{name}.h5ad" for name in (151674, 151675)])
    tl.embed(adata)
    tl.domains(adata, n_domains=7)
    assert ari(adata) > 0.6
    tree = tl.paga(adata, "label").query("in_tree")
    assert list(tree["source"] + tree["target"]) == ["L1L2", "L2L3", "L3L4", "L4L5", "L5L6", "L6WM"]


def test_baristaseq_layers_beat_neighbour_averaged_pca(data_dir):
    adata = stkit.io.read_slices(sorted(data_dir.glob("visual_cortex/baristaseq_?.h5ad")))
    tl.embed(adata)
    tl.domains(adata, n_domains=6)
    baseline = tl.benchmark(adata, max_spots=200).set_index("method")["ARI"]["Neighbour-averaged PCA"]
    assert ari(adata) > baseline > 0.6


@pytest.mark.parametrize("n_slices", [1, 3])
def test_thin_distinct_layers_are_not_averaged_away(n_slices):
    adata = layered_tissue(n_slices=n_slices, n_spots=350, rng=5)
    tl.embed(adata)
    tl.domains(adata, n_domains=6)
    assert ari(adata) > 0.95
