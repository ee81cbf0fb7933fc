"""The summary, the methods and the sections, held against the stored results."""

import re
import tarfile
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import stkit
from stkit import InputError, pl, tl
from stkit.pipeline import Options, run
from stkit.report import sections

PARTS = [part for part in vars(sections).values() if hasattr(part, "__wrapped__")] + [sections.markers]


def plain(items):
    texts = [item for item in items if isinstance(item, str)]
    return " ".join(unescape(re.sub("<.*?>", " ", item, flags=re.S)) for item in texts)


def words(results):
    """What was found, what needs a look, and the methods paragraph."""
    found, concerns = (plain([item]) for item in sections.summary(results) if "stkit-box" in item)
    return found, concerns, plain(sections.methods(results)[:1])


def sentences(text, word):
    return [sentence for sentence in re.split(r"(?<=\.)\s+", text) if word in sentence.lower()]


def with_tables(adata, **tables):
    adata.uns["stkit"]["tables"] = tables
    return pl.Results(adata)


@pytest.fixture
def tissue():
    adata = stkit.datasets.layered_tissue(n_slices=3, n_spots=100, n_genes=20)
    adata.obs["domain"] = pd.Categorical(np.where(adata.obs["label"] == "WM", "2", "1"))
    return adata


def finish(folder, adata, **options):
    stkit.io.save(adata, folder / "input.h5ad")
    return pl.Results.load(
        run(stkit.io.sources([folder / "input.h5ad"]), folder / "out", Options(template=None, **options))
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bend", "warp", "flip"), [(0, True, False), (0.06, True, True), (0.06, False, False)]
)
def test_methods_name_the_warps_and_mirror_images_that_the_transforms_hold(bend, warp, flip, tmp_path):
    adata = stkit.datasets.layered_tissue(n_slices=3, n_spots=700, n_genes=100, bend=bend, posed=False)
    if not bend:  # exact copies, for which a warp is allowed and not needed
        adata = stkit.io.combine(
            {name: adata[adata.obs["slice"] == "s1"].copy() for name in ("s1", "s2", "s3")}
        )
    if flip:
        adata.obsm["spatial"][adata.obs["slice"] == "s3", 0] *= -1
    results = finish(tmp_path, adata, steps=["align"], warp=warp)
    found, _, methods = words(results)
    moves = tl.pair_transforms(results.adata)
    warped = [link for link, move in moves.items() if move.warped]
    mirrored = [link for link, move in moves.items() if np.linalg.det(move.matrix) < 0]
    assert bool(warped) == bool(sentences(methods, "warp")) == bool(bend and warp)
    assert mirrored == [("s2", "s3")] * flip
    assert re.findall(r"(s\d) onto (s\d)", " ".join(sentences(methods, "mirror"))) == [("s3", "s2")] * flip
    assert f"{(results.pairs['verdict'] == 'good').sum()} of {len(moves)} pairs" in found
    assert not any(
        sentences(methods, word) for word in ("rescaled", "landmark", "centre", "domain", "marker")
    )


@pytest.mark.slow
def test_methods_name_images_labels_and_landmarks_that_guided_the_alignment():
    adata = stkit.datasets.layered_tissue(n_slices=2, n_spots=400, n_genes=20, posed=False)
    adata.obsm["X_image"] = np.log1p(adata.X[:, :6].toarray())
    places = adata.obsm["spatial"][[0, 150, 300]]
    tl.align(adata, use_rep=["X_image", "label"], landmarks={("s1", "s2"): (places, places)})
    results = with_tables(adata, alignment_scores=tl.alignment_scores(adata))
    found, _, methods = words(results)
    (sentence,) = sentences(methods, "registered")
    assert all(word in sentence for word in ("images", "label", "landmarks")) and "expression" not in sentence
    assert "guided" in found and "scoring and display only" not in methods


def test_a_foreign_section_is_flagged_and_leads_nothing(results):
    full = results["full"]
    found, concerns, methods = words(full)
    assert full.stack_of("shuffled") == "shuffled"
    assert "shuffled" in sentences(concerns, "set aside")[0]
    assert "shuffled" in sentences(methods, "not stacked")[0]
    assert "shuffled" in sentences(methods, "merged")[0]
    assert f"{full.adata.obs['domain'].nunique()} domains" in found
    assert len(re.findall("ARI", found + concerns)) == 1
    assert f"ARI {full.table('domain_scores')['ARI'][0]:.2f}" in found

    # The foreign section becomes a domain with the strongest marker, and has the most of every gene.
    adata = full.adata.copy()
    foreign = (adata.obs["slice"] == "shuffled").to_numpy()
    adata.obs["domain"] = pd.Categorical(np.select([foreign, adata.obs["label"] == "L3"], ["1", "2"], "3"))
    counts = adata.X.toarray()
    counts[foreign, 5] += 500
    adata.X = type(adata.X)(counts)
    markers = tl.markers(adata)
    changed = with_tables(adata, markers=markers)
    assert markers["gene"][0] == adata.var_names[5]
    found, concerns, _ = words(changed)
    assert not re.search(rf"\b{adata.var_names[5]}\b", sentences(found, "marker")[0])
    assert sentences(concerns, "domain 1")
    drawn = "".join(map(pl.page.to_html, sections.markers(changed, genes=adata.var_names[5])))
    assert f"{adata.var_names[5]} in " in drawn
    assert "in shuffled" not in drawn


