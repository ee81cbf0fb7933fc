"""The parts of a report. Each takes `Results`, and returns items for `pl.show` or says what is missing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import Any

import numpy as np
import pandas as pd

from stkit import _access, keys
from stkit.errors import InputError
from stkit.pl import _charts, _stack, _tissue, _words
from stkit.pl._dots import MAX_OVERLAID, Paint
from stkit.pl._pair import Pair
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
    return text(Html(f"{text(title, 'name', 'span')} {badge(verdict) if verdict else ''}"), "heading", "h3")


def _maps(results: Results, color: Any, most: int, *, among: Sequence[str] = (), **options: Any) -> Items:
    """Every slice, or `most` of them spread along the series."""
    names = list(among or results.slices)
    shown = [names[n] for n in np.linspace(0, len(names) - 1, min(most, len(names))).round().astype(int)]
    columns = {1: 2, 2: 2, 3: 3, 6: 3, 4: 4, 7: 4, 8: 4}.get(len(shown), 5)
    size = {2: 340, 3: 285, 4: 215, 5: 172}[columns]
    yield _tissue.spatial(results.adata, color, slices=shown, columns=columns, size=size, **options)
    if len(shown) < len(names):
        yield f"{len(shown)} of {len(names)} slices, spread along the series. The dashboard shows any slice."


@_section
def summary(results: Results, *, topics: Sequence[str] = tuple(_words.TOPICS)) -> Items:
    """The dataset's name and size, what was found, and what needs a look."""
    adata, findings = results.adata, list[str]()
    for explain in [_access.lookup(_words.TOPICS, topic, "The list of topics") for topic in topics]:
        with suppress(InputError):
            findings.extend(explain(results))
    yield text(results.name, "dataset", "h1")
    sizes = {"slice": len(results.slices), "spot": adata.n_obs, "gene": adata.n_vars}
    groups = filter(results.has, (keys.SPECIMEN, keys.CONDITION, keys.DOMAIN))
    sizes |= {key: adata.obs[key].nunique() for key in groups}
    yield tiles({name + "s" * (count > 1): f"{count:,}" for name, count in sizes.items()})
    flagged: list[str] = [finding for finding in findings if isinstance(finding, _words.Concern)]
    found = [finding for finding in findings if finding not in flagged]
    if len(flagged) > _MOST_FINDINGS:
        flagged[_MOST_FINDINGS:] = [f"{len(flagged) - _MOST_FINDINGS} more are in the sections below."]
    nothing = "Only what is listed below." if flagged else "Nothing on this topic was run."
    yield bullets("What was found", found[: 2 * _MOST_FINDINGS] or [nothing], "plain")
    concerns = flagged or ["None of the built-in checks raised a concern."]
    yield bullets("What needs a look", concerns, "warn" if flagged else "good")
    if len(skipped := results.run.get("skipped", ())):
        for reason, steps in skipped.astype(str).groupby("reason", sort=False)["step"]:
            yield text(f"Not run: {_words.listed(steps, 9)} ({reason.rstrip('.')}).", "note")


@_section
def quality(results: Results, *, max_slices: int = 10) -> Items:
    """Counts of each slice, as mounted."""
    yield from _maps(results, np.asarray(results.adata.X.sum(axis=1)).ravel(), max_slices, basis=keys.SPATIAL)
    yield (
        "Counts of the genes that all slices share, in each spot, with the slices as they were mounted. "
        "Dark patches that follow no anatomy suggest damage."
    )
    yield table(results.table("quality"), name="quality")


@_section
def pairs(results: Results, *, max_pairs: int = 6, details: bool = False) -> Items:
    """Verdicts, and pairs before and after alignment. `details` adds match lines, the warp and confidence."""
    found = results.pairs.astype({"verdict": str})
    yield table(results.verdicts(), name="pairs")
    yield (
        "Below, small dots are the second slice. In a good alignment, like colours lie on each other. "
        "Unmatched spots have their slice's colour: they are tissue that the other slice lacks."
    )
    grade = found["verdict"].map({"no match": 0, "doubtful": 1, "good": 2})
    worst = found.assign(grade=grade).sort_values(["grade", "evidence"])
    if len(found) > max_pairs:
        yield f"{max_pairs} of {len(found)} pairs are drawn: the least certain. The dashboard has all."
    for row in found.loc[sorted(worst.index[:max_pairs])].itertuples():
        pair = Pair(results.adata, row.a, row.b)
        yield _heading(f"{row.b} onto {row.a}", row.verdict)
        if row.verdict == "no match":
            yield "This best fit is drawn only so that you can judge it. It was not used."
        # Labels are the better witness, since the alignment helps to shape the domains.
        anatomy = keys.DOMAIN if results.has(keys.DOMAIN) else None
        anatomy = results.label_key if {row.a, row.b} <= set(results.labelled) else anatomy
        panels = [
            pair.overlay("before", anatomy, size=200, key=False),
            pair.overlay("after", anatomy, size=200),
        ]
        panels += [pair.overlay(size=200)] if anatomy else []
        yield grid([*panels, pair.left_out(size=200, key=False)], 4, linked=True)
        if details:
            confidence = pair.overlay(color=keys.CONFIDENCE, size=280)
            yield grid([pair.matches(size=280), pair.warp(size=280), confidence], 3)


