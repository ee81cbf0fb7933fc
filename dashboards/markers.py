"""One gene as measured, denoised and merged, and the table of markers."""

from collections.abc import Callable
from typing import Any

import holoviews as hv
import numpy as np
import panel as pn

from stkit import keys, pl

from .view import View, attempt, figure, following, table, words

_DENOISED_SPOTS = 50_000  # denoised values are smooth, so a sample draws the same picture


class Markers(View):
    def build(self) -> list[Any]:
        results = self.results
        self.search = self.gene()
        self.chosen = self.search.clone()  # never empty, as the box is while it is cleared
        self.search.param.watch(
            lambda event: event.new in results.genes and setattr(self.chosen, "value", event.new), "value"
        )
        first = next(iter(results.centers)) if results.center is not None else None
        name = self.select("slice", "Slice", list(results.slices), first)
        groupings = [title for title in results.colorings if title != "Confidence"]
        by = self.select("by", "Violins by", groupings)
        sources = {"Domains": "markers", "Centre clusters": "center_markers", "Conditions": "conditions"}
        source = self.select("table", "Table of", list(sources))
        return [
            pn.Row(self.search, name, by, source),
            following(self.maps, name),
            following(self.violins, by),
            following(lambda title: self.listing(sources[title]), source),
        ]

    def for_gene(self, draw: Callable[[str], Any]) -> hv.DynamicMap:
        """A figure that is updated in place, and so keeps its zoom."""
        return hv.DynamicMap(pn.bind(draw, self.chosen), cache_size=1)

    def maps(self, name: str) -> pn.Column:
        results, rows = self.results, self.results.slices[name]
        xy, units = results.place(name)
        frame = pl.Frame.around(xy, units)

        def panel(kind: str, at: np.ndarray, values: Callable[[str], np.ndarray]) -> hv.DynamicMap:
            placed = frame(at)
            return self.for_gene(lambda gene: pl.tile(placed, values(gene), f"{gene}, {kind}", frame, 300))

        def denoised() -> hv.DynamicMap:
            some = (
                slice(None)
                if len(rows) <= _DENOISED_SPOTS
                else np.random.default_rng(0).choice(len(rows), _DENOISED_SPOTS, replace=False)
            )
            return panel("denoised", xy[some], results.denoiser(rows[some]))

        def merged() -> hv.DynamicMap:
            template = results.template_of(name)
            own = results.centers[template]
            return panel(
                "centre", results.place(template)[0], lambda gene: results.expression(gene, center=True)[own]
            )

        parts = [
            panel("measured", xy, lambda gene: results.expression(gene)[rows]),
            attempt(denoised),
            attempt(merged),
        ]
        drawn = [part for part in parts if isinstance(part, hv.DynamicMap)]
        notes = [part for part in parts if not isinstance(part, hv.DynamicMap)]
        return pn.Column(figure(pl.grid(drawn, 3, linked=True)), *notes)

    def violins(self, grouping: str) -> Any:
        by, comparison = self.results.colorings[grouping], self.results.comparison
        split = comparison if comparison == keys.CONDITION != by else None

        def draw(gene: str) -> hv.Overlay:
            title = f"{gene}, measured in all slices (log counts per 10,000); dots are means"
            return pl.violins(
                self.adata, self.results.expression(gene), by=by, split=split, title=title, width=1000
            )

        return figure(self.for_gene(draw))

    def listing(self, name: str) -> pn.Column:
        found = self.results.table(name)
        found = (
            found.sort_values("rank", kind="stable") if "rank" in found else found.sort_values("p_adjusted")
        )
        notes = [
            words(note, "note") for note in found.get("note", found.index[:0]).dropna().unique()[:2] if note
        ]
        rows = table(
            found.drop(columns="note", errors="ignore"),
            name,
            on_row=lambda row: setattr(self.search, "value", row["gene"]),
        )
        return pn.Column(*notes, words("Click a row to draw its gene, or a heading to sort."), rows)
