import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import special, stats

from stkit import InputError, io, tl
from stkit.metrics.replicates import share_test
from tests import designs


def study(design, seed=0):
    """A slice for each (specimen, condition). Specimens vary; ill ones raise ten genes 8-fold in x."""
    rng = np.random.default_rng(seed)
    base, domain = rng.uniform(0.5, 4, 400), np.tile(["x", "y"], 30)
    own = {specimen: np.exp(rng.normal(0, 0.25, 400)) for specimen, _ in design}
    counts, obs = [], []
    for number, (specimen, condition) in enumerate(design):
        rates = np.tile(base * own[specimen] * rng.uniform(0.5, 2), (60, 1))
        rates[domain == "x", :10] *= 8 if condition == "ill" else 1
        counts.append(rng.poisson(rates))
        obs.append(
            pd.DataFrame(
                {"slice": str(number), "specimen": specimen, "condition": condition, "domain": domain}
            )
        )
    return AnnData(np.float32(np.vstack(counts)), obs=pd.concat(obs, ignore_index=True).rename(index=str))


UNPAIRED = list(zip("ABCDEF", ["control"] * 3 + ["ill"] * 3, strict=True))
PAIRED = [(specimen, condition) for specimen in "ABC" for condition in ("control", "ill")]


@pytest.mark.parametrize(
    ("design", "note"), [(UNPAIRED, ""), (UNPAIRED * 3, ""), (PAIRED, "Paired within donors.")]
)
def test_finds_the_change_and_keeps_the_error_rate(design, note):
    table = tl.compare_conditions(study(design))
    changed = (table["group"] == "x") & (table["gene"].astype(int) < 10)
    assert (table["p_adjusted"][changed] < 0.01).all()
    assert table["log2_fold_change"][changed].mean() == pytest.approx(3, abs=0.3)
    assert 0.02 < (table["p_value"][~changed] < 0.05).mean() < 0.09
    assert set(table["n_condition"]) == set(table["n_reference"]) == {3}
    assert set(table["note"]) == {note}


@pytest.mark.parametrize(
    "design",
    [
        [("A", "control"), ("B", "ill")] * 4,
        PAIRED[:2] * 4,
        UNPAIRED[:4],
        [*PAIRED[:2], ("B", "ill"), ("C", "control")],
    ],
)
def test_more_slices_are_no_replicates(design, caplog):
    table = tl.compare_conditions(study(design))
    assert table["p_value"].isna().all()
    assert table["note"].str.contains("donors").all()
    assert "donors" in caplog.text
    assert set(table.query("group == 'x'")["gene"][:10]) == set(map(str, range(10)))


def test_reference_sets_the_sign_and_a_missing_domain_is_named():
    adata = study(UNPAIRED)
    adata = adata[(adata.obs["domain"] == "x") | (adata.obs["condition"] == "ill")]
    table = tl.compare_conditions(adata, reference="ill")
    assert table["log2_fold_change"].iloc[0] < -2
    assert table.query("group == 'y'")["note"].item().startswith("Not compared")


def test_bad_conditions():
    with pytest.raises(InputError, match="fewer than two conditions"):
        tl.compare_conditions(study(UNPAIRED[:3]))
    with pytest.raises(InputError, match="Did you mean 'control'"):
        tl.compare_conditions(study(UNPAIRED), reference="contrl")


def test_blocks_of_one_donor_are_one_replicate_and_pairs_follow_the_donor():
    adata = study(UNPAIRED)
    adata.obs["donor"] = adata.obs["condition"]
    assert tl.compare_conditions(adata)["p_value"].isna().all()
    adata.obs["donor"] = adata.obs["specimen"].map(dict(zip("ABCDEF", "pqrpqr", strict=True)))
    assert set(tl.compare_conditions(adata)["note"]) == {"Paired within donors."}


def test_the_reference_is_the_first_condition_given():
    adata = study(UNPAIRED[::-1])
    for column, first in (
        (adata.obs["condition"], "ill"),
        (pd.Categorical(adata.obs["condition"]), "ill"),
        (pd.Categorical(adata.obs["condition"], ordered=True), "control"),
    ):
        adata.obs["condition"] = column
        assert set(tl.compare_conditions(adata, None)["reference"]) == {first}


def test_the_whole_tissue_is_one_group_of_all_spots():
    adata = study(UNPAIRED)
    adata.obs["domain"] = "all"
    pd.testing.assert_frame_equal(tl.compare_conditions(adata, None), tl.compare_conditions(adata))


def test_a_gene_is_compared_only_where_it_was_measured():
    adata = study(UNPAIRED * 2)
    slices = adata.obs["slice"].astype(int).to_numpy()
    measured = np.ones((adata.n_vars, 12), bool)
    measured[20:60, [3, 4, 5]] = False  # in one of each ill donor's two slices
    measured[60, [3, 9]] = measured[61, [3, 4, 9, 10]] = measured[62, [3, 4, 5, 9, 10, 11]] = False
    adata.X = adata.X * measured.T[slices]
    adata.varm["measured"], adata.obs["panel"] = measured, slices
    table = tl.compare_conditions(adata, None).set_index("gene")
    assert table["log2_fold_change"][list(map(str, range(20, 60)))].mean() == pytest.approx(0, abs=0.15)
    assert list(table["n_condition"][["20", "60", "61"]]) == [3, 2, 1]
    assert list(table["p_value"][["60", "61"]].isna()) == [False, True]
    assert "62" not in table.index


