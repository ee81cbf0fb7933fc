"""The default embedding and its domains, on known truth, noise and real tissue."""

import os
import subprocess
import sys

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import adjusted_rand_score, roc_auc_score

import stkit
from stkit import InputError, tl
from stkit.datasets import layered_tissue
from stkit.embedding import smoothing
from stkit.tl import _domains


def ari(adata):
    known = adata.obs.dropna(subset="label")
    return adjusted_rand_score(known["label"], known["domain"])


def analysed(adata, **options):
    tl.embed(adata)
    tl.domains(adata, **options)
    return adata


def record(adata):
    return adata.uns["stkit"]["domains"]["domain"]


@pytest.fixture(scope="module")
def fitted():
    """Two donors, of whom one has a lesion, with rows shuffled."""
    adata = layered_tissue(n_slices=2, n_spots=1200, lesion=[1], batch=0.4)
    adata = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    adata.obs["donor"] = adata.obs["slice"].map({"s1": "well", "s2": "ill"})
    return analysed(adata, n_domains=7)


def test_domains_are_recovered_and_one_donors_own_is_flagged(fitted):
    assert ari(fitted) > 0.85
    assert fitted.obs["domain"].value_counts(sort=False).is_monotonic_decreasing
    lesion = fitted.obs["domain"][fitted.obs["label"] == "lesion"].mode()[0]
    assert record(fitted)["single_donor"].to_numpy().tolist() == [[lesion, "ill"]]
    table = tl.domain_sharing(fitted, by="donor")
    assert set(table["domain"][table["status"] != "shared"]) == {lesion}


def test_confidence_is_low_at_wrong_spots(fitted):
    obs = fitted.obs
    commonest = pd.crosstab(obs["domain"], obs["label"]).idxmax(axis=1)
    right = commonest[obs["domain"]].to_numpy(str) == obs["label"].to_numpy(str)
    assert obs["domain_confidence"].between(0, 1).all()
    assert roc_auc_score(right, obs["domain_confidence"]) > 0.7


def test_a_saved_tree_gives_nested_cuts_and_splits_without_a_refit(fitted, tmp_path, monkeypatch):
    stkit.io.save(fitted, tmp_path / "results.h5ad")
    adata = stkit.io.load(tmp_path / "results.h5ad")
    monkeypatch.delattr(_domains, "find_domains")
    tl.domains(adata, n_domains=12, key_added="finer")
    table = pd.crosstab(adata.obs["finer"], adata.obs["domain"])
    assert len(table) == 12 and ((table > 0).sum(axis=1) == 1).all()
    part = adata[::2]
    assert set(_domains.stored_tree(part).split((part.obs["domain"] == "1").to_numpy(), 3)) == {0, 1, 2}


@pytest.mark.parametrize("change", ["embedding", "positions", "rng", "rows"])
def test_the_tree_is_refitted_when_an_input_changes(fitted, monkeypatch, change):
    adata = fitted[1:].copy() if change == "rows" else fitted.copy()
    adata.obsm["X_tacos"][0] += change == "embedding"
    adata.obsm["spatial"][0] += change == "positions"
    monkeypatch.delattr(_domains, "find_domains")
    with pytest.raises(NameError, match="find_domains"):
        tl.domains(adata, rng=int(change == "rng"))


def test_a_new_embedding_removes_the_tree_and_names_its_batches(fitted):
    adata = fitted.copy()
    tl.embed(adata, batch_key="donor")
    assert _domains.stored_tree(adata) is None
    adata.obs["donor"] = adata.obs["lab"] = np.where(np.arange(adata.n_obs), "A", None)
    with pytest.raises(InputError, match=r"'lab'.*missing"):
        tl.embed(adata, batch_key="lab")


@pytest.mark.parametrize("kind", ["noise", "shuffled"])
def test_data_without_spatial_structure_give_one_domain_and_say_why(kind):
    adata, rng = layered_tissue(n_slices=1, n_spots=300, n_genes=3000), np.random.default_rng(0)
    if kind == "noise":
        adata.X = np.float32(rng.poisson(0.3, adata.shape))
    else:
        adata.obsm["spatial"] = rng.permutation(adata.obsm["spatial"])
    assert record(analysed(adata))["n_domains"] == 1 and "random" in record(adata)["reason"]


def test_thin_distinct_layers_are_not_averaged_away():
    assert ari(analysed(layered_tissue(n_slices=1, n_spots=350), n_domains=6)) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mixture", "leiden", "louvain"])
