"""What was measured."""

import numpy as np

from stkit import _access, keys
from stkit.errors import InputError
from stkit.pl import Results
from stkit.report._parts import Concern, Items, counted, listed, maps, section, table


def findings(results: Results) -> Items:
    yield from _missing_genes(results)
    if "median_counts" not in (found := results.table("quality")):
        return
    shallow = found["median_counts"] < 0.5 * found["median_counts"].median()
    for chosen, sentence in (
        (shallow, "Spots have under half the usual counts in {}."),
        (found["empty_spots"] > 0.05 * found["spots"], "Over 5% of the spots have no counts in {}."),
        (found["pieces"] > 1, "Separate pieces of tissue in {}. If they are different sections, split them."),
    ):
        if chosen.any():
            yield Concern(sentence.format(listed(found["slice"][chosen])))


def _missing_genes(results: Results) -> Items:
    n_genes, common = results.adata.n_vars, len(_access.common_genes(results.adata))
    if common < n_genes:
        sentence = f"Every slice measured {common:,} of the {n_genes:,} genes."
        sentence += " The others are shown and tested only where they were measured."
        yield sentence if common > n_genes / 2 else Concern(sentence)
    if lost := max(results.record.get("genes", {}).get("lost", [0])):
        sentence = f"Genes that too few slices measured were left out: up to {lost:,} of a slice's."
        yield sentence if lost < n_genes else Concern(sentence)


def methods(results: Results) -> Items:
    adata, inputs = results.adata, results.record.get("inputs", {})
    genes = f" and {adata.n_vars:,} genes" * (adata.n_vars > 0)
    yield f"The data were {counted(len(results.slices), 'slice')}, with {adata.n_obs:,} spots{genes}."
    left_out = {
        "spots without a position": sum(inputs.get("without_position", [0])),
        "spots off the tissue": sum(inputs.get("off_tissue", [0])),
        "features other than genes": max(inputs.get("other_features", [0])),
    }
    if kinds := [f"{kind} ({count:,.0f})" for kind, count in left_out.items() if count > 0]:
        yield f"On reading, {listed(kinds)} were left out."
    yield from _missing_genes(results)


@section
def quality(results: Results, *, max_slices: int = 10) -> Items:
    """Counts of each slice, as mounted."""
    if not results.adata.n_vars:
        raise InputError("No counts: the slices hold no genes.")
    yield from maps(results, np.asarray(results.adata.X.sum(axis=1)).ravel(), max_slices, basis=keys.SPATIAL)
    yield "Counts in each spot, as mounted. Dark patches that follow no anatomy suggest damage."
    yield from table(results.table("quality"), "quality")