@pytest.mark.slow
@pytest.mark.parametrize(("design", "formula"), [(UNPAIRED, "~condition"), (PAIRED, "~specimen + condition")])
def test_agrees_with_pydeseq2(design, formula):
    dds, ds = (pytest.importorskip(f"pydeseq2.{part}") for part in ("dds", "ds"))
    adata = study(design)[:, :150]
    sums = adata.to_df().groupby(adata.obs["slice"]).sum().astype(int)
    fit = dds.DeseqDataSet(
        counts=sums, metadata=adata.obs.groupby("slice").first(), design=formula, quiet=True, n_cpus=1
    )
    fit.deseq2()
    expected = ds.DeseqStats(fit, contrast=["condition", "ill", "control"], quiet=True, n_cpus=1)
    expected.summary()
    table = tl.compare_conditions(adata, None).set_index("gene").join(expected.results_df)
    np.testing.assert_allclose(table["log2_fold_change"], table["log2FoldChange"], atol=0.1)
    assert ((table["p_adjusted"] < 0.05) == (table["padj"] < 0.05)).mean() > 0.97


@pytest.fixture(scope="module")
def pool(data_dir):
    return io.read_slices([data_dir / f"dlpfc/{name}.h5ad" for name in (151673, 151674)])


@pytest.mark.parametrize("spread", [0, 0.25])
@pytest.mark.parametrize("design", designs.NULL_DESIGNS)
def test_null_designs_of_real_counts_find_nothing(pool, design, spread):
    adata = designs.study(pool, designs.NULL_DESIGNS[design], np.random.default_rng(0), spread=spread)
    table = tl.compare_conditions(adata, None)
    assert 0.01 < (table["p_value"] < 0.05).mean() < 0.07
    assert (table["p_adjusted"] < 0.05).sum() <= 3


@pytest.mark.parametrize("design", ["3 against 3", "one tiny donor", "1,000 spots against 30", "3 pairs"])
def test_a_planted_change_reads_true(pool, design):
    raised = np.argsort(-np.ravel(pool.X.sum(axis=0)))[:1000:10]
    adata = designs.study(pool, designs.NULL_DESIGNS[design], np.random.default_rng(0), raised=raised)
    changes = tl.compare_conditions(adata, None).set_index("gene")["log2_fold_change"]
    assert changes[pool.var_names[raised]].median() == pytest.approx(2, abs=0.2)


def test_composition_is_a_t_test_of_logit_shares():
    adata = designs.cohort(designs.domain_sizes(np.random.default_rng(0), 2))
    shares = tl.composition(adata).query("group == '0'")
    expected = pd.crosstab(adata.obs["donor"], adata.obs["domain"], normalize="index")[0]
    np.testing.assert_allclose(shares["share"], expected[shares["donor"].astype(int)])
    ill, control = expected.to_numpy()[4:], expected.to_numpy()[:4]
    row = tl.compare_composition(adata).set_index("group").loc["0"]
    assert (row["condition"], row["reference"], row["n_condition"]) == ("ill", "control", 4)
    assert row["log2_fold_change"] == pytest.approx(np.log2(ill.mean() / control.mean()), abs=0.01)
    assert row["p_value"] == pytest.approx(stats.ttest_ind(*map(special.logit, (ill, control))).pvalue, 0.05)
    adata.obs["donor"] = adata.obs["donor"].astype(int) % 4
    paired = tl.compare_composition(adata).set_index("group").loc["0", "p_value"]
    assert paired == pytest.approx(stats.ttest_rel(*map(special.logit, (ill, control))).pvalue, 0.05)


def test_composition_keeps_its_error_rate_and_has_power():
    rng, ill = np.random.default_rng(0), np.arange(8) >= 4
    null, doubled = (
        np.array([share_test(designs.domain_sizes(rng, fold), ill, False)[1] for _ in range(500)])
        for fold in (1, 2)
    )
    assert 0.02 < (null < 0.05).mean() < 0.07
    assert (doubled[:, 0] < 0.05).mean() > 0.8


def test_composition_of_a_lesion_and_without_replicates():
    adata = designs.cohort(designs.domain_sizes(np.random.default_rng(0)))
    adata = adata[(adata.obs["domain"] != 0) | (adata.obs["condition"] == "ill")].copy()
    assert (tl.composition(adata).query("group == '0'")["share"] == 0).sum() == 4
    lesion = tl.compare_composition(adata).iloc[0]
    assert lesion["p_adjusted"] < 0.001 and 5 < lesion["log2_fold_change"] < np.inf
    adata.obs["donor"] = adata.obs["condition"]
    assert tl.compare_composition(adata)["p_value"].isna().all()
