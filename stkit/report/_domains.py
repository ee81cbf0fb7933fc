"""The embedding, and the domains that were found in it."""

from collections import Counter
from typing import Any

import pandas as pd

from stkit import _access, keys, pl
from stkit.pl import Results
from stkit.report._parts import Concern, Items, counted, edits, heading, listed, maps, section, table

_GENE_SCORES = {"moran": "spatial autocorrelation (Moran's I)", "seurat_v3": "standardised variance"}
_CLUSTERINGS = {
    "consensus": "consensus clustering (average linkage on how often spots share a cluster of many Gaussian mixtures)",
    "mixture": "a Gaussian mixture with a shared covariance",
}


def _record(results: Results) -> dict[str, Any]:
    results.need(results.has(keys.DOMAIN), "domains", "domains")
    return results.record.get("domains", {}).get(keys.DOMAIN, {})


def _outcome(results: Results) -> str:
    how = {True: ", a number chosen from the data", False: ", as requested"}
    count = counted(results.adata.obs[keys.DOMAIN].nunique(), "domain")
    return count + how.get(_record(results).get("automatic", ""), "")


def findings(results: Results) -> Items:
    record = _record(results)
    yield f"The tissue has {_outcome(results)}."
    if record.get("reason"):
        yield Concern(record["reason"])
    for ari in results.optional("domain_scores").get("ARI", ()):
        yield f"The domains agree with the labels at ARI {ari:.2f}, where 0 is chance and 1 is identical."
    uses = Counter(label for own in results.labels.values() for label in own)
    apart = [name for name in results.labelled if all(uses[label] == 1 for label in results.labels[name])]
    if apart and len(results.labelled) > 1:
        advice = "Scores then count shared domains as errors. Give like regions the same name."
        yield Concern(f"The labels of {listed(apart)} occur in no other slice. {advice}")

    homes = {}
    for row in results.optional("domain_sharing").itertuples():
        if row.present and row.status == "specific":
            homes[row.domain] = f"{results.comparison} {row.group}"
    homes |= {
        row.domain: f"donor {row.donor}" for row in record.get("single_donor", pd.DataFrame()).itertuples()
    }
    if homes:
        owners = pd.Series(homes).groupby(homes, sort=False)
        claims = "; ".join(f"only {home} has {listed(own.index, 'domain')}" for home, own in owners)
        yield Concern(f"Some domains are not shared: {claims}. That may be biology, or an artefact.")

    if len(current := edits(results)):
        yield f"{listed(current['who'].unique())} made {counted(len(current), 'edit')} to the domains."
    if len(stale := edits(results, "other inputs")):
        yield Concern(f"Not applied: {counted(len(stale), 'edit')} made on other input files.")
    if len(edits(results, since_run=True)):
        yield Concern("Edits were made after the run. Run it again to bring the stored tables up to date.")


def _embedding_methods(results: Results, made: dict[str, Any]) -> Items:
    slices, batch = made["slices"], made.get("batch_key", keys.SLICE)
    unit = "spots"
    if (pooled := max(slices.get("pooled", [1]))) > 1.05:
        unit = "pools"
        yield f"For the embedding, neighbouring spots were summed into pools of about {round(pooled, 1):g}."
    is_spatial = made["parameters"]["inputs"] == "components"
    score = made.get("gene_score", "moran" if is_spatial else "seurat_v3")
    genes = f"the {len(made['genes']):,} genes with the highest {_GENE_SCORES.get(score, score)}"
    genes = "all genes" if len(made["genes"]) == results.adata.n_vars else genes
    yield f"Counts were normalised for depth and logged, and {genes} were used."
    if is_spatial:
        sizes = " to ".join(map(str, slices["neighbours"].agg(["min", "max"]).unique()))
        averaged = f", and averaged over neighbourhoods of about {sizes} {unit}" * (sizes != "1")
        yield f"They were reduced to principal components{averaged}."
        batches = _access.donors(results.adata) if batch == keys.DONOR else results.adata.obs.get(batch, ())
        if pd.Series(batches).nunique() > 1:
            yield f"Each {batch}'s components were moved affinely towards mutual nearest neighbours in the others."
        if made["used_alignment"]:
            yield "Spots were also averaged with their partners in the pairs that aligned well."
    if steps := made["steps"]:
        yield f"A graph encoder was trained for {steps} steps by contrastive learning, after Tu and Zhang (2025)."


def methods(results: Results) -> Items:
    if made := results.record.get("embeddings", {}).get(keys.EMBEDDING):
        yield from _embedding_methods(results, made)
    if "decoder" in results.record:
        yield "For display, expression was denoised by a decoder fitted to the embedding."
    if record := _record(results):
        source = "The embedding" if (key := record["embedding_key"]) == keys.EMBEDDING else f"“{key}”"
        way = _CLUSTERINGS.get(record["method"], f"{record['method'].title()} clustering")
        if record.get("reason") and record["n_domains"] == 1:
            yield f"{source} gave one domain. {record['reason']}"
        else:
            yield f"{source}, smoothed in space as far as its noise required, gave {_outcome(results)}, by {way}."
    if len(edits(results)):
        yield "The domains were then edited by hand."


def _overview(results: Results, key: str) -> pd.DataFrame:
    """A row for each domain: its size, confidence, commonest label, and where it is found."""
    obs = results.adata.obs
    overview = obs.groupby(key, observed=True).size().to_frame("spots")
    if key == keys.DOMAIN and results.has(keys.DOMAIN_CONFIDENCE):
        overview["mean confidence"] = obs.groupby(key, observed=True)[keys.DOMAIN_CONFIDENCE].mean()
    if results.label_key:
        counts = obs.groupby([key, results.label_key], observed=True).size().unstack(fill_value=0)
        overview["commonest label"] = counts.idxmax(axis=1).astype(str)
        overview["its share of labelled spots"] = counts.max(axis=1) / counts.sum(axis=1)
    if key == keys.DOMAIN and len(sharing := results.optional("domain_sharing")):
        present = sharing[sharing["present"]].astype(str)
        homes = present["group"].mask(present["status"] == "shared", f"every {results.comparison}")
        overview["found in"] = homes.groupby(present["domain"]).unique().map(listed)
    return overview.reset_index(names="domain")


@section
def domains(results: Results, *, max_slices: int = 10) -> Items:
    """Domains, their confidence, edits and labels on the tissue, and what each slice or condition is made of."""
    reason = _record(results).get("reason")
    yield from maps(results, keys.DOMAIN, max_slices)
    yield reason or "One colour is the same domain in every slice."
    yield from table(_overview(results, keys.DOMAIN), "domains", bars=True)
    if results.has(keys.DOMAIN_CONFIDENCE) and not reason:
        yield heading("Confidence of each spot's domain")
        yield from maps(results, keys.DOMAIN_CONFIDENCE, max_slices, image=False)
        yield "From 0 (dark: as often clustered with another domain) to 1 (yellow: always with its own)."
    if results.has(keys.EDITED):
        yield heading("Domains as edited")
        yield from maps(results, keys.EDITED, max_slices)
        yield from table(_overview(results, keys.EDITED), "domains_edited", bars=True)
        yield from table(edits(results).drop(columns="status"), "edits")
    if results.label_key:
        yield heading("The data's own labels")
        yield from maps(results, results.label_key, max_slices, among=results.labelled, image=False)
        yield "These colours are the labels' own. The table above says which label each domain mostly holds."
    links, shares = results.optional("paga"), pl.composition(results.adata, by=results.comparison)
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
