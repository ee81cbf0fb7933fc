"""The genes that set groups apart."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from stkit import _access, keys, pl, tl
from stkit.pl import Results, page
from stkit.report._parts import Concern, Items, heading, is_first_release, listed, section, set_aside

_FDR = 0.01  # PASTE's


def _raised(results: Results, name: str) -> pd.DataFrame:
    """The rows of a table of markers that are findings: every group's best, then its second best, and so on."""
    found = results.table(name).query(f"p_adjusted < {_FDR} and log2_fold_change > 0")
    found = found.astype({"gene": str, "group": str}).sort_values("rank", kind="stable")
    return found.iloc[np.argsort(found.groupby("group").cumcount(), kind="stable")]


def leading_genes(results: Results, name: str, groups: Any) -> list[str]:
    """The markers of these groups, best first."""
    if results.optional(name).empty:
        return []
    found = _raised(results, name)
    return list(found["gene"][found["group"].isin(pd.Index(groups).unique().astype(str))].unique())


def best_markers(results: Results, name: str, group: str) -> page.Html:
    """A row for each group, with its ten best markers."""
    best = _raised(results, name).groupby("group")["gene"].agg(lambda genes: ", ".join(genes.head(10)))
    best = best.reindex(results.table(name)["group"].unique().astype(str), fill_value="none").rename_axis(
        group
    )
    return page.table(best.to_frame(f"strongest markers (raised, adjusted p < {_FDR})"), name=name)


def _is_foreign(results: Results) -> pd.Series:
    """For each domain, whether it lies mostly in slices that were set aside from a stack."""
    obs = results.adata.obs
    aside = obs.get(keys.SLICE, pd.Series(index=obs.index)).isin(set_aside(results))
    return (aside & ~aside.all()).groupby(obs[keys.DOMAIN], observed=True).mean().rename(str) > 0.5


def findings(results: Results) -> Items:
    tested, foreign = results.table("markers")["group"].unique().astype(str), _is_foreign(results)
    if genes := leading_genes(results, "markers", foreign.index[~foreign])[:6]:
        yield f"The domains' strongest marker genes include {listed(genes)}."
    if foreign.any():
        yield Concern(
            f"Most spots of {listed(foreign.index[foreign], 'domain')} lie in slices that were set aside."
        )
    if len(bare := pd.Index(tested).difference(_raised(results, "markers")["group"], sort=False)):
        yield Concern(f"No gene is significantly raised in {listed(bare, 'domain')}.")


def methods(results: Results) -> Items:
    if len(results.optional("markers")) or len(results.optional("center_markers")):
        yield "Markers were ranked by Wilcoxon rank-sum tests of each group against the rest, on counts per 10,000,"
        if not is_first_release(results):
            yield "given p-values by quasi-Poisson tests that allow for depth,"
        yield f"and called at a Benjamini–Hochberg false discovery rate of {_FDR:.0%}."


def markers(results: Results, *, genes: str | Sequence[str] = ()) -> list[Any]:
    """Each domain's markers, and maps of `genes` or else of the best markers. An unknown gene is an error."""
    names = str(genes).split(",") if np.isscalar(genes) else genes
    wanted = [name for gene in names if (name := str(gene).strip())]
    for gene in wanted:
        _access.lookup(results.genes, gene, "The list of genes")
    return _markers(results, wanted)


@section
def _markers(results: Results, genes: list[str]) -> Items:
    if not genes or len(results.optional("markers")):
        yield best_markers(results, "markers", "domain")
        raised, foreign = _raised(results, "markers"), _is_foreign(results)
        genes = genes or leading_genes(results, "markers", foreign.index[~foreign])[:4]
        if len(raised):
            yield pl.dotplot(results.adata, raised, n_genes=np.clip(45 // len(foreign), 1, 3))
    for start in range(0, len(genes), 4):
        batch = genes[start : start + 4]
        measured = results.measured(batch).T
        denoised = tl.decode(results.adata, batch).T if "decoder" in results.record else [None] * len(batch)
        columns = map(partial(_gene_maps, results), batch, measured, denoised)
        yield pl.grid([panel for row in zip(*columns, strict=True) for panel in row], len(batch))
    if genes:
        yield f"Each gene in the slice that has most of it, in {results.measured.unit}. Tests use measured values."
    if len(results.optional("edited_markers")):
        yield heading("Markers of the domains as they were edited before the run")
        yield best_markers(results, "edited_markers", "domain")


def _gene_maps(results: Results, gene: str, values: np.ndarray, denoised: Any) -> list[Any]:
    """A gene as measured and denoised, in the slice that has most of it; if possible, not one set aside."""
    aside, totals = set_aside(results), {name: values[rows].sum() for name, rows in results.slices.items()}
    name = max(totals, key=lambda name: (np.isfinite(totals[name]), name not in aside, totals[name]))
    (xy, units), rows = results.place(name), results.slices[name]
    shown = {f"{gene} in {name}": values[rows]}
    if denoised is not None:
        shown[f"{gene}, denoised"] = denoised[rows]
    return pl.maps(xy, shown, um_per_unit=units, size=200).values()