def test_single_clusterings_give_the_number_asked_and_follow_the_layers(fitted, method):
    adata = fitted.copy()
    tl.domains(adata, n_domains=7, method=method)
    assert record(adata)["n_domains"] == 7 and ari(adata) > 0.25


def test_mingled_cell_types_give_regions_unless_positions_are_ignored():
    rng = np.random.default_rng(0)
    xy = rng.random((2500, 2))
    region = (3 * xy[:, 0]).astype(int)
    types = np.where(rng.random(2500) < 0.5, region, rng.integers(6, size=2500))
    obs = pd.DataFrame({"label": region, "type": types.astype(str)}, np.arange(2500).astype(str))
    adata = anndata.AnnData(obs=obs, obsm={"spatial": xy})
    tl.domains(adata, n_domains=3, embedding_key="type", spatial_key=None)
    as_it_is = ari(adata)
    tl.domains(adata, n_domains=3, embedding_key="type")
    assert as_it_is < 0.4 and ari(adata) > 0.8


def test_shallow_bins_are_pooled_and_each_gets_a_domain(monkeypatch):
    monkeypatch.setattr(smoothing, "_POOLED_SPOTS", 1500)
    adata = analysed(layered_tissue(n_slices=1, n_spots=20_000, depth=20), n_domains=6)
    assert adata.uns["stkit"]["embeddings"]["X_tacos"]["slices"]["pooled"][0] > 10
    assert adata.obs["domain"].notna().all() and ari(adata) > 0.7


def test_storage_labels_and_unmeasured_genes_change_nothing():
    adata = layered_tissue(n_slices=2, n_spots=200, n_genes=40)
    obs, obsm, counts = adata.obs[["slice"]], {"spatial": adata.obsm["spatial"]}, adata.X.toarray()
    panel = adata.obs["slice"].cat.codes.to_numpy()
    wider = anndata.AnnData(np.c_[counts, np.float32(50 * panel)], obs.assign(panel=panel), obsm=obsm)
    wider.varm["measured"] = np.c_[np.arange(41) < 40, np.ones(41, bool)]
    tl.embed(adata)
    for other in (anndata.AnnData(sparse.csc_matrix(counts), obs.copy(), obsm=obsm), wider):
        tl.embed(other)
        np.testing.assert_array_equal(other.obsm["X_tacos"], adata.obsm["X_tacos"])


@pytest.mark.slow
def test_only_good_alignments_are_used():
    adata = layered_tissue(n_slices=2, n_spots=600)
    tl.align(adata)
    tl.embed(adata, use_alignment=False, key_added="alone")
    tl.embed(adata)
    assert not np.allclose(adata.obsm["X_tacos"], adata.obsm["alone"])
    adata.uns["stkit"]["alignment"]["pairs"]["verdict"] = "doubtful"
    tl.embed(adata)
    np.testing.assert_array_equal(adata.obsm["X_tacos"], adata.obsm["alone"])


@pytest.mark.slow
def test_one_thread_and_two_give_identical_results():
    script = (
        "import stkit, zlib; a = stkit.datasets.layered_tissue(n_slices=2, n_genes=600);"
        "stkit.tl.embed(a); stkit.tl.domains(a);"
        "print(zlib.crc32(a.obsm['X_tacos'].tobytes() + a.obs['domain_confidence'].to_numpy().tobytes()))"
    )
    names = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"
    environments = (os.environ | dict.fromkeys(names, count) for count in "12")
    one, two = (subprocess.check_output([sys.executable, "-c", script], env=env) for env in environments)
    assert one == two


def test_identical_spots_support_one_domain(caplog):
    adata = anndata.AnnData(obs=pd.DataFrame(index=list("abcdef")), obsm={"X_tacos": np.ones((6, 2))})
    tl.domains(adata, n_domains=3)
    assert "only 1 of 3" in caplog.text


@pytest.mark.parametrize("options", [{"n_domains": 0}, {"resolution": 1}, {"method": "leidne"}])
def test_bad_options_are_named(fitted, options):
    with pytest.raises(InputError, match=next(iter(options))):
        tl.domains(fitted, **options)


def test_cortex_layers_are_found(data_dir):
    assert ari(analysed(stkit.io.read_slices(sorted(data_dir.glob("dlpfc/*.h5ad"))), n_domains=7)) > 0.5


def test_patients_share_domains(data_dir):
    adata = analysed(stkit.io.read_slices(sorted(data_dir.glob("her2_annotated/*.h5ad"))))
    table = tl.domain_sharing(adata).query("fraction >= 0.05")
    assert ari(adata) > 0.2 and (table["domain"].value_counts() >= 3).sum() >= 3
