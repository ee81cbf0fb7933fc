"""One gene as measured, denoised and merged, and the table of markers."""

from collections.abc import Callable
from typing import Any

import holoviews as hv
import numpy as np
import panel as pn

from stkit import keys, pl

from .view import View, attempt, figure, following, table, words

_DENOISED_SPOTS = 40_000  # denoised values are smooth, so a sample draws the same picture
_TABLES = {"Domains": "markers", "Centre clusters": "center_markers", "Conditions": "conditions"}


class Markers(View):
    def build(self) -> list[Any]:
        results = self.results
        self.search = self.gene()
        template = None if results.center is None else next(iter(results.centers))
        name = self.select("slice", "Slice", list(results.slices), template)
        by = self.select("by", "Violins by", [title for title in results.colorings if title != "Confidence"])
        stored = [title for title, name in _TABLES.items() if len(results.optional(name))]
        source = self.select("table", "Table of", stored or list(_TABLES)[:1])
        controls = pn.Row(self.search, name, by, source)
        return [
            controls,
            following(self.maps, name),
            following(self.violins, by),
            following(self.listing, source),
        ]

    def for_gene(self, draw: Callable[[str], Any]) -> hv.DynamicMap:
        """A figure that is updated in place, and so keeps its zoom."""
        return hv.DynamicMap(pn.bind(draw, self.search), cache_size=1)

    def maps(self, name: str) -> pn.Column:
        results, rows = self.results, self.results.slices[name]
        xy, units = results.place(name)
        frame = pl.Frame.around(xy, units)

        def panel(kind: str, at: np.ndarray, values: Callable[[str], np.ndarray]) -> hv.DynamicMap:
            placed = frame(at)
            return self.for_gene(lambda gene: pl.tile(placed, values(gene), f"{gene}, {kind}", frame, 300))

        def denoised() -> hv.DynamicMap:
            some = np.sort(np.random.default_rng(0).permutation(len(rows))[:_DENOISED_SPOTS])
            return panel("denoised", xy[some], results.denoiser(rows[some]))

        def merged() -> hv.DynamicMap:
            template = results.template_of(name)
            at, own = results.place(template)[0], results.centers[template]
            return panel("centre", at, lambda gene: results.expression(gene, center=True)[own])

        measured = panel("measured", xy, lambda gene: results.expression(gene)[rows])
        parts = [measured, attempt(denoised), attempt(merged)]
        drawn = [part for part in parts if isinstance(part, hv.DynamicMap)]
        notes = [part for part in parts if not isinstance(part, hv.DynamicMap)]
        return pn.Column(figure(pl.grid(drawn, 3, linked=True)), *notes)

    def violins(self, grouping: str) -> Any:
        by, comparison = self.results.colorings[grouping], self.results.comparison
        split = comparison if comparison == keys.CONDITION != by else None

        def draw(gene: str) -> hv.Overlay:
            title = f"{gene}, measured in all slices (log counts per 10,000). Dots are means."
            return pl.violins(self.adata, self.results.expression(gene), by=by, split=split, title=title)

        return figure(self.for_gene(draw))

    def listing(self, title: str) -> pn.Column:
        name = _TABLES[title]
        notes = [words(note, "note") for note in self.results.notes(name)]
        rows = table(self.results.ranked(name), name, lambda row: self.search.param.update(value=row["gene"]))
        return pn.Column(*notes, words("Click a row to draw its gene, or a heading to sort."), rows)
