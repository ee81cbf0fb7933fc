"""The embedding, and the domains that were found in it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import pandas as pd

from stkit import _access, keys, pl
from stkit.pl import Results
from stkit.report._parts import (
    Concern,
    Items,
    counted,
    has_later_edits,
    heading,
    listed,
    maps,
    named,
    section,
    table,
)

_GENE_SCORES = {
    "moran": "spatial autocorrelation (Moran's I)",
    "variance": "variance",
    "seurat_v3": "standardised variance (as in Seurat v3)",
}
_CLUSTERINGS = {
    "consensus": "consensus clustering (average linkage on how often spots share a cluster of many Gaussian mixtures)",
    "mixture": "a Gaussian mixture with a shared covariance",
    "leiden": "Leiden clustering",
    "louvain": "Louvain clustering",
}


def _record(results: Results) -> dict[str, Any]:
    results.need(results.has(keys.DOMAIN), "domains", "domains")
    return results.record.get("domains", {}).get(keys.DOMAIN, {})


def _edits(results: Results, status: str) -> pd.DataFrame:
    """People's edits of the domains."""
    edits = results.record.get("edits", pd.DataFrame(columns=["kind", "status"]))
    return edits[(edits["status"] == status) & (edits["kind"] != "landmark")]


def findings(results: Results) -> Iterator[str]:
    record, count = _record(results), results.adata.obs[keys.DOMAIN].nunique()
    if record.get("reason"):
        yield Concern(record["reason"])
    if count == 1:
        yield "The tissue is one domain."
        return
    how = {True: ", a number chosen from the data", False: ", as requested", None: ""}[
        record.get("automatic")
    ]
    yield f"The tissue was divided into {count} domains{how}."
    yield from _against_labels(results)
    if len(edits := _edits(results, "current")):
        yield f"{listed(edits['who'].unique())} made {counted(len(edits), 'edit')} to them."
    if len(edits := _edits(results, "other inputs")):
        yield Concern(f"Not applied: {counted(len(edits), 'edit')} made on other input files.")
    if has_later_edits(results):
        yield Concern("Edits were made after the run. Run it again to bring the stored tables up to date.")
    yield from _private(results)


def _against_labels(results: Results) -> Iterator[str]:
    uses = Counter(label for own in results.labels.values() for label in own)
    apart = [name for name in results.labelled if all(uses[label] == 1 for label in results.labels[name])]
    if apart and len(results.labelled) > 1:
        yield Concern(
            f"The labels of {listed(apart)} occur in no other slice. Scores against labels then count shared "
            "domains as errors. Give like regions the same name."
        )
    for ari in results.optional("domain_scores").get("ARI", ()):
        yield f"They agree with the labels at ARI {ari:.2f}, where 0 is chance and 1 is identical."


def _private(results: Results) -> Iterator[str]:
    """Domains that only one donor, slice or condition has."""
    homes = {}
    if len(sharing := results.optional("domain_sharing")):
        specific = sharing[sharing["present"] & (sharing["status"] == "specific")].astype(str)
        homes = {row.domain: f"{results.comparison} {row.group}" for row in specific.itertuples()}
    for row in _record(results).get("single_donor", pd.DataFrame()).itertuples():
        homes[str(row.domain)] = f"donor {row.donor}"
    owned = pd.Series(homes, dtype=str)
    claims = [
        f"only {home} has {named('domain', own.index)}" for home, own in owned.groupby(owned, sort=False)
    ]
    if claims:
        yield Concern(
            f"Some domains are not shared: {'; '.join(claims)}. That may be biology, or an artefact."
        )


def _embedding_methods(results: Results) -> Iterator[str]:
    made = results.record.get("embeddings", {}).get(keys.EMBEDDING)
    if made is None:
        return
    slices, batch = made["slices"], made.get("batch_key", keys.SLICE)
    if (pooled := max(slices.get("pooled", [1]))) > 1.05:
        yield f"For the embedding, spots were pooled into squares of up to {pooled:.0f}."
    is_spatial = made["parameters"]["inputs"] == "components"
    score = _GENE_SCORES[made.get("gene_score", "moran" if is_spatial else "seurat_v3")]
    genes = f"the {len(made['genes']):,} genes with the highest {score}"
    genes = "all genes" if len(made["genes"]) == results.adata.n_vars else genes
    yield f"Counts were normalised for depth and logged, and {genes} were used."
    if is_spatial:
        sizes = " to ".join(map(str, sorted({slices["neighbours"].min(), slices["neighbours"].max()})))
        averaged = f", and averaged over about {sizes} neighbours" if slices["neighbours"].max() > 1 else ""
        yield f"They were reduced to principal components{averaged}."
        batches = _access.donors(results.adata) if batch == keys.DONOR else results.adata.obs.get(batch, ())
        if pd.Series(batches).nunique() > 1:
            yield f"Differences between {batch}s were removed by an affine map onto mutual nearest neighbours."
        if made["used_alignment"]:
            yield "Spots were also averaged with their partners in the pairs that aligned well."
    if made["steps"]:
        yield (
            f"A graph convolutional encoder was then trained for {made['steps']} steps by contrastive "
            "learning, after Tu and Zhang (2025)."
        )