@pytest.mark.slow
def test_conditions_and_edits_are_reported_as_stored(tmp_path):
    adata = stkit.datasets.layered_tissue(n_slices=6, n_spots=200, n_genes=40, lesion=[3, 4, 5])
    adata.obs["specimen"] = adata.obs["slice"]
    adata.obs["condition"] = np.where(adata.obs["slice"].cat.codes < 3, "well", "ill")
    counts = adata.X.toarray()
    counts[adata.obs["condition"] == "ill", :3] *= 5
    adata.X = counts
    results = finish(tmp_path, adata, steps=["markers"], n_domains=4)
    found, concerns, methods = words(results)
    genes, shares = results.table("conditions"), results.table("composition_test")
    counts = genes[genes["p_adjusted"] < 0.05].groupby("group", observed=True).size()
    assert len(counts)
    said = re.findall(r"(\d+) in (?:domain|the whole) (\w+)", found)
    assert {group.replace("tissue", "all"): int(count) for count, group in said} == counts.to_dict()
    changed = shares[shares["p_adjusted"] < 0.05]
    expected = zip(
        changed["group"], np.where(changed["log2_fold_change"] > 0, "larger", "smaller"), strict=True
    )
    assert re.findall(r"domain (\d) is (\w+)", found) == list(expected)
    assert "donor" in sentences(methods, "negative binomial")[0]
    assert bool(sentences(methods, "contrastive")) == bool(results.record["embeddings"]["X_tacos"]["steps"])
    assert not any(sentences(found + concerns + methods, word) for word in ("edit", "transport", "paired"))

    name = pd.Categorical(np.where(results.adata.obs["domain"] == "1", "<b>tumour", None))
    stkit.io.Edits(results.adata, tmp_path / "out").label("name", name, who="ann", what="Named domain 1")
    edited = pl.Results.load(tmp_path / "out")
    found, concerns, methods = words(edited)
    assert "ann" in sentences(found, "edit")[0]
    assert sentences(concerns, "after the run") and sentences(methods, "edited")
    assert "<b>tumour" in plain(sections.domains(edited))


def test_one_domain_comes_with_its_reason():
    adata = stkit.datasets.layered_tissue(n_slices=1, n_spots=300, n_genes=10)
    adata.obsm["noise"] = np.random.default_rng(0).normal(size=(adata.n_obs, 5))
    tl.domains(adata, embedding_key="noise")
    _, concerns, methods = words(pl.Results(adata))
    assert adata.obs["domain"].nunique() == 1
    assert adata.uns["stkit"]["domains"]["domain"]["reason"] in concerns
    assert "noise" in sentences(methods, "one domain")[0]


def test_methods_count_pools_and_fitted_genes_as_recorded(results):
    adata, centre = results["full"].adata.copy(), results["full"].center.copy()
    assert not sentences(words(pl.Results(adata, centre))[2], "pool")
    adata.uns["stkit"]["embeddings"]["X_tacos"]["slices"]["pooled"] = 120.0
    for record in centre.uns["stkit"].get("centers", {"": centre.uns["stkit"].get("center")}).values():
        record["genes"] = 7
    methods = words(pl.Results(adata, centre))[2]
    assert "about 120." in sentences(methods, "summed into pools")[0]
    assert "7 of the genes" in sentences(methods, "factors")[0]


def test_a_domain_of_one_donor_is_flagged(tissue):
    tissue.obs["donor"] = tissue.obs["slice"].cat.rename_categories(["ann", "bob", "cy"])
    private = (tissue.obs["donor"] == "bob") & (tissue.obs["label"] == "WM")
    tissue.obs["kind"] = np.where(private, "tumour", "stroma")
    tl.domains(tissue, embedding_key="kind", n_domains=2, spatial_key=None)
    assert "domain 2" in sentences(words(pl.Results(tissue))[1], "donor bob")[0]


def test_a_gene_that_some_slices_lack_is_counted_and_drawn_where_it_was_measured(tissue):
    parts = {
        name: tissue[tissue.obs["slice"] == name, first:].copy() for name, first in [("s1", 1), ("s2", 0)]
    }
    results = pl.Results(stkit.io.combine(parts))
    assert "19 of the 20 genes" in words(results)[2]
    assert "gene1 in s2" in pl.page.to_html(sections.markers(results, genes="gene1"))


