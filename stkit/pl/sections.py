"""The parts of a report. Each takes `Results` and returns items for `pl.show`, or a note on what is missing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any

import numpy as np
import pandas as pd

from stkit import keys
from stkit.errors import InputError
from stkit.pl import _charts, _stack, _tissue, _words
from stkit.pl._dots import Paint
from stkit.pl._results import Results
from stkit.pl._style import grid, palette, sample
from stkit.pl.page import Html, badge, bullets, table, text, tiles

Items = Iterator[Any]
_MOST_FINDINGS = 10


def _section(build: Callable[..., Items]) -> Callable[..., list[Any]]:
    @wraps(build)
    def built(*data: Any, **options: Any) -> list[Any]:
        items: list[Any] = []
        try:
            items.extend(build(*data, **options))
        except InputError as missing:
            items.append(text(missing, "note"))
        return items

    return built


def _heading(title: str, verdict: str | None = None) -> Html:
    return text(
        Html(text(title, "name", "span") + (f" {badge(verdict)}" if verdict else "")), "heading", "h3"
    )


def _maps(results: Results, color: Any, most: int, **options: Any) -> Items:
    """Every slice, or `most` of them spread along the series."""
    names = list(results.slices)
    shown = [names[n] for n in np.linspace(0, len(names) - 1, min(most, len(names))).round().astype(int)]
    columns = 3 if len(shown) in (5, 6, 9) else 4
    size = 340 if len(shown) < 3 else 280 if min(columns, len(shown)) == 3 else 215
    yield _tissue.spatial(results.adata, color, slices=shown, columns=columns, size=size, **options)
    if len(shown) < len(names):
        yield f"{len(shown)} of {len(names)} slices, spread along the series. The dashboard shows any of them."


@_section
def summary(results: Results, *, topics: Sequence[str] = tuple(_words.TOPICS)) -> Items:
    """The dataset's name and size, what was found, and what needs a look."""
    adata, findings = results.adata, list[tuple[bool, str]]()
    for topic in topics:
        with suppress(InputError):
            findings.extend(_words.TOPICS[topic](results))
    yield text(results.name, "dataset", "h1")
    sizes = {"slices": len(results.slices), "spots or cells": adata.n_obs, "genes": adata.n_vars}
    sizes |= {
        f"{key}s": adata.obs[key].nunique()
        for key in (keys.SPECIMEN, keys.CONDITION, keys.DOMAIN)
        if results.has(key)
    }
    yield tiles(
        {name if count > 1 else name.removesuffix("s"): f"{count:,}" for name, count in sizes.items()}
    )
    found, flagged = ([sentence for flag, sentence in findings if flag == wanted] for wanted in (False, True))
    if len(flagged) > _MOST_FINDINGS:
        flagged[_MOST_FINDINGS:] = [
            f"{len(flagged) - _MOST_FINDINGS} more such points are in the tables below."
        ]
    yield bullets("What was found", found or ["This run has no results on this topic."], "plain")
    yield bullets(
        "What needs a look",
        flagged or ["None of the built-in checks raised a concern."],
        "warn" if flagged else "good",
    )
    if len(skipped := results.run.get("skipped", ())):
        reasons = skipped.astype(str).groupby("reason", sort=False)["step"].agg(_words.listed)
        yield text(
            "Not run: " + "; ".join(f"{steps} ({why.rstrip('.')})" for why, steps in reasons.items()) + ".",
            "note",
        )


@_section
def quality(results: Results, *, max_slices: int = 8) -> Items:
    """Counts of each slice, as mounted."""
    totals = np.asarray(results.adata.X.sum(axis=1)).ravel()
    yield from _maps(results, totals, max_slices, basis=keys.SPATIAL)
    yield "Counts in each spot, with each slice as it was mounted. Dark patches that follow no anatomy suggest damage."
    yield table(results.table("quality"), name="quality")


@_section
def pairs(results: Results, *, max_pairs: int = 6, details: bool = False) -> Items:
    """Verdicts, and pairs before and after alignment. `details` adds match lines, the warp and confidence."""
    found = results.pairs.astype({"verdict": str})
    columns = {"a": "first", "b": "second", "verdict": "verdict", "overlap": "overlap", "angle": "turned (°)"}
    columns |= {"mirrored": "mirrored", "scale": "scale", "reason": "reason"}
    yield table(found.round({"angle": 0})[list(columns)].rename(columns=columns), name="pairs")
    worst = found["verdict"].map({"no match": 0, "doubtful": 1, "good": 2}).sort_values(kind="stable")
    if len(found) > max_pairs:
        yield f"{max_pairs} of {len(found)} pairs are drawn, those that need a look first. The dashboard shows any of them."
    anatomy = next(
        (key for key in results.colorings.values() if key in (keys.DOMAIN, results.label_key)), None
    )
    for row in found.loc[sorted(worst.index[:max_pairs])].itertuples():
        pair = _tissue.Pair(results.adata, row.a, row.b)
        yield _heading(f"{row.b} onto {row.a}", row.verdict)
        if row.verdict == "no match":
            yield "This best fit is drawn only so that you can judge it. It was not used."
        panels = [pair.overlay("before", size=200, legend=False), pair.overlay(size=200)]
        panels += [pair.overlay(color=anatomy, size=200)] if anatomy else []
        yield grid([*panels, pair.left_out(size=200, legend=False)], 4, linked=True)
        if details:
            yield grid(
                [pair.matches(size=270), pair.warp(size=270), pair.overlay(color=keys.CONFIDENCE, size=270)],
                3,
            )
    yield "Small dots are the second slice. In a good alignment, regions of one colour lie on each other. Unmatched spots have their slice's colour: they are tissue that the other slice lacks."


