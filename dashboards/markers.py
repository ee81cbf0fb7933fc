"""One gene as measured, denoised and merged, and the table of markers."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import holoviews as hv
import numpy as np
import pandas as pd
import panel as pn

from stkit import keys, pl

from .parts import Table, attempt, following, live, words
from .view import View

_DENOISED_SPOTS = 40_000  # denoised values are smooth, so a sample draws the same picture
_TABLES = {
    "Domains": "markers",
    "Edited domains": "edited_markers",
    "Centre clusters": "center_markers",
    "Conditions": "conditions",
}
_ALL = "All groups"


class Markers(View):
    def build(self) -> list[Any]:
        results = self.results
        self.chosen = self.gene()
        template = None if results.center is None else next(iter(results.centers))
        name = self.select("slice", "Slice", list(results.slices), template)
        groups = [
            title for title, column in results.colorings.items() if self.adata.obs[column].dtype.kind != "f"
        ]
        by = self.select("by", "Violins by", groups)
        stored = [title for title, name in _TABLES.items() if len(results.optional(name))]
        source = self.select("table", "Table of", stored or list(_TABLES)[:1])
        figures = following(self.maps, name), following(self.violins, by)
        return [pn.Row(self.search, name, by, source), *figures, following(self.listing, source)]

    def maps(self, name: str) -> pn.Column:
        results, rows = self.results, self.results.slices[name]
        xy, units = results.place(name)
        frame = pl.Frame.around(xy, units)

        def panel(kind: str, at: np.ndarray, values: Callable[[str], np.ndarray]) -> hv.DynamicMap:
            """A map that is updated in place, and so keeps its zoom."""
            placed, remembered = frame(at), lru_cache(1)(values)

            def draw(gene: str, window: Any) -> Any:
                return pl.tile(placed, remembered(gene), f"{gene}, {kind}", frame, 290, window=window)

            return live(draw, self.chosen, sharpen=len(at) > pl.MAX_DOTS)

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
        return pn.Column(self.figure("Maps", pl.grid(drawn, 3, linked=True)), *notes)

    def violins(self, grouping: str) -> Any:
        by, comparison = self.column(grouping), self.results.comparison
        split = comparison if comparison == keys.CONDITION != by else None

        def draw(gene: str, _window: Any) -> hv.Overlay:
            title = f"{gene}, measured in all slices (log counts per 10,000). Dots are means."
            return pl.violins(self.adata, self.results.expression(gene), by=by, split=split, title=title)

        return self.figure("Violins", live(draw, self.chosen))

    def listing(self, title: str) -> pn.Column:
        name = _TABLES[title]
        ranked = self.results.ranked(name)
        groups = pd.Categorical(ranked["group"]).remove_unused_categories()
        group = pn.widgets.Select(label="Group", options=[_ALL, *groups.categories.astype(str)], width=170)
        text = pn.widgets.TextInput(label="Gene name contains", width=170)
        table = Table(ranked, name, lambda row: self.search.param.update(value=row["gene"]))

        def narrow(group: str, text: str) -> None:
            rows = ranked if group == _ALL else ranked[ranked["group"].astype(str) == group]
            table.fill(rows[rows["gene"].str.contains(text.strip(), case=False, regex=False)])

        pn.bind(narrow, group, text, watch=True)
        notes = [words(note, "note") for note in self.results.notes(name)]
        advice = words("Click a row to draw its gene, or a heading to sort.")
        advice.align = "end"
        return pn.Column(*notes, pn.Row(group, text, advice), table)
