"""What differs between conditions."""

from collections.abc import Iterator

import pandas as pd

from stkit.pl import Results
from stkit.report._parts import Concern, Items, counted, heading, listed, named, section, table

_FDR = 0.05
_COMPARISON = ["group", "condition", "reference"]


def _comparisons(results: Results) -> pd.DataFrame:
    """A row for each comparison of genes: its replicates, how many genes were tested and differ, and any note."""
    found = results.table("conditions").astype(dict.fromkeys([*_COMPARISON, "note"], str))
    found = found.assign(differs=found["p_adjusted"] < _FDR)
    return found.groupby(_COMPARISON, sort=False, as_index=False).agg(
        n_condition=("n_condition", "max"),
        n_reference=("n_reference", "max"),
        genes_tested=("p_adjusted", "count"),
        genes_that_differ=("differs", "sum"),
        note=("note", "first"),
    )


def _replicate(results: Results) -> str:
    return "specimen"


def findings(results: Results) -> Iterator[str]:
    for (condition, reference), own in _comparisons(results).groupby(["condition", "reference"], sort=False):
        contrast, tested = f"{condition} and {reference}", own[own["genes_tested"] > 0]
        differing = tested[tested["genes_that_differ"] > 0]
        if tested.empty:
            yield Concern(f"No gene could be tested between {contrast}. {own['note'].iloc[0]}")
        elif differing.empty:
            yield f"No gene differs between {contrast} at a false discovery rate of {_FDR:.0%}."
        else:
            counts = [f"{row.genes_that_differ:,} in domain {row.group}" for row in differing.itertuples()]
            yield f"Genes differ between {contrast} at a false discovery rate of {_FDR:.0%}: {listed(counts)}."
        if 0 < len(tested) < len(own):
            yield f"They could not be compared in {named('domain', own['group'][own['genes_tested'] == 0])}."


def methods(results: Results) -> Iterator[str]:
    if _comparisons(results)["genes_tested"].any():
        yield (
            "Conditions were compared within each domain by moderated t-tests on log counts summed over each "
            "specimen, with Benjamini–Hochberg adjustment."
        )


@section
def conditions(results: Results) -> Items:
    """Genes that differ between conditions."""
    yield from table(_comparisons(results), "comparisons")
    yield f"Each {_replicate(results)} is one replicate, however many slices and spots it has; n counts them."
    found = results.ranked("conditions")
    if len(found := found[found["p_adjusted"] < _FDR]):
        yield heading(f"{counted(len(found), 'difference')} at a false discovery rate of {_FDR:.0%}")
        yield from table(found, "conditions", most=30)