@_section
def stack(results: Results, *, max_slices: int = 8) -> Items:
    """The 3D stack, and each spot's confidence."""
    results.need(len(results.pairs) > 0 and keys.SPATIAL_3D in results.adata.obsm, "3D stack", "align")
    yield _stack.stack(results.adata, next(iter(results.colorings.values())))
    yield f"Coloured by {next(iter(results.colorings)).lower()}. Drag to rotate; click the legend to hide a group. Other specimens and unmatched slices stand beside the main stack."
    yield _heading("Confidence of each spot's match")
    yield from _maps(results, keys.CONFIDENCE, max_slices, image=False)
    yield "From 0 (dark, no partner) to 1 (yellow). Treat transferred labels and merged values with care where it is low."


def _scores(results: Results, name: str, scores: Sequence[str]) -> Items:
    found = results.table(name)
    tidy = found.melt("method", [score for score in scores if score in found], "score")
    yield _charts.bars(tidy.assign(score=tidy["score"].str.replace("_", " ")), "method", "value", by="score")
    yield table(found.rename(columns={"a": "first", "b": "second"}), name=name)
    yield _words.explain(found.columns)


@_section
def alignment_scores(results: Results) -> Items:
    """Accuracy against the labels, beside other methods' if those were run."""
    if len(results.optional("alignment_benchmark")):
        yield "Means over the pairs; higher is better. “As given” moves nothing. α = 0 uses expression alone, α = 1 geometry alone, and PASTE both; all three match every spot."
        yield from _scores(
            results, "alignment_benchmark", ["plan_accuracy", "overlap", "neighbour_agreement", "coverage"]
        )
    else:
        yield table(results.table("alignment_scores"), name="alignment_scores")


@_section
def center(results: Results, *, max_centers: int = 2, n_factors: int = 8) -> Items:
    """Each centre's clusters, factors and markers, and whether merging helps."""
    adata, checks = results.adata, results.optional("center_check")
    for template, rows in list(results.centers.items())[:max_centers]:
        own, (xy, units) = results.center.obs.iloc[rows], results.place(template)  # type: ignore[union-attr]
        yield _heading(f"Centre on the spots of {template}")
        yield from (row.statement for row in checks.itertuples() if row.template == template)
        panels = {"Slices that reached each spot": Paint.of(own["n_slices"])}
        for title, key in (("Label", results.label_key), ("Clusters of the centre", keys.CENTER_CLUSTER)):
            if key in own and key in adata.obs and own[key].notna().any():
                used = set(map(str, own[key].unique()))
                colors = {name: shade for name, shade in palette(adata, key).items() if name in used}
                panels = {title: Paint.of(own[key], colors)} | panels
        yield _tissue.maps(xy, panels, um_per_unit=units, size=250)
        factors = results.center.obsm[keys.NMF][rows]  # type: ignore[union-attr]
        shares = factors / np.maximum(factors.sum(axis=1, keepdims=True), 1e-12)
        varied = np.argsort(-shares.std(axis=0))[:n_factors]
        yield _tissue.maps(xy, {f"Factor {n + 1}": shares[:, n] for n in varied}, um_per_unit=units, size=200)
        yield f"The {len(varied)} most varied of {shares.shape[1]} factors. Each is a programme of genes, shown as its share of each spot's counts."
        if genes := results.top_genes(4, "center_markers"):
            spots = results.slices[template]
            panels = {f"{gene}, one slice": Paint.of(results.expression(gene)[spots]) for gene in genes}
            panels |= {
                f"{gene}, centre": Paint.of(results.expression(gene, center=True)[rows]) for gene in genes
            }
            yield _tissue.maps(xy, panels, um_per_unit=units, columns=len(genes), size=200)
            yield "Markers of the centre's clusters, in the template alone (above) and in the centre (below)."
    if len(results.centers) > max_centers:
        yield f"{max_centers} of {len(results.centers)} centres are drawn."
    yield from _best_markers(results.table("center_markers"), "cluster", "center_markers")


def _best_markers(found: pd.DataFrame, group: str, name: str) -> Items:
    up = found[(found["p_adjusted"] < 0.01) & (found["log2_fold_change"] > 0)].astype(
        {"gene": str, "group": str}
    )
    best = up.sort_values("rank").groupby("group")["gene"].agg(lambda genes: ", ".join(genes[:10]))
    best = best.reindex(found["group"].astype(str).unique(), fill_value="none")
    yield table(
        best.rename_axis(group).reset_index(name="strongest markers (raised, adjusted p < 0.01)"), name=name
    )


