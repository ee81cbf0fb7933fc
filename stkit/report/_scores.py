"""Scores, beside those of simpler methods."""

import pandas as pd

from stkit import keys, pl
from stkit.errors import InputError
from stkit.pl import Results
from stkit.report._alignment import representations
from stkit.report._parts import Concern, Items, counted, section, table

_TIE = 0.02  # smaller leads are within the spread between seeds
_FIRST_SAMPLE = 5_000  # spots of a slice that the other methods saw in stkit 0.2, whose table has no `spots`


def alignment_means(results: Results) -> pd.DataFrame:
    """Each method's means over the `pairs` on which all methods were scored alike."""
    if (found := results.optional("alignment_benchmark")).empty:
        return found
    found = found.astype({"a": str, "b": str, "method": str}).dropna(subset="plan_accuracy")
    alike = found.groupby(["a", "b"])["method"].transform("nunique") == found["method"].nunique()
    if "spots" not in found:
        whole = [name for name, rows in results.slices.items() if len(rows) <= _FIRST_SAMPLE]
        alike &= found["a"].isin(whole) & found["b"].isin(whole)
    methods = found[alike].drop(columns=["spots", "ceiling"], errors="ignore").groupby("method", sort=False)
    return methods.size().to_frame("pairs").join(methods.mean(numeric_only=True)).reset_index()


def findings(results: Results) -> Items:
    for found, score, subject in (
        (alignment_means(results), "plan_accuracy", "On the same spots, stkit's matches follow"),
        (results.optional("integration_benchmark"), "ARI", "Clustered alike, stkit's embedding follows"),
    ):
        scores = found.set_index("method")[score].dropna() if score in found else pd.Series()
        if len(scores) > 1 and "stkit" in scores:
            rival = scores.drop("stkit").idxmax()
            lead = scores["stkit"] - scores[rival]
            standing = "about as well as" if abs(lead) < _TIE else "better than" if lead > 0 else "worse than"
            meaning = f": {pl.GLOSSARY[rival]}" if rival in pl.GLOSSARY else ""
            sentence = f"{subject} the labels {standing} the best baseline, “{rival}”{meaning}."
            yield sentence if lead > -_TIE else Concern(sentence)
    if len(check := results.optional("denoising")):
        gain = 1 - check.set_index("method")["relative"]["stkit"]
        change = f"{'cuts' if gain > 0 else 'raises'} the error by {abs(gain):.0%}"
        sentence = f"Denoising {change}, on a random half of the counts that it never saw."
        yield sentence if gain > 0 else Concern(sentence)


def methods(results: Results) -> Items:
    clustered = results.record.get("domains", {}).get(keys.DOMAIN, {}).get("embedding_key")
    batches = results.record.get("embeddings", {}).get(keys.EMBEDDING, {}).get("batch_key")
    if results.label_key and results.label_key not in [*representations(results), clustered, batches]:
        yield "Labels were used for scoring and display only."


@section
def alignment_scores(results: Results) -> Items:
    """Accuracy against the labels, beside other methods' if those were run."""
    if len(means := alignment_means(results)):
        yield "Every method on the same sample of spots, of the same pairs. Only stkit may leave spots unmatched."
        yield from table(means, "alignment_benchmark", bars=True)
    elif len(results.optional("alignment_benchmark")):
        yield "No comparison: the other methods were scored on other spots than stkit. Run the analysis again."
    found = results.table("alignment_scores").rename(columns={"a": "first", "b": "second"})
    yield "stkit's alignment, on all spots of each pair that has labels. Higher is better."
    yield from table(found, "alignment_scores")


@section
def integration_scores(results: Results) -> Items:
    """The embedding's scores beside other methods'."""
    if (found := results.table("integration_benchmark")).shape[1] < 2:
        raise InputError("No integration scores: they need labels, or more than one slice.")
    yield "Higher is better. Good mixing counts only if labels also stay apart, so read the scores together."
    yield from table(found, "integration_benchmark", bars=True)
    if "n_domains" in found:
        yield "For ARI and NMI, every embedding was divided into domains in the same way, on the same spots."
    elif "ARI" in found:
        told = results.run.get("parameters", {}).get("n_domains")
        number = counted(told, "cluster") if told else "as many clusters as there are labels"
        yield f"For ARI and NMI, every embedding was clustered into {number}. Those clusters are shown nowhere."


@section
def denoising(results: Results) -> Items:
    """The check of denoising on held-out counts."""
    yield from table(results.table("denoising"), "denoising", bars=True)


@section
def coherence(results: Results) -> Items:
    """Spatial coherence beside depth."""
    yield from table(results.table("coherence").rename(columns={"labels": "grouping"}), "coherence")
    yield "Few counts or few spots lower coherence by themselves, so compare only rows that are alike in both."
