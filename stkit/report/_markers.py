"""The genes that set groups apart."""

from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from stkit import keys, pl
from stkit.errors import InputError
from stkit.pl import Results, page
from stkit.report._parts import Concern, Items, heading, is_first_release, listed, named, section, set_aside

_FDR = 0.01  # PASTE's


def _raised(found: pd.DataFrame) -> pd.DataFrame:
    """The rows that are findings, with every group's best first."""
    significant = found[(found["p_adjusted"] < _FDR) & (found["log2_fold_change"] > 0)]
    return significant.astype({"gene": str, "group": str}).sort_values("rank", kind="stable")


def leading_genes(results: Results, most: int, name: str, *, groups: Iterable[Any] | None) -> list[str]:
    """The best marker of each of `groups`, then the second best, and so on."""
    if groups is None or results.optional(name).empty:
        return []
    found = _raised(results.table(name))
    found = found[found["group"].isin(pd.Series(groups).drop_duplicates().astype(str))]
    return list(
        found.iloc[np.argsort(found.groupby("group").cumcount(), kind="stable")]["gene"].unique()[:most]
    )


def best_markers(results: Results, name: str, group: str) -> page.Html:
    """A row for each group, with its ten best markers."""
    found = results.table(name)
    best = _raised(found).groupby("group")["gene"].agg(lambda genes: ", ".join(genes.head(10)))
    best = best.reindex(found["group"].unique().astype(str), fill_value="none").rename_axis(group)
    return page.table(best.reset_index(name=f"strongest markers (raised, adjusted p < {_FDR})"), name=name)


def _kept(results: Results) -> list[str]:
    """The slices that were not set aside, or all if none is left."""
    aside = set_aside(results)
    return [name for name in results.slices if name not in aside] or list(results.slices)


def _foreign(results: Results) -> list[str]:
    """The domains that lie mostly in slices that were set aside."""
    obs = results.adata.obs
    if not set_aside(results):
        return []
    share = obs[keys.SLICE].isin(_kept(results)).groupby(obs[keys.DOMAIN], observed=True).mean()
    return list(share.index[share < 0.5].astype(str))


def _headline(results: Results, most: int) -> list[str]:
    if results.optional("markers").empty:
        return []
    groups = set(results.table("markers")["group"].unique().astype(str)) - set(_foreign(results))
    return leading_genes(results, most, "markers", groups=list(groups))


def findings(results: Results) -> Iterator[str]:
    found = results.table("markers")
    if genes := _headline(results, 6):
        yield f"The domains' strongest marker genes include {listed(genes)}."
    if foreign := _foreign(results):
        yield Concern(
            f"Most spots of {named('domain', foreign)} lie in {listed(set_aside(results))}, set aside."
        )
    with_markers = set(_raised(found)["group"])
    if bare := [group for group in found["group"].unique().astype(str) if group not in with_markers]:
        yield Concern(f"No gene is significantly raised in {named('domain', bare)}.")


def methods(results: Results) -> Iterator[str]:
    if results.optional("markers").empty and results.optional("center_markers").empty:
        return
    yield "Markers were ranked by Wilcoxon rank-sum tests of each group against the rest, on log counts per 10,000."
    if not is_first_release(results):
        yield "Each p-value is the larger of that test's and a quasi-Poisson test's, which allows for depth."
    yield f"Markers were called at a Benjamini–Hochberg false discovery rate of {_FDR:.0%}."


def markers(results: Results, *, genes: str | Sequence[str] = ()) -> list[Any]:
    """Each domain's markers, and maps of `genes` or else of the best markers. An unknown gene is an error."""
    names = str(genes).split(",") if np.isscalar(genes) else genes
    wanted = [name for gene in names if (name := str(gene).strip())]
    for gene in wanted:
        if gene not in results.genes:
            known = {name.casefold(): name for name in results.genes}
            close = get_close_matches(gene.casefold(), known, n=1)
            advice = f"Did you mean {known[close[0]]!r}?" if close else "Leave it out of `genes`."
            raise InputError(f"The results have no gene {gene!r}. {advice}")
    return _markers(results, wanted or _headline(results, 4))


@section
def _markers(results: Results, genes: list[str]) -> Items:
    if not genes or len(results.optional("markers")):
        yield best_markers(results, "markers", "domain")
        if len(raised := _raised(results.table("markers"))):
            yield pl.dotplot(results.adata, raised, n_genes=np.clip(45 // raised["group"].nunique(), 1, 3))
            yield "Each domain's best markers. A dot's area is the share of spots that have the gene."
    for start in range(0, len(genes), 4):
        batch = genes[start : start + 4]
        columns = list(map(partial(_gene_maps, results), batch, results.measured(batch).T))
        yield pl.grid([panel for row in zip(*columns, strict=True) for panel in row], len(batch))
    if genes:
        denoised = " Tests use measured values; denoised ones are for looking." * (
            "decoder" in results.record
        )
        yield f"Each gene in the slice that has most of it, in {results.measured.unit}.{denoised}"
    if len(results.optional("edited_markers")):
        yield heading("Markers of the domains as they were edited before the run")
        yield best_markers(results, "edited_markers", "domain")


def _gene_maps(results: Results, gene: str, values: np.ndarray) -> list[Any]:
    """A gene as measured and denoised, in the slice that has most of it; if possible, not one set aside."""
    kept, totals = _kept(results), {name: values[rows].sum() for name, rows in results.slices.items()}
    measured = [name for name, total in totals.items() if np.isfinite(total)]
    name = max(measured or totals, key=lambda name: (name in kept, totals[name]))
    (xy, units), rows = results.place(name), results.slices[name]
    shown = {f"{gene} in {name}": values[rows]}
    if "decoder" in results.record:
        shown[f"{gene}, denoised"] = results.denoiser(rows)(gene)
    return pl.maps(xy, shown, um_per_unit=units, size=200).values()
