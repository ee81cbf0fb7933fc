"""One gene as measured, denoised and merged, and the table of markers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import panel as pn

from stkit import keys, pl
from stkit.errors import InputError

from .parts import Figure, Table, Text, offer
from .view import View

_DENOISED_SPOTS = 40_000  # denoised values are smooth, so a sample draws the same picture
_TABLES = {
    "Domains": "markers",
    "Edited domains": "edited_markers",
    "Centre clusters": "center_markers",
    "Conditions": "conditions",
}
_ALL = "All groups"

Source = tuple[np.ndarray, Callable[[str], np.ndarray]]  # positions, and a gene's values there


class Markers(View):
    def build(self) -> list[Any]:
        results, search = self.results, self.gene()
        template = None if results.center is None else next(iter(results.centers))
        stored = [title for title, name in _TABLES.items() if len(results.optional(name))]
        controls = pn.Row(
            search,
            self.select("slice", "Slice", list(results.slices), template),
            self.select("by", "Violins by", self.groupings),
            self.select("table", "Table of", stored or list(_TABLES)[:1]),
        )
        self.missing, self.notes = Text(kind="note"), Text(kind="note")
        self.follow(self.place_spots, "slice")
        maps = self.figure("Maps", self.maps, "gene", "slice", place=Figure(scroll=True))
        violins = self.figure("Violins", self.violins, "gene", "by")

        self.table = Table("markers", lambda row: search.param.update(value=row["gene"]))
        self.table.layout[:0] = [
            pn.Row(
                self.watch("group", pn.widgets.Select(label="Group", width=170)),
                self.watch("contains", pn.widgets.TextInput(label="Gene name contains", width=170)),
                Text("Click a row to draw its gene, or a heading to sort.", align="end"),
            )
        ]
        self.follow(self.rank, "table")
        self.follow(self.narrow, "table", "group", "contains")
        return [controls, maps, self.missing, violins, self.notes, self.table]

    def groupings(self) -> list[str]:
        columns = self.results.colorings.items()
        return [title for title, column in columns if self.adata.obs[column].dtype.kind != "f"]

    def place_spots(self) -> None:
        results, name = self.results, self["slice"]
        rows, (xy, units) = results.slices[name], results.place(name)

        def measured() -> Source:
            return xy, lambda gene: self.expression(gene)[rows]

        def denoised() -> Source:
            some = np.sort(pl.sample(len(rows), _DENOISED_SPOTS))
            return xy[some], results.denoiser(rows[some])

        def centre() -> Source:
            template = results.template_of(name)
            own = results.centers[template]
            return results.place(template)[0], lambda gene: results.expression(gene, center=True)[own]

        frame, self.sources, missing = pl.Frame.around(xy, units), {}, []
        for source in (measured, denoised, centre):
            try:
                at, values = source()
                self.sources[source.__name__] = pl.Spots(frame(at), frame, 290), values
            except InputError as error:
                missing.append(str(error))
        self.missing.say(" ".join(missing))

    def maps(self) -> Any:
        gene, sources = self["gene"], self.sources.items()
        panels = [spots.draw(values(gene), f"{gene}, {kind}") for kind, (spots, values) in sources]
        return pl.grid(panels, 3, linked=True)

    def violins(self) -> Any:
        by, comparison = self.column("by"), self.results.comparison
        split = comparison if comparison == keys.CONDITION != by else None
        title = f"{self['gene']}, measured in all slices (log counts per 10,000). Dots are means."
        return pl.violins(self.adata, self.expression(self["gene"]), by=by, split=split, title=title)

    def rank(self) -> None:
        name = _TABLES[self["table"]]
        try:
            self.ranked, notes = self.results.ranked(name), self.results.notes(name)
        except InputError as missing:
            self.ranked, notes = pd.DataFrame(columns=["group", "gene"]), [str(missing)]
        self.notes.say(" ".join(notes))
        self.table.layout.visible, self.table.download.filename = len(self.ranked) > 0, f"{name}.csv"
        groups = pd.Categorical(self.ranked["group"]).remove_unused_categories()
        offer(self.widgets["group"], [_ALL, *groups.categories.astype(str)])

    def narrow(self) -> None:
        rows, text = self.ranked, self["contains"].strip()
        if self["group"] != _ALL:
            rows = rows[rows["group"].astype(str) == self["group"]]
        self.table.fill(rows[rows["gene"].str.contains(text, case=False, regex=False)] if text else rows)