def methods(results: Results) -> Iterator[str]:
    yield from _embedding_methods(results)
    if "decoder" in results.record:
        yield "For display, expression was denoised by a decoder fitted to the embedding."
    if record := _record(results):
        source = (
            "The embedding" if record["embedding_key"] == keys.EMBEDDING else f"“{record['embedding_key']}”"
        )
        if record.get("reason") and record["n_domains"] == 1:
            yield f"{source} gave one domain. {record['reason']}"
        else:
            number = "chosen from the data" if record["automatic"] else "set beforehand"
            found = f"{counted(record['n_domains'], 'domain')}, a number {number},"
            yield f"{source} was divided into {found} by {_CLUSTERINGS[record['method']]}."
    if len(edits := _edits(results, "current")):
        yield f"The domains were then edited by hand ({counted(len(edits), 'edit')})."


def _overview(results: Results, key: str) -> pd.DataFrame:
    """A row for each domain: its size, confidence, commonest label, and where it is found."""
    obs = results.adata.obs
    groups = obs.groupby(key, observed=True)
    overview = pd.DataFrame({"spots": groups.size()})
    if key == keys.DOMAIN and results.has(keys.DOMAIN_CONFIDENCE):
        overview["mean confidence"] = groups[keys.DOMAIN_CONFIDENCE].mean()
    if results.label_key:
        counts = obs.groupby([key, results.label_key], observed=True).size().unstack(fill_value=0)
        overview["commonest label"] = counts.idxmax(axis=1).astype(str)
        overview["its share of labelled spots"] = counts.max(axis=1) / counts.sum(axis=1)
    overview = overview.set_axis(overview.index.astype(str))
    if key == keys.DOMAIN and len(sharing := results.optional("domain_sharing")):
        present = sharing[sharing["present"]].astype(str)
        homes = present.groupby("domain")["group"].agg(listed)
        shared = present.groupby("domain")["status"].first() == "shared"
        overview["found in"] = homes.mask(shared, f"every {results.comparison}")
    return overview.reset_index(names="domain")


@section
def domains(results: Results, *, max_slices: int = 10) -> Items:
    """Domains, their confidence, edits and labels on the tissue, and what each slice or condition is made of."""
    reason = _record(results).get("reason")
    yield from maps(results, keys.DOMAIN, max_slices)
    yield reason or "Domains. One colour is the same domain in every slice."
    yield from table(_overview(results, keys.DOMAIN), "domains", bars=True)
    several = results.adata.obs[keys.DOMAIN].nunique() > 1
    if several and results.has(keys.DOMAIN_CONFIDENCE):
        yield heading("Confidence of each spot's domain")
        yield from maps(results, keys.DOMAIN_CONFIDENCE, max_slices, image=False)
        yield "From 0 (dark) to 1: how much more often a spot was clustered with its own domain than with any other."
    if results.has(keys.EDITED):
        yield heading("Domains as edited")
        yield from maps(results, keys.EDITED, max_slices)
        yield from table(_overview(results, keys.EDITED), "domains_edited", bars=True)
        yield from table(_edits(results, "current").drop(columns="status"), "edits")
    if results.label_key:
        yield heading("The data's own labels")
        yield from maps(results, results.label_key, max_slices, among=results.labelled, image=False)
        yield "These colours are the labels' own, and do not stand for domains."
    if several:
        links = results.optional("paga")
        shares = pl.composition(results.adata, by=results.comparison)
        yield [shares, pl.paga(results.adata, links)] if len(links) else shares
        if len(links):
            yield "In the ring, thicker lines join more similar domains. Dark ones are the strongest links."


@section
def embedding(results: Results) -> Items:
    """The UMAP, and where labels of one slice find their matches in another."""
    results.need(keys.UMAP in results.adata.obsm, "embedding", "embed")
    shown = filter(results.has, (keys.SLICE, keys.DOMAIN, results.label_key))
    yield pl.grid([pl.umap(results.adata, key, size=235) for key in shown], 3)
    yield "Each dot is a spot. Slices should mix where they hold the same tissue; domains should lie apart."
    yield pl.sankey(results.table("label_flows"), colors=pl.palette(results.adata, results.label_key))
    first, *_, last = results.labelled
    yield f"Each spot of {last} (left) flows to the label of the most similar spot of {first} (right)."
