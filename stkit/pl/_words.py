"""What a run found, what needs a look and how it was done, in plain sentences."""

from collections.abc import Iterator
from typing import Any

from stkit import keys
from stkit.pl._results import Results

Finding = tuple[bool, str]  # whether it needs a look, and the sentence

GLOSSARY = {
    "plan_accuracy": "the share of matches that join spots with the same label",
    "ceiling": "the best plan accuracy that the labels allow when every spot must be matched",
    "overlap": "the share of the first slice that was matched",
    "neighbour_agreement": "how often the nearest spot of the moved slice has the same label",
    "coverage": "the share of spots that have such a neighbour",
    "evidence": "how far the fit's agreement exceeds what unrelated tissue gives by chance",
    "relative": "the error on held-out counts, as a share of that without denoising",
    "coherence": "how much more often neighbours share a group than by chance, as a z-score",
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


def quality(results: Results) -> Iterator[Finding]:
    table = results.table("quality")
    for chosen, sentence in (
        (
            table["median_counts"] < 0.5 * table["median_counts"].median(),
            "Under half the usual counts a spot in {}.",
        ),
        (table["empty_spots"] > 0.05 * table["spots"], "Over 5% of the spots have no counts in {}."),
        (table["pieces"] > 1, "Separate pieces of tissue in {}. If they are different sections, split them."),
    ):
        if chosen.any():
            yield True, sentence.format(listed(table["slice"][chosen]))


def alignment(results: Results) -> Iterator[Finding]:
    pairs, scores = results.pairs, results.optional("alignment_scores")
    good = pairs[pairs["verdict"] == "good"]
    sentence = f"{len(good)} of {len(pairs)} pairs of slices aligned well"
    yield (
        False,
        sentence
        + (f", sharing {good['overlap'].mean():.0%} of their tissue on average." if len(good) else "."),
    )
    if len(scores) and scores["plan_accuracy"].notna().any():
        yield (
            False,
            f"{scores['plan_accuracy'].mean():.0%} of matched spots carry the same label. Labels were not used to align.",
        )
    for pair in pairs[pairs["verdict"] != "good"].itertuples():
        yield True, f"{pair.a} and {pair.b}: {pair.verdict}. {pair.reason}"
    for row in results.record[keys.ALIGNMENT]["slices"].itertuples():
        if row.note:
            yield True, f"Slice {row.slice}: {row.note}"
    if len(mirrored := pairs[pairs["mirrored"] & pairs["stacked"]]):
        yield False, f"Mirrored to fit the slice before, as if mounted face down: {listed(mirrored['b'])}."


def center(results: Results) -> Iterator[Finding]:
    yield False, f"Slices were merged into a centre on the spots of {listed(results.centers)}."
    for row in results.optional("center_check").itertuples():
        yield (
            not row.merging_helps,
            (f"Centre on {row.template}. " if len(results.centers) > 1 else "") + row.statement,
        )


def domains(results: Results) -> Iterator[Finding]:
    results.need(results.has(keys.DOMAIN), "domains", "domains")
    chosen = results.record.get("domains", {}).get(keys.DOMAIN, {}).get("automatic")
    sentence = f"The tissue divides into {results.adata.obs[keys.DOMAIN].nunique()} domains"
    yield False, sentence + (", a number chosen from the data." if chosen else ", as requested.")
    for ari in results.optional("domain_scores").get("ARI", ()):
        yield False, f"They agree with the labels at ARI {ari:.2f}, where 0 is chance and 1 is identical."
    if len(sharing := results.optional("domain_sharing")):
        for row in sharing[sharing["present"] & (sharing["status"] == "specific")].itertuples():
            yield (
                True,
                f"Domain {row.domain} is found only in {row.group}. It may be biology, or an artefact of that sample.",
            )
    if len(genes := results.top_genes(6)):
        yield False, f"Their strongest marker genes include {listed(genes)}."
    if len(check := results.optional("denoising")):
        errors = check.set_index("method")["relative"]
        yield (
            errors["stkit"] >= 1,
            f"Denoising changes the error on held-out counts by {errors['stkit'] - 1:+.0%}.",
        )


def benchmarks(results: Results) -> Iterator[Finding]:
    for name, score, subject in (
        ("alignment_benchmark", "plan_accuracy", "Alignment matches the labels with accuracy"),
        ("integration_benchmark", "ARI", "Clusters of the embedding agree with the labels at ARI"),
    ):
        if (
            score in (table := results.optional(name))
            and len(means := table.groupby("method", observed=True)[score].mean().dropna()) > 1
        ):
            rival = means.drop("stkit").idxmax()
            sentence = (
                f"{subject} {means['stkit']:.2f}; the best other method, {rival}, has {means[rival]:.2f}."
            )
            yield bool(means["stkit"] < means[rival] - 0.02), sentence


TOPICS = {
    "quality": quality,
    "alignment": alignment,
    "center": center,
    "domains": domains,
    "benchmarks": benchmarks,
}

PASTE = "Zeira R, Land M, Strzalkowski A, Raphael BJ (2022). Nature Methods. doi:10.1038/s41592-022-01459-6 (PASTE)."
TACOS = "Tu and Zhang (2025). PLOS Computational Biology. doi:10.1371/journal.pcbi.1012948 (Tacos)."


def methods(results: Results) -> Iterator[tuple[str, str | None]]:
    """A sentence for each step that ran, with the paper to cite."""
    record = results.record
    version = results.run.get("versions", {}).get("stkit", record.get("written_by", ""))
    yield f"Data were analysed with stkit {version}.", None
    if len(record.get(keys.ALIGNMENT, {}).get("pairs", ())):
        used = record[keys.ALIGNMENT]["parameters"]
        overlap = (
            "an overlap estimated from the data"
            if used["overlap"] == "auto"
            else f"overlap {used['overlap']}"
        )
        yield (
            "Consecutive slices of each specimen were aligned by fused Gromov–Wasserstein optimal transport, after "
            f"Zeira et al. (2022), with α = {used['alpha']}, the {used['cost']} cost, {overlap}, and a rigid fit"
            f"{' followed by a smooth warp' if used['warp'] else ''}.",
            PASTE,
        )
    if results.center is not None:
        rank = results.center.obsm[keys.NMF].shape[1]
        yield (
            f"Matching slices were merged into a centre slice with {rank} non-negative factors, and those were clustered by k-means.",
            PASTE,
        )
    if keys.EMBEDDING in results.adata.obsm:
        yield (
            "All spots were embedded in one space by graph contrastive learning, after Tu and Zhang (2025).",
            TACOS,
        )
    if found := record.get("domains", {}).get(keys.DOMAIN):
        how = (
            "a Gaussian mixture with shared covariance"
            if found["method"] == "mixture"
            else f"{found['method'].title()} clustering"
        )
        yield f"{found['n_domains']} domains were found in the embedding by {how}.", None
    if "decoder" in record:
        yield "Expression was denoised by a decoder fitted to the embedding.", TACOS
    if len(results.optional("markers")):
        yield (
            "Markers were ranked by Wilcoxon rank-sum tests on measured values, with adjusted p-values.",
            None,
        )
    if results.label_key:
        yield "Labels were used for scoring and display only.", None
