"""What a run found, what needs a look and how it was done, in plain sentences."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from stkit import __version__, keys
from stkit.pl._results import Results


class Concern(str):
    """A finding that needs a look."""


GLOSSARY = {
    "plan_accuracy": "the share of matches that join spots with the same label",
    "overlap": "the share of the first slice that was matched",
    "neighbour_agreement": "how often the nearest spot of the moved slice has the same label",
    "coverage": "the share of spots that have such a neighbour",
    "ceiling": "the best plan accuracy that the labels allow when every spot must be matched",
    "evidence": "how far the fit's agreement exceeds what unrelated tissue gives by chance",
    "relative": "the error on held-out counts, as a share of that without denoising",
    "coherence": "how much more often neighbours share a group than by chance, as a z-score",
    "kappa": "the same, from 0 (chance) to 1, whatever the number of spots",
    "center": "the correlation of the centre with held-out counts of its template",
    "template_alone": "the same for the template's other half",
    "ARI": "agreement of domains with labels, from 0 (chance) to 1",
    "NMI": "the same, by shared information",
    "batch_entropy": "how well slices mix among neighbours",
    "bASW": "how well slices overlap within each label",
    "bLISI": "how many slices a neighbourhood holds",
    "graph_connectivity": "whether each label stays in one piece",
    "cASW": "how far apart labels lie",
    "cLISI": "how pure neighbourhoods are in labels",
}


def explain(scores: Any) -> str:
    """What these scores mean."""
    return " ".join(f"{score.replace('_', ' ')}: {GLOSSARY[score]}." for score in scores if score in GLOSSARY)


def listed(names: Any, most: int = 6) -> str:
    """Names in a sentence."""
    names = [str(name) for name in names]
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def quality(results: Results) -> Iterator[str]:
    table = results.table("quality")
    shallow = table["median_counts"] < 0.5 * table["median_counts"].median()
    for chosen, sentence in (
        (shallow, "Spots have under half the usual counts in {}."),
        (table["empty_spots"] > 0.05 * table["spots"], "Over 5% of the spots have no counts in {}."),
        (table["pieces"] > 1, "Separate pieces of tissue in {}. If they are different sections, split them."),
    ):
        if chosen.any():
            yield Concern(sentence.format(listed(table["slice"][chosen])))


def alignment(results: Results) -> Iterator[str]:
    pairs, scores = results.pairs, results.optional("alignment_scores")
    good = pairs[pairs["verdict"] == "good"]
    shared = f", sharing {good['overlap'].mean():.0%} of their tissue on average" if len(good) else ""
    yield f"{len(good)} of {len(pairs)} pairs of slices aligned well{shared}."
    if len(scores) and (accuracy := scores["plan_accuracy"].mean()) >= 0:
        yield f"{accuracy:.0%} of matched spots carry the same label. Labels were not used to align."
    for pair in pairs[pairs["verdict"] != "good"].itertuples():
        yield Concern(f"{pair.a} and {pair.b}: {pair.verdict}. {pair.reason}")
    slices = results.record[keys.ALIGNMENT]["slices"].astype(str)
    for note, names in slices[slices["note"] != ""].groupby("note")["slice"]:
        yield Concern(f"{listed(names)}. {note}")


def center(results: Results) -> Iterator[str]:
    yield f"Slices were merged into a centre on the spots of {listed(results.centers)}."
    for row in results.optional("center_check").itertuples():
        sentence = (f"Centre on {row.template}. " if len(results.centers) > 1 else "") + row.statement
        yield sentence if row.merging_helps else Concern(sentence)


def domains(results: Results) -> Iterator[str]:
    results.need(results.has(keys.DOMAIN), "domains", "domains")
    automatic = results.record.get("domains", {}).get(keys.DOMAIN, {}).get("automatic")
    how = "a number chosen from the data" if automatic else "as requested"
    yield f"The tissue was divided into {results.adata.obs[keys.DOMAIN].nunique()} domains, {how}."
    uses = Counter(label for own in results.labels.values() for label in own)
    apart = [name for name in results.labelled if all(uses[label] == 1 for label in results.labels[name])]
    if apart and len(results.labelled) > 1:
        yield Concern(
            f"The labels of {listed(apart)} occur in no other slice. Scores against labels then count shared "
            "domains as errors. Give like regions the same name."
        )
    for ari in results.optional("domain_scores").get("ARI", ()):
        yield f"They agree with the labels at ARI {ari:.2f}, where 0 is chance and 1 is identical."
    if genes := results.top_genes(6):
        yield f"Their strongest marker genes include {listed(genes)}."
    if len(sharing := results.optional("domain_sharing")):
        specific = sharing[sharing["present"] & (sharing["status"] == "specific")]
        for group, names in specific.groupby("group", observed=True)["domain"]:
            which = f"Only {group} has domain{'s' * (len(names) > 1)} {listed(names)}."
            yield Concern(f"{which} That may be biology, or an artefact of the sample.")
    if len(check := results.optional("denoising")):
        gain = 1 - check.set_index("method")["relative"]["stkit"]
        sentence = (
            f"Denoising {'cuts' if gain > 0 else 'raises'} the error on held-out counts by {abs(gain):.0%}."
        )
        yield sentence if gain > 0 else Concern(sentence)


def benchmarks(results: Results) -> Iterator[str]:
    for name, score, subject in (
        ("alignment_benchmark", "plan_accuracy", "In the alignment benchmark, stkit's accuracy is"),
        ("integration_benchmark", "ARI", "In the integration benchmark, stkit's ARI is"),
    ):
        table = results.optional(name)
        means = table.groupby("method", observed=True)[score].mean().dropna() if score in table else table[:0]
        if len(means) > 1 and "stkit" in means:
            own, rival = means["stkit"], means.drop("stkit").idxmax()
            sentence = f"{subject} {own:.2f}. The best other method, {rival}, has {means[rival]:.2f}."
            yield sentence if own > means[rival] - 0.02 else Concern(sentence)


TOPICS = {topic.__name__: topic for topic in (quality, alignment, center, domains, benchmarks)}

PAPERS = {
    "Zeira et al. (2022)": "PASTE. Nature Methods, doi:10.1038/s41592-022-01459-6.",
    "Tu and Zhang (2025)": "Tacos. PLOS Computational Biology, doi:10.1371/journal.pcbi.1012948.",
}


def methods(results: Results) -> Iterator[str]:
    """A sentence for each step that ran."""
    record = results.record
    yield f"Data were analysed with stkit {record.get('written_by', __version__)}."
    if len(record.get(keys.ALIGNMENT, {}).get("pairs", ())):
        used = record[keys.ALIGNMENT]["parameters"]
        overlap = "an estimated overlap" if used["overlap"] == "auto" else f"overlap {used['overlap']}"
        cost = used["cost"].upper().replace("EUCLIDEAN", "Euclidean")
        yield "Consecutive slices of each specimen were aligned by fused Gromov–Wasserstein optimal transport"
        yield f"after Zeira et al. (2022), with α = {used['alpha']}, the {cost} cost and {overlap}."
        yield f"They were moved rigidly{', and then warped smoothly' if used['warp'] else ''}."
    if results.center is not None:
        rank = results.center.obsm[keys.NMF].shape[1]
        yield f"Matching slices were merged into a centre, whose {rank} non-negative factors were clustered."
    if keys.EMBEDDING in results.adata.obsm:
        yield "All spots were embedded in one space by graph contrastive learning, after Tu and Zhang (2025)."
    if found := record.get("domains", {}).get(keys.DOMAIN):
        how = {"mixture": "a Gaussian mixture with shared covariance"}.get(found["method"])
        yield f"It was divided into {found['n_domains']} domains by {how or found['method'].title()}."
    if "decoder" in record:
        yield "Expression was denoised by a decoder fitted to the embedding."
    if len(results.optional("markers")):
        yield "Markers were ranked by Wilcoxon rank-sum tests on measured values, with adjusted p-values."
    if results.label_key:
        yield "Labels were used for scoring and display only."