@_section
def stack(results: Results, *, max_slices: int = 10) -> Items:
    """The 3D stack, and each spot's confidence."""
    results.need(len(results.pairs) > 0 and keys.SPATIAL_3D in results.adata.obsm, "3D stack", "align")
    title, color = next(iter(results.colorings.items()))
    yield _stack.stack(results.adata, color)
    yield f"Coloured by {title.lower()}. Drag to rotate, and click the legend to hide a group."
    if results.adata.obs[keys.STACK].nunique() > 1:
        yield "Other specimens, and slices that did not match, stand beside the main stack."
    yield _heading("Confidence of each spot's match")
    yield from _maps(results, keys.CONFIDENCE, max_slices, image=False)
    yield "From 0 (dark, no partner) to 1 (yellow). Where it is low, treat merged values with care."


def _scores(found: pd.DataFrame, name: str, scores: Sequence[str]) -> Items:
    tidy = found.melt("method", list(scores), "score")
    yield _charts.bars(tidy.assign(score=tidy["score"].str.replace("_", " ")), "method", "value", by="score")
    yield table(found.rename(columns={"a": "first", "b": "second"}), name=name)
    yield _words.explain(found.columns)


@_section
def alignment_scores(results: Results) -> Items:
    """Accuracy against the labels, beside other methods' if those were run."""
    name = "alignment_benchmark" if len(results.optional("alignment_benchmark")) else "alignment_scores"
    found = results.table(name)
    yield "Bars are means over the pairs in the table. Higher is better."
    if "method" in found:
        yield (
            "“As given” moves nothing. α = 0 uses expression alone, α = 1 geometry alone, and PASTE both; "
            "those three match every spot."
        )
    scores = ["plan_accuracy", "overlap", "neighbour_agreement", "coverage"]
    yield from _scores(found.assign(method=found.get("method", "stkit")), name, scores)


@_section
def center(results: Results, *, max_centers: int = 2, n_factors: int = 8) -> Items:
    """Each centre's clusters, factors and markers, and whether merging helps."""
    for template, rows in list(results.centers.items())[:max_centers]:
        own = results.center.obs.iloc[rows]
        draw = partial(
            _tissue.maps, results.place(template)[0], um_per_unit=results.place(template)[1], size=200
        )
        yield _heading(f"Centre on the spots of {template}")
        yield from (
            row.statement for row in results.optional("center_check").itertuples() if row.template == template
        )
        groups = {"Clusters of the centre": keys.CENTER_CLUSTER, "Labels": results.label_key}
        groups = {title: key for title, key in groups.items() if key in own and own[key].notna().any()}
        panels = {title: Paint.of(own[key], palette(results.adata, key)) for title, key in groups.items()}
        yield draw(panels | {"Slices that reached each spot": own["n_slices"]}, size=250)

        factors = results.center.obsm[keys.NMF][rows]
        shares = factors / np.maximum(factors.sum(axis=1, keepdims=True), 1e-12)
        varied = np.argsort(-shares.std(axis=0))[:n_factors]
        yield draw({f"Factor {n + 1}": shares[:, n] for n in varied})
        yield (
            f"The {len(varied)} most varied of {shares.shape[1]} factors. "
            "Each is a programme of genes, shown as its share of each spot's counts."
        )
        if genes := results.top_genes(4, "center_markers", groups=own.get(keys.CENTER_CLUSTER)):
            alone = {
                f"{gene}, one slice": results.expression(gene)[results.slices[template]] for gene in genes
            }
            merged = {f"{gene}, centre": results.expression(gene, center=True)[rows] for gene in genes}
            yield draw(alone | merged, columns=len(genes))
            yield "Markers of the centre's clusters, in the template alone (above) and in the centre (below)."
    if len(results.centers) > max_centers:
        yield f"{max_centers} of {len(results.centers)} centres are drawn."
    yield _best_markers(results, "center_markers", "cluster")


def _best_markers(results: Results, name: str, group: str) -> Html:
    found = results.table(name).astype({"gene": str, "group": str})
    raised = found[(found["p_adjusted"] < 0.01) & (found["log2_fold_change"] > 0)].sort_values("rank")
    best = raised.groupby("group")["gene"].agg(lambda genes: ", ".join(genes[:10]))
    best = best.reindex(found["group"].unique(), fill_value="none").rename_axis(group)
    return table(best.reset_index(name="strongest markers (raised, adjusted p < 0.01)"), name=name)


@_section
def coherence(results: Results) -> Items:
    """Spatial coherence beside depth."""
    yield table(results.table("coherence").rename(columns={"labels": "grouping"}), name="coherence")
    yield (
        f"Coherence is {_words.GLOSSARY['coherence']}. Few counts or few spots lower it by themselves, "
        f"so compare only rows that are alike in both. Kappa is {_words.GLOSSARY['kappa']}."
    )


