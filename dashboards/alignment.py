"""One aligned pair, with the evidence for its verdict."""

from typing import Any

import holoviews as hv
import panel as pn

from stkit import keys, pl
from stkit.pl import page

from .view import View, figure, following, table, words

_STAGES = {title: stage for stage, title in pl.Pair.STAGES.items()}


class Alignment(View):
    def build(self) -> list[Any]:
        self.rows = {f"{row.b} onto {row.a} ({row.verdict})": row for row in self.results.pairs.itertuples()}
        pair = self.select("pair", "Pair", list(self.rows), width=280)
        color = self.select("color", "Colour by", list(self.results.colorings), "Slice")
        self.stage = self.select("stage", "Positions", list(_STAGES), pl.Pair.STAGES["after"])
        self.opacity = self.slider("opacity", "Second slice's opacity", 0.8)
        pairs = table(
            self.results.verdicts(), "pairs", lambda row: pair.param.update(value=pair.options[row.name])
        )
        return [pn.Row(pair, color, self.stage, self.opacity), following(self.draw, pair, color), pairs]

    def draw(self, title: str, coloring: str) -> pn.Column:
        row, color = self.rows[title], None if coloring == "Slice" else self.results.colorings[coloring]
        pair = pl.Pair(self.adata, row.a, row.b)

        def overlay(stage: str, opacity: float) -> hv.Overlay:
            return pair.overlay(_STAGES[stage], color, opacity=opacity, size=470)

        outcome = f"{row.overlap:.0%} of {row.a} overlaps {row.b}."
        if row.verdict == "no match":
            outcome = (
                "The best fit is drawn only so that you can judge it. It was not used, so nothing is matched."
            )
        verdict = page.Html(
            f"{page.badge(row.verdict)} {page.text(f'{row.reason} {outcome}', 'name', 'span')}"
        )
        details = [draw(size=215) for draw in (pair.matches, pair.warp, pair.left_out)]
        details.append(pair.overlay(color=keys.CONFIDENCE, size=215))
        main = hv.DynamicMap(pn.bind(overlay, self.stage, self.opacity), cache_size=1)
        return pn.Column(words(verdict, "prose"), pn.Row(figure(main), figure(pl.grid(details, 2))))
