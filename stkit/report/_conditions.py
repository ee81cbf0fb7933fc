"""What differs between conditions: genes, and the shares of domains."""

from collections.abc import Iterator

import pandas as pd

from stkit import keys, pl
from stkit.pl import Results
from stkit.report._parts import (
    Concern,
    Items,
    counted,
    has_later_edits,
    heading,
    is_first_release,
    listed,
    named,
    section,
    table,
)

_FDR = 0.05
_AT_FDR = f"at a false discovery rate of {_FDR:.0%}"
_CONTRAST = ["condition", "reference"]
_WHOLE = "all"  # the group that stands for the whole tissue


def _comparisons(results: Results) -> pd.DataFrame:
    """A row for each comparison of genes: its replicates, how many genes were tested and differ, and any note."""
    found = results.table("conditions")
    found = found.assign(differs=found["p_adjusted"] < _FDR)
    rows = found.groupby(["group", *_CONTRAST], sort=False, observed=True).agg(
        n_condition=("n_condition", "max"),
        n_reference=("n_reference", "max"),
        genes_tested=("p_adjusted", "count"),
        genes_that_differ=("differs", "sum"),
        note=("note", "first"),
    )
    return rows.reset_index().astype(dict.fromkeys(["group", *_CONTRAST, "note"], str))


def _replicate(results: Results) -> str:
    return "specimen" if is_first_release(results) else "donor"


def _place(group: str) -> str:
    return "the whole tissue" if group == _WHOLE else f"domain {group}"


def _genes(results: Results) -> Iterator[str]:
    for (condition, reference), own in _comparisons(results).groupby(_CONTRAST, sort=False):
        contrast, tested = f"{condition} and {reference}", own[own["genes_tested"] > 0]
        differing = tested[tested["genes_that_differ"] > 0]
        if tested.empty:
            yield Concern(f"No gene could be tested between {contrast}. {own['note'].iloc[0]}")
            continue
        counts = listed(f"{row.genes_that_differ:,} in {_place(row.group)}" for row in differing.itertuples())
        sentence = f"Genes that differ between {contrast}, {_AT_FDR}: {counts or 'none'}."
        if len(tested) < len(own):
            sentence += f" They could not be tested in {named('domain', own['group'].drop(tested.index))}."
        yield sentence


def _shares(results: Results) -> Iterator[str]:
    if (found := results.optional("composition_test")).empty:
        return
    for (condition, reference), own in found.dropna(subset="p_adjusted").groupby(_CONTRAST, observed=True):
        changes = listed(
            f"domain {row.group} is {'larger' if row.log2_fold_change > 0 else 'smaller'}"
            for row in own[own["p_adjusted"] < _FDR].itertuples()
        )
        changes = changes or "no domain differs"
        yield f"As a share of the tissue in {condition} against {reference}, {changes} {_AT_FDR}."


def findings(results: Results) -> Iterator[str]:
    yield from _genes(results)
    yield from _shares(results)


def methods(results: Results) -> Iterator[str]:
    tested = _comparisons(results).query("genes_tested > 0")
    places = dict.fromkeys(
        "the whole tissue" if group == _WHOLE else "each domain" for group in tested["group"]
    )
    test = "negative binomial regression with depth offsets and quasi-likelihood F-tests"
    test = "moderated t-tests of logs" if is_first_release(results) else test
    if places:
        yield (
            f"Conditions were compared in {listed(places)}, on counts summed over each {_replicate(results)}, "
            f"by {test}, with Benjamini–Hochberg adjustment."
        )
    if tested["note"].str.contains("Paired").any():
        yield f"Tests were paired within {_replicate(results)}s where the design allowed."
    if any(_shares(results)):
        yield "The domains' shares were compared by t-tests on the logits of each donor's shares."


@section
def conditions(results: Results) -> Items:
    """Genes, and shares of domains, that differ between conditions."""
    yield from table(_comparisons(results), "comparisons")
    found = results.ranked("conditions")
    yield f"Each {_replicate(results)} is one replicate, however many slices and spots it has, and n counts them."
    if "grouping" in found:
        edited = " as they were edited before the run" * (found["grouping"].iloc[0] == keys.EDITED)
        yield f"Group “{_WHOLE}” is the whole tissue, and the others are the domains{edited}."
    if len(found := found[found["p_adjusted"] < _FDR].drop(columns="grouping", errors="ignore")):
        yield heading(f"{counted(len(found), 'difference')} {_AT_FDR}")
        yield from table(found, "conditions", most=30)
    if len(shares := results.optional("composition_test")):
        yield heading("Shares of the domains")
        grouping = shares["grouping"].iloc[0]
        if grouping == keys.DOMAIN or (results.has(grouping) and not has_later_edits(results)):
            yield pl.compare_composition(results.adata, grouping, tests=shares)
        yield from table(shares.drop(columns="grouping"), "composition")
