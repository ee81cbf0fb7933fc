"""Spreading labels within results, and projecting new slices on them."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree
from scipy.stats import mannwhitneyu

import stkit
from stkit import InputError, tl
from stkit.datasets import layered_tissue
from stkit.embedding import smoothing
from tests.embedding.awkward import AWKWARD, awkward


@pytest.fixture(scope="module")
def results():
    """Two specimens of two slices, with rows shuffled."""
    adata = layered_tissue(n_spots=700, n_genes=100, batch=0.3)
    adata.obs["specimen"] = np.where(adata.obs["slice"].isin(["s1", "s2"]), "one", "two")
    adata = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    tl.align(adata)
    tl.embed(adata)
    return adata


@pytest.fixture
def adata(results):
    return results.copy()


def dabs(adata, name, rng):
    """Three dabs of twelve spots for each label of one slice. Other spots have no label."""
    xy, marked = adata.obsm["spatial"], np.zeros(adata.n_obs, bool)
    for rows in adata.obs.groupby(
        adata.obs["label"].where(adata.obs["slice"] == name), observed=True
    ).indices.values():
        marked[rows[KDTree(xy[rows]).query(xy[rng.choice(rows, 3)], min(12, len(rows)))[1]]] = True
    return adata.obs["label"].where(marked)


def right(adata, key):
    return (adata.obs[key].astype(str) == adata.obs["label"].astype(str)).to_numpy()


def auroc(scores, positive):
    return mannwhitneyu(scores[positive], scores[~positive])[0] / positive.sum() / (~positive).sum()


@pytest.mark.parametrize("units", [12_000, 300])
def test_dabs_label_every_slice_and_confidence_knows_where(adata, units, monkeypatch):
    monkeypatch.setattr(smoothing, "_POOLED_SPOTS", units)
    adata.obs["marks"] = dabs(adata, "s1", np.random.default_rng(0))
    bare = anndata.AnnData(obs=adata.obs, obsm=dict(adata.obsm), obsp=dict(adata.obsp), uns=adata.uns)
    tl.transfer_labels(bare, "marks")
    found = right(bare, "marks_transferred")
    assert found[adata.obs["marks"].notna()].all()
    assert pd.Series(found).groupby(adata.obs["slice"].to_numpy()).mean().min() > (
        0.9 if units > 1000 else 0.75
    )
    assert auroc(bare.obs["marks_transferred_confidence"].to_numpy(), found) > 0.7


def test_a_region_that_no_gene_marks_follows_the_alignment(adata):
    side = pd.Series(
        np.where(
            np.sin(40 * adata.obsm["spatial_true"][:, 0] / np.ptp(adata.obsm["spatial_true"]) / 4) > 0,
            "a",
            "b",
        ),
        adata.obs_names,
    )
    adata.obs["side"] = side.where(adata.obs["slice"] == "s1", "")
    tl.transfer_labels(adata, "side")
    assert set(adata.obs["side_transferred"]) == {"a", "b"}
    assert (adata.obs["side_transferred"] == side)[adata.obs["slice"] == "s2"].mean() > 0.9


def test_a_source_alone_is_read_and_reaches_other_specimens(adata):
    adata.obs["marks"] = adata.obs["label"].where(adata.obs["slice"] == "s2", "L1")
    tl.transfer_labels(adata, "marks", source="s2", key_added="found")
    assert pd.Series(right(adata, "found")).groupby(adata.obs["slice"].to_numpy()).mean().min() > 0.85
    adata.obs["marks"] = adata.obs["marks"].where(adata.obs["slice"] == "s2")
    with pytest.raises(InputError, match="'s1' has no labels"):
        tl.transfer_labels(adata, "marks", source="s1")


@pytest.mark.parametrize("source", [None, "s1"])
def test_numbers_stay_numbers(adata, source):
    first, codes = adata.obs["slice"] == "s1", adata.obs["label"].cat.codes
    depth = codes + np.random.default_rng(0).normal(0, 0.05, adata.n_obs)
    adata.obs["depth"], adata.obs["cluster"] = depth.where(first), (10 * codes).where(first)
    for key in ("depth", "cluster"):
        tl.transfer_labels(adata, key, source=source, key_added=f"new_{key}")
    np.testing.assert_allclose(adata.obs["new_depth"][first], depth[first], atol=1e-6)
    assert adata.obs["new_depth"].corr(depth) > 0.95 and adata.obs["new_depth"].notna().all()
    assert set(adata.obs["new_cluster"]) == set(10 * codes) and adata.obs["new_cluster"].dtype == float
    assert (adata.obs["new_cluster"] == 10 * codes).mean() > 0.85


def test_nothing_to_spread_or_too_much_is_refused(adata):
    adata.obs["none"], adata.obs["names"] = np.nan, adata.obs_names.where(adata.obs["slice"] != "s1")
    for key, message in {"none": "no labels", "names": "different labels", "lable": "'label'"}.items():
        with pytest.raises(InputError, match=message):
            tl.transfer_labels(adata, key)


@pytest.mark.slow
@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_slices_get_labels(case):
    adata = awkward(case)
    adata.obs["specimen"], adata.obs["marks"] = adata.obs["slice"], adata.obs["label"][::2]
    tl.embed(adata)
    first = adata[adata.obs["slice"] == "s1"].copy()
    tl.project(first, adata, "marks", key_added="projected")
    adata.X = None
    tl.transfer_labels(adata, "marks")
    assert adata.obs.filter(like="transferred").notna().all(axis=None)
    assert first.obs.filter(regex="projected|novelty").notna().all(axis=None)


def test_saved_results_label_a_slice_with_other_genes_and_mark_its_lesion(tmp_path):
    both = layered_tissue(n_slices=3, n_spots=900, n_genes=100, batch=0.3, lesion=[2])
    last = (both.obs["slice"] == "s3").to_numpy()
    reference, new = both[~last].copy(), both[last].copy()[:, np.arange(70)[::-1]].copy()
    new.var_names = [name.upper() for name in new.var_names[:-5]] + list("vwxyz")
    tl.embed(reference)
    reference.obs["domain"], reference.obs["depth"] = (
        reference.obs["label"],
        reference.obs["label"].cat.codes + 0.5,
    )
    stkit.io.save(reference, tmp_path / "results.h5ad")
    loaded = stkit.io.load(tmp_path / "results.h5ad")
    tl.project(new, loaded, "domain")
    tl.project(new, loaded, "depth")
    lesion = (new.obs["label"] == "lesion").to_numpy()
    assert right(new, "domain")[~lesion].mean() > 0.85 and new.obs["domain_confidence"].between(0, 1).all()
    assert new.obs["depth"][~lesion].corr(new.obs["label"].cat.codes[~lesion]) > 0.9
    assert (
        auroc(new.obs["novelty"].to_numpy(), lesion) > 0.95
        and (new.obs["novelty"][~lesion] > 0.5).mean() < 0.1
    )
    pd.testing.assert_frame_equal(loaded.obs, stkit.io.load(tmp_path / "results.h5ad").obs)
    new.var_names = [f"other{number}" for number in range(70)]
    with pytest.raises(InputError, match="the reference"):
        tl.project(new, loaded, "domain")


def test_a_slice_is_projected_alike_alone_and_with_others(results):
    reference, new = (results[results.obs["specimen"] == name].copy() for name in ("one", "two"))
    alone = new[new.obs["slice"] == "s4"].copy()
    for slices in (new, alone):
        tl.project(slices, reference, "label", key_added="found")
    columns = ["found", "found_confidence", "novelty"]
    pd.testing.assert_frame_equal(new.obs.loc[alone.obs_names, columns], alone.obs[columns])


def test_another_donors_layers_are_found_despite_their_other_shares(data_dir):
    reference = stkit.io.read_slice(data_dir / "dlpfc/151673.h5ad")
    new = stkit.io.read_slice(data_dir / "dlpfc_other_donor/151510.h5ad")
    tl.embed(reference)
    tl.project(new, reference, "label", key_added="found")
    assert right(new, "found")[new.obs["label"].notna()].mean() > 0.75