@_section
def coherence(results: Results) -> Items:
    """Spatial coherence beside depth."""
    yield table(results.table("coherence").rename(columns={"labels": "grouping"}), name="coherence")
    yield "Coherence says how much more often neighbours share a group than by chance, as a z-score. Few counts or few spots lower it by themselves, so compare only rows that are alike in both."


@_section
def domains(results: Results, *, max_slices: int = 8) -> Items:
    """Domains and labels on the tissue, and what each slice or condition is made of."""
    results.need(results.has(keys.DOMAIN), "domains", "domains")
    yield from _maps(results, keys.DOMAIN, max_slices)
    yield "Domains. One colour is the same domain in every slice."
    if results.label_key:
        yield from _maps(results, results.label_key, max_slices)
        yield "The labels that came with the data. They were not used to find the domains, and their colours are their own."
    row = [_charts.composition(results.adata, by=results.comparison, width=440)]
    if len(links := results.optional("paga")):
        row.append(_charts.paga(results.adata, links))
    yield row
    if len(sharing := results.optional("domain_sharing")) and sharing["group"].nunique() > 1:
        present = sharing[sharing["present"]].groupby(["domain", "status"], observed=True, sort=False)[
            "group"
        ]
        yield table(present.apply(_words.listed).reset_index(name="found in"), name="domain_sharing")


@_section
def embedding(results: Results) -> Items:
    """The UMAP, and where labels of one slice find their matches in another."""
    results.need(keys.UMAP in results.adata.obsm, "embedding", "embed")
    shown = [key for key in (keys.SLICE, keys.DOMAIN, results.label_key) if key in results.colorings.values()]
    yield [_tissue.umap(results.adata, key, size=250) for key in shown]
    yield "Each dot is a spot. Slices should mix where they hold the same tissue, and domains should lie apart."
    yield _charts.sankey(results.table("label_flows"), colors=palette(results.adata, results.label_key))
    yield "Each labelled spot of one slice (left) flows to the label of its nearest spot, in the embedding, of another (right)."


@_section
def markers(results: Results, *, genes: str | Sequence[str] = ()) -> Items:
    """Each domain's markers, and `genes` or else the best markers as measured and denoised."""
    with suppress(InputError):
        yield from _best_markers(results.table("markers"), "domain", "markers")
    name = max(results.slices, key=lambda name: len(results.slices[name]))
    genes = [gene.strip() for gene in str(genes).split(",") if gene.strip()] if np.isscalar(genes) else genes
    genes, (xy, units) = list(genes) or results.top_genes(4), results.place(name)
    results.need(bool(genes), "marker genes", "markers")
    some = sample(len(xy), 150_000)
    rows = results.slices[name][some]
    for start in range(0, len(genes), 4):
        batch = genes[start : start + 4]
        panels = {f"{gene}, measured": results.expression(gene)[rows] for gene in batch}
        if "decoder" in results.record:
            panels |= {f"{gene}, denoised": results.denoiser(rows)(gene) for gene in batch}
        yield _tissue.maps(xy[some], panels, um_per_unit=units, columns=len(batch), size=200)
    yield f"Slice {name}, in log counts per 10,000. Tests use measured values only: denoised ones are for looking."


@_section
def conditions(results: Results) -> Items:
    """Genes that differ between conditions within each domain."""
    if results.comparison != keys.CONDITION:
        raise InputError("No comparison of conditions: the slices do not come from two or more conditions.")
    found = results.table("conditions")
    yield from (text(note, "note") for note in found["note"].dropna().astype(str).unique()[:3] if note)
    ranked = found.assign(size=-found["log2_fold_change"].abs()).sort_values(["p_adjusted", "size"])
    yield table(ranked.drop(columns=["note", "size"]).head(1000), name="conditions", most=30)
    yield "Specimens are the replicates here, not slices or spots."


@_section
def denoising(results: Results) -> Items:
    """The check of denoising on held-out counts."""
    check = results.table("denoising").rename(columns={"relative": "error relative to no denoising"})
    yield _charts.bars(check, "method", "error relative to no denoising", width=380)
    yield "The counts were split at random into halves. Each method saw one half and predicted the other; shorter is better."


@_section
def integration_scores(results: Results) -> Items:
    """The embedding's scores beside other methods'."""
    yield from _scores(
        results, "integration_benchmark", list(results.optional("integration_benchmark").columns[1:])
    )
    yield "Higher is better throughout. Good mixing counts only if labels also stay apart, so read the scores together."


@_section
def methods(results: Results) -> Items:
    """A methods paragraph, citations, and the parameters, versions and inputs of the run."""
    sentences, papers = zip(*_words.methods(results), strict=True)
    yield text(" ".join(sentences), "prose")
    yield from (text(paper) for paper in dict.fromkeys(filter(None, papers)))
    yield _heading("Provenance")
    stored = {"parameter": results.run.get("parameters", {}), "package": results.run.get("versions", {})}
    yield [
        table(pd.DataFrame({kind: list(own), "value": [str(value) for value in own.values()]}))
        for kind, own in stored.items()
        if own
    ]
    if "inputs" in results.record:
        yield table(results.record["inputs"], name="inputs")