@_section
def domains(results: Results, *, max_slices: int = 10) -> Items:
    """Domains and labels on the tissue, and what each slice or condition is made of."""
    results.need(results.has(keys.DOMAIN), "domains", "domains")
    yield from _maps(results, keys.DOMAIN, max_slices)
    yield "Domains. One colour is the same domain in every slice."
    if results.label_key:
        yield from _maps(results, results.label_key, max_slices, among=results.labelled, image=False)
        yield "The data's own labels, in their own colours. The domains were found without them."
    links, sharing = results.optional("paga"), results.optional("domain_sharing")
    shares = _charts.composition(results.adata, by=results.comparison)
    yield [shares, *([_charts.paga(results.adata, links)] if len(links) else [])]
    if len(links):
        yield "In the ring, thicker lines join more similar domains. Dark ones are the strongest links."
    if len(sharing):
        present = sharing[sharing["present"]].astype(str)
        homes = present.groupby(["domain", "status"], sort=False)["group"].agg(_words.listed)
        alike = homes.reset_index(name="found in").groupby(["status", "found in"], sort=False)["domain"]
        yield table(alike.agg(", ".join).reset_index(name="domains"), name="domain_sharing")


@_section
def embedding(results: Results) -> Items:
    """The UMAP, and where labels of one slice find their matches in another."""
    results.need(keys.UMAP in results.adata.obsm, "embedding", "embed")
    shown = filter(results.has, (keys.SLICE, keys.DOMAIN, results.label_key))
    yield grid([_tissue.umap(results.adata, key, size=235) for key in shown], 3)
    yield "Each dot is a spot. Slices should mix where they hold the same tissue; domains should lie apart."
    yield _charts.sankey(results.table("label_flows"), colors=palette(results.adata, results.label_key))
    first, *_, last = results.labelled
    yield f"Each spot of {last} (left) flows to the label of the most similar spot of {first} (right)."


@_section
def markers(results: Results, *, genes: str | Sequence[str] = ()) -> Items:
    """Each domain's markers, and `genes` or else the best markers as measured and denoised."""
    with suppress(InputError):
        yield _best_markers(results, "markers", "domain")
    genes = [gene.strip() for gene in str(genes).split(",") if gene.strip()] if np.isscalar(genes) else genes
    genes = list(genes) or results.top_genes(4)
    results.need(bool(genes), "marker genes", "markers")
    name = max(results.slices, key=lambda name: len(results.slices[name]))
    (xy, units), some = results.place(name), sample(len(results.slices[name]), MAX_OVERLAID)
    rows = results.slices[name][some]
    sources = {"measured": lambda gene: results.expression(gene)[rows]}
    sources |= {"denoised": results.denoiser(rows)} if "decoder" in results.record else {}
    for batch in (genes[start : start + 4] for start in range(0, len(genes), 4)):
        panels = {f"{gene}, {kind}": values(gene) for kind, values in sources.items() for gene in batch}
        yield _tissue.maps(xy[some], panels, um_per_unit=units, columns=len(batch), size=200)
    yield f"Slice {name}, in log counts per 10,000. Tests use measured values; denoised ones are for looking."


@_section
def conditions(results: Results) -> Items:
    """Genes that differ between conditions within each domain."""
    yield from (text(note, "note") for note in results.notes("conditions"))
    yield table(results.ranked("conditions").head(1000), name="conditions", most=30)
    yield "Specimens are the replicates here, not slices or spots."


@_section
def denoising(results: Results) -> Items:
    """The check of denoising on held-out counts."""
    title = "error relative to no denoising"
    yield _charts.bars(
        results.table("denoising").rename(columns={"relative": title}), "method", title, width=380
    )
    yield "Each method saw a random half of the counts, and predicted the other half. Shorter is better."


@_section
def integration_scores(results: Results) -> Items:
    """The embedding's scores beside other methods'."""
    found = results.table("integration_benchmark")
    if found.shape[1] < 2:
        raise InputError("No integration scores: they need labels, or more than one slice.")
    yield "Higher is better. Good mixing counts only if labels also stay apart, so read the scores together."
    yield from _scores(found, "integration_benchmark", found.columns.drop("method"))


@_section
def methods(results: Results) -> Items:
    """A methods paragraph, citations, and the parameters, versions and inputs of the run."""
    paragraph = " ".join(_words.methods(results))
    yield text(paragraph, "prose")
    yield from (f"{authors}. {source}" for authors, source in _words.PAPERS.items() if authors in paragraph)
    yield _heading("Provenance")
    stored = {"parameter": results.run.get("parameters"), "package": results.run.get("versions")}
    yield [
        pd.DataFrame({kind: list(own), "value": map(str, own.values())})
        for kind, own in stored.items()
        if own
    ]
    if "inputs" in results.record:
        yield table(results.record["inputs"], name="inputs")
