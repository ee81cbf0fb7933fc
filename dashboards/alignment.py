"""One aligned pair, with the evidence for its verdict."""

from typing import Any

import holoviews as hv
import panel as pn

from stkit import keys, pl
from stkit.pl import page

from .view import View, figure, following, table, words


class Alignment(View):
    def build(self) -> list[Any]:
        pairs = self.results.pairs
        self.rows = {f"{row.b} onto {row.a} ({row.verdict})": row for row in pairs.itertuples()}
        pair = self.select("pair", "Pair", list(self.rows), width=280)
        colorings = [
            "Slice",
            *(title for title in self.results.colorings if title not in ("Slice", "Condition")),
        ]
        color = self.select("color", "Colour by", colorings)
        self.stages = {title: stage for stage, title in pl.Pair.STAGES.items()}
        self.stage = self.select("stage", "Positions", list(self.stages), pl.Pair.STAGES["after"])
        self.opacity = self.slider("opacity", "Second slice's opacity", 0.8)
        listed = pairs[["a", "b", "verdict", "overlap", "angle", "mirrored", "scale", "reason"]]
        return [
            pn.Row(pair, color, self.stage, self.opacity),
            following(self.draw, pair, color),
            table(
                listed.rename(columns={"a": "first", "b": "second"}),
                "pairs",
                on_row=lambda row: setattr(pair, "value", pair.options[row.name]),
            ),
        ]

    def draw(self, title: str, coloring: str) -> pn.Column:
        row = self.rows[title]
        pair, color = (
            pl.Pair(self.adata, row.a, row.b),
            None if coloring == "Slice" else self.results.colorings[coloring],
        )

        def overlay(stage: str, opacity: float) -> hv.Overlay:
            return pair.overlay(self.stages[stage], color, opacity=opacity, size=470)

        facts = f"{row.reason} {row.overlap:.0%} of {row.a} overlaps {row.b}."
        if row.verdict == "no match":
            facts = f"{row.reason} The best fit is drawn only so that you can judge it: it was not used, so nothing is matched."
        details = [
            pair.matches(size=215),
            pair.warp(size=215),
            pair.left_out(size=215),
            pair.overlay(color=keys.CONFIDENCE, size=215),
        ]
        return pn.Column(
            words(page.Html(f"{page.badge(row.verdict)} {page.text(facts, 'name', 'span')}"), "prose"),
            pn.Row(
                figure(hv.DynamicMap(pn.bind(overlay, self.stage, self.opacity), cache_size=1)),
                figure(pl.grid(details, 2)),
            ),
        )
