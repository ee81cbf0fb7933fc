"""The verbs that read an embedding: denoising, UMAP, PAGA, flows and scores."""

import subprocess
import sys

import anndata
import numpy as np
import pandas as pd
import pytest

import stkit
from stkit import InputError, tl
from stkit.datasets import layered_tissue
from tests.embedding.awkward import AWKWARD, awkward


@pytest.fixture(scope="module")
def fitted():
    adata = layered_tissue(n_slices=3, n_spots=800, batch=0.4)
    adata = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    tl.embed(adata)
    tl.domains(adata, n_domains=6)
    return adata


@pytest.mark.slow
@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_slices_give_every_spot_a_finite_result(case):
    adata = awkward(case)
    tl.embed(adata)
    tl.umap(adata)
    tl.check_denoising(adata)
    for values in (adata.obsm["X_umap"], tl.denoise(adata).X, tl.benchmark(adata)["ARI"]):
        assert np.isfinite(values).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: tl.denoise(a, genes=["gene1", "gnee2"]), "Did you mean 'gene2'"),
        (lambda a: tl.decode(a, "gene1"), "no decoder"),
        (lambda a: tl.label_flows(a, source="s1", target="s9"), "has no 's9'"),
        (lambda a: tl.benchmark(a, label_key="lable"), "Did you mean 'label'"),
    ],
)
def test_bad_input_is_named(fitted, call, message):
    with pytest.raises(InputError, match=message):
        call(fitted)


def test_denoising_predicts_held_out_counts(fitted):
    first, counts = fitted.copy(), fitted.X.toarray().astype(int)
    first.X = np.float32(np.random.default_rng(0).binomial(counts, 0.5))
    seen, held_out = (np.log1p(1e4 * x / x.sum(axis=1, keepdims=True)) for x in (first.X, counts - first.X))
    tl.embed(first)
    u, s, v = np.linalg.svd(seen - seen.mean(axis=0), full_matrices=False)
    guesses = tl.denoise(first).X, u[:, :15] * s[:15] @ v[:15] + seen.mean(axis=0), seen
    errors = [((guess - held_out) ** 2).mean() for guess in guesses]
    assert errors == sorted(errors)
    check = tl.check_denoising(fitted, max_spots=fitted.n_obs).set_index("method")["error"]
    np.testing.assert_allclose(check[["stkit", "Rank-15 PCA", "No denoising"]], errors, rtol=0.02)
    first.X *= 0.37
    assert tl.check_denoising(first).empty


def test_unmeasured_genes_are_neither_fitted_as_zero_nor_decoded(fitted):
    whole, partial = fitted.copy(), fitted.copy()
    lacking, genes = (fitted.obs["slice"] == "s2").to_numpy(), list(fitted.var_names[:10])
    counts = fitted.X.toarray()
    counts[lacking, :10] = 0
    partial.X, partial.obs["panel"] = counts, lacking.astype(int)
    partial.varm["measured"] = np.c_[np.ones(fitted.n_vars, bool), np.arange(fitted.n_vars) >= 10]
    expected, found = (tl.denoise(adata, genes=genes).X for adata in (whole, partial))
    assert np.isnan(found[lacking]).all() and np.isnan(tl.decode(partial[lacking], genes[0])).all()
    measured = stkit.pp.log_normalize(fitted.X)[~lacking, :10].toarray()
    np.testing.assert_allclose(found[~lacking].mean(axis=0), measured.mean(axis=0), atol=0.05)
    assert np.corrcoef(found[~lacking].ravel(), expected[~lacking].ravel())[0, 1] > 0.9
    assert not set(genes) & set(tl.denoise(partial).var_names)


@pytest.mark.slow
def test_the_default_path_needs_no_torch_and_saved_results_decode_any_gene(fitted, tmp_path):
    adata = fitted.copy()
    denoised = tl.denoise(adata, genes=["gene9", "gene2"])
    with pytest.raises(InputError):
        tl.embed(denoised)
    stkit.io.save(adata, tmp_path / "results.h5ad")
    script = (
        "import sys, numpy; from stkit import io, tl; a = io.load('results.h5ad');"
        "numpy.save('gene', tl.decode(a[::2, 5:], 'gene2')); a = a[::4].copy();"
        "[verb(a) for verb in (tl.paga, tl.embed, tl.umap, tl.fit_decoder, tl.check_denoising, tl.benchmark)];"
        "assert not {'torch', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "gene.npy"), denoised[::2, "gene2"].X, atol=1e-4)


@pytest.mark.slow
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
    assert (flows.query("source == target")["fraction"] > 0.6).sum() == 6


@pytest.mark.slow
def test_the_benchmark_scores_the_shown_domains_and_clusters_the_others_alike(fitted):
    adata = fitted.copy()
    adata.obsm["noise"] = np.random.default_rng(0).normal(size=(adata.n_obs, 5))
    adata.obsm["copy"] = adata.obsm["X_tacos"].copy()
    tl.domains(adata, n_domains=4)
    table = tl.benchmark(adata, embeddings=["noise", "copy"], max_spots=1000).set_index("method")
    scores = tl.integration_scores(adata, max_spots=1000).set_index("score")["value"]
    assert table.loc["stkit", "ARI"] == scores["ARI"] and (table["n_domains"] == 4).all()
    assert table.loc["copy", "ARI"] == pytest.approx(scores["ARI"], abs=0.1)
    assert table.loc["copy", "bLISI"] == table.loc["stkit", "bLISI"]
    assert abs(table.loc["noise", "ARI"]) < 0.02
    assert (
        table.loc["PCA", "bLISI"]
        < min(table.loc["Harmony", "bLISI"], 0.1)
        < 0.6
        < table.loc["stkit", "bLISI"]
    )
    assert list(tl.benchmark(adata, label_key=None, max_spots=200)) == ["method", "batch_entropy", "bLISI"]


def test_paga_links_the_cortex_layers_in_order(data_dir):
    adata = stkit.io.read_slices([data_dir / "dlpfc" / f"{name}.h5ad" for name in (151674, 151675)])
    tl.embed(adata)
    tree = tl.paga(adata, "label").query("in_tree")
    assert list(tree["source"] + tree["target"]) == ["L1L2", "L2L3", "L3L4", "L4L5", "L5L6", "L6WM"]


def test_a_gene_that_one_slice_does_not_express_is_denoised_by_default(fitted):
    adata, counts = fitted.copy(), fitted.X.toarray()
    counts[adata.obs["slice"] == "s1", 0] = 0
    adata.X = counts
    assert tl.denoise(adata).var_names.equals(adata.var_names)
