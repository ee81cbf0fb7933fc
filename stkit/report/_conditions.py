"""What differs between conditions: genes, and the shares of domains."""

import pandas as pd

from stkit import keys, pl
from stkit.pl import Results
from stkit.report._parts import (
    Concern,
    Items,
    counted,
    edits,
    heading,
    is_first_release,
    listed,
    section,
    table,
)

_FDR = 0.05
_AT_FDR = f"at a false discovery rate of {_FDR:.0%}"
_CONTRAST = ["condition", "reference"]


def _comparisons(results: Results) -> pd.DataFrame:
    """A row for each comparison of genes: its replicates, how many genes were tested and differ, and any note."""
    found = results.table("conditions").assign(differs=lambda found: found["p_adjusted"] < _FDR)
    rows = found.groupby(["group", *_CONTRAST], sort=False, observed=True).agg(
        n_condition=("n_condition", "max"),
        n_reference=("n_reference", "max"),
        genes_tested=("p_adjusted", "count"),
        genes_that_differ=("differs", "sum"),
        note=("note", "first"),
    )
    rows["genes_that_differ"] = rows["genes_that_differ"].where(rows["genes_tested"] > 0)
    rows = rows.reset_index().astype(dict.fromkeys([*_CONTRAST, "note"], str))
    return rows.assign(
        group=["the whole tissue" if name == "all" else f"domain {name}" for name in rows["group"]]
    )


def _tested_shares(results: Results) -> pd.DataFrame:
    found = results.optional("composition_test")
    return found.dropna(subset="p_adjusted") if len(found) else pd.DataFrame(columns=_CONTRAST)


def findings(results: Results) -> Items:
    for (condition, reference), own in _comparisons(results).groupby(_CONTRAST, sort=False):
        contrast, untested = f"{condition} and {reference}", own[own["genes_tested"] == 0]
        if len(untested) == len(own):
            yield Concern(f"No gene could be tested between {contrast}. {own['note'].iloc[0]}")
            continue
        differing = own[own["genes_that_differ"] > 0]
        counts = listed(f"{row.genes_that_differ:,.0f} in {row.group}" for row in differing.itertuples())
        but = f" They could not be tested in {listed(untested['group'])}." * (len(untested) > 0)
        yield f"Genes that differ between {contrast}, {_AT_FDR}: {counts or 'none'}.{but}"
    for (condition, reference), own in _tested_shares(results).groupby(_CONTRAST, observed=True):
        changes = listed(
            f"domain {row.group} is {'larger' if row.log2_fold_change > 0 else 'smaller'}"
            for row in own[own["p_adjusted"] < _FDR].itertuples()
        )
        yield f"In share of the tissue, {condition} against {reference}, {changes or 'no domain differs'} {_AT_FDR}."


def methods(results: Results) -> Items:
    if len(tested := _comparisons(results).query("genes_tested > 0")):
        places = listed(tested["group"].str.replace("^domain .*", "within domains", regex=True).unique())
        test = "donor, by negative binomial regression with depth offsets and quasi-likelihood F-tests"
        test = "specimen, by moderated t-tests of their logs" if is_first_release(results) else test
        paired = ", paired where the design allowed" * bool(tested["note"].str.contains("Paired").any())
        yield f"Conditions were compared in {places}, on counts summed over each {test}{paired},"
        yield "with Benjamini–Hochberg adjustment."
    if len(_tested_shares(results)):
        yield "The domains' shares were compared by t-tests on the logits of each donor's shares."


@section
def conditions(results: Results) -> Items:
    """Genes, and shares of domains, that differ between conditions."""
    yield from table(_comparisons(results), "comparisons")
    found, replicate = results.ranked("conditions"), "specimen" if is_first_release(results) else "donor"
    grouping = found.pop("grouping").iloc[0] if "grouping" in found else keys.DOMAIN
    edited = " The domains are as they were edited before the run." * (grouping == keys.EDITED)
    yield f"Each {replicate} is one replicate, however many slices and spots it has, and n counts them.{edited}"
    if len(found := found[found["p_adjusted"] < _FDR]):
        yield heading(f"{counted(len(found), 'difference')} {_AT_FDR}")
        yield from table(found, "conditions", most=30)
    if len(shares := results.optional("composition_test")):
        yield heading("Shares of the domains")
        if not edited or (results.has(grouping) and edits(results, since_run=True).empty):
            yield pl.compare_composition(results.adata, grouping, tests=shares)
        yield from table(shares.drop(columns="grouping"), "composition")