def test_only_significant_genes_are_findings_and_notes_name_their_domain(tissue):
    rows = [("1", "gene1", 0.001, ""), ("1", "gene2", 0.08, ""), ("2", "", np.nan, "Too few spots.")]
    conditions = pd.DataFrame(rows, columns=["group", "gene", "p_adjusted", "note"])
    conditions = conditions.assign(
        condition="ill", reference="well", log2_fold_change=1.0, n_condition=3, n_reference=3
    )
    markers = pd.DataFrame({"group": ["1", "2"], "gene": ["gene3", "gene4"], "p_adjusted": [1e-5, 0.47]})
    results = with_tables(tissue, conditions=conditions, markers=markers.assign(rank=1, log2_fold_change=1.0))
    found, concerns, _ = words(results)
    assert "1 in domain 1" in found
    assert "domain 2" in sentences(found, "not be tested")[0]
    assert "domain 2" in sentences(concerns, "no gene")[0]
    shown = found + plain(sections.conditions(results) + sections.markers(results))
    assert set(re.findall(r"gene\d", shown)) == {"gene1", "gene3"}


def test_benchmarks_compare_methods_on_the_same_pairs(tissue):
    rows = [("s1", "s2", "stkit", 0.5), ("s1", "s2", "PASTE", 0.6), ("s2", "s3", "stkit", 0.9)]
    benchmark = pd.DataFrame(rows, columns=["a", "b", "method", "plan_accuracy"]).assign(overlap=1.0)
    results = with_tables(tissue, alignment_benchmark=benchmark)
    assert "worse" in sentences(words(results)[1], "paste")[0]
    shown = plain(sections.alignment_scores(results))
    assert "0.500" in shown and "0.700" not in shown
    assert pl.GLOSSARY["PASTE"] in shown


def test_an_old_benchmark_on_unequal_spots_ranks_nothing():
    adata = stkit.datasets.layered_tissue(n_slices=2, n_spots=5500, n_genes=10)
    benchmark = pd.DataFrame(
        {"a": "s1", "b": "s2", "method": ["stkit", "PASTE"], "plan_accuracy": [0.9, 0.6]}
    )
    results = with_tables(adata, alignment_benchmark=benchmark)
    assert "PASTE" not in plain(sections.summary(results) + sections.alignment_scores(results))


def test_an_unknown_gene_is_an_error_that_suggests_the_right_one(tissue):
    with pytest.raises(InputError, match=r"'gen12'.*'gene12'"):
        sections.markers(pl.Results(tissue), genes="gene1, gen12")


def test_each_domain_is_given_its_commonest_label(tissue):
    inside = tissue.obs["label"][tissue.obs["domain"] == "1"].value_counts(normalize=True)
    shown = " ".join(plain(sections.domains(pl.Results(tissue))).split())
    assert f"{inside.index[0]} {inside.iloc[0]:.3f}" in shown
    assert "WM 1.000" in shown


def test_a_table_of_a_new_step_is_shown_and_explained(tissue):
    shown = plain(sections.others(with_tables(tissue, new_step=pd.DataFrame({"auc": [0.731]}))))
    assert all(part in shown for part in ("New step", "0.731", pl.GLOSSARY["auc"]))


def test_format_1_is_described_as_it_ran(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "io/stored/format_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    results = pl.Results.load(tmp_path)
    methods, made = words(results)[2], results.record["embeddings"]["X_tacos"]
    assert f"{made['steps']} steps" in sentences(methods, "contrastive")[0]
    assert all(sentences(methods, word) for word in ("warp", "mixture", "wilcoxon"))
    assert not any(sentences(methods, word) for word in ("consensus", "poisson", "donor", "pooled"))
    assert not any(
        "stkit-note" in str(item) for item in pl.sections.domains(results) + pl.sections.markers(results)
    )


def test_sections_say_what_is_missing_and_draw_the_rest(results):
    def notes(name):
        items = {part.__name__: part(results[name]) for part in PARTS}
        return {part: plain(item for item in own if "stkit-note" in str(item)) for part, own in items.items()}

    lone, aligned = notes("lone"), notes("aligned")
    assert all("only one slice" in lone[name] for name in ("pairs", "stack", "center"))
    assert all("labels in two slices" in said["alignment_scores"] for said in (lone, aligned))
    assert all("not asked for" in aligned[name] for name in ("center", "domains", "markers", "denoising"))
    assert not any([lone["domains"], lone["markers"], aligned["pairs"], aligned["stack"]])


def test_a_long_series_draws_a_few_slices_and_lists_all():
    adata = stkit.datasets.layered_tissue(n_slices=100, n_spots=30, n_genes=10)
    maps, *rest = sections.quality(with_tables(adata, quality=stkit.pp.quality(adata)))
    assert len(maps) == 10
    assert "10 of 100 slices" in plain(rest)
    assert " s100 " in plain(rest)


def test_labels_that_no_two_slices_share_are_flagged_and_not_scored(results):
    adata = results["full"].adata.copy()
    adata.obs["label"] = adata.obs["label"].astype(str) + adata.obs["slice"].astype(str)
    assert tl.alignment_scores(adata).empty
    changed = with_tables(adata)
    assert "occur in no other slice" in words(changed)[1]
    assert "no aligned pair has a label in common" in plain(sections.alignment_scores(changed))
