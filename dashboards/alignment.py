"""One aligned pair, with the evidence for its verdict."""

import re
from typing import Any

import panel as pn

from stkit import keys, pl
from stkit.pl import page

from .landmarks import Landmarks
from .parts import Table, following, live, words
from .view import View

_STAGES = {title: stage for stage, title in pl.Pair.STAGES.items()}
_UNUSED = "The best fit is drawn only so that you can judge it. It was not used, so nothing is matched."


class Alignment(View):
    landmarks: Landmarks | None = None

    def build(self) -> list[Any]:
        self.pairs = {f"{row.b} onto {row.a}": row for row in self.results.pairs.itertuples()}
        titles = {f"{name} ({row.verdict})": name for name, row in self.pairs.items()}
        if "pair" in self.link:  # a link may also give the verdict, which a rerun can change
            self.link["pair"] = re.sub(r" \((good|doubtful|no match)\)$", "", self.link["pair"])
        pair = self.select("pair", "Pair", titles, width=280)
        self.look = [
            self.select("color", "Colour by", list(self.results.colorings), "Slice"),
            self.select("stage", "Positions", list(_STAGES), pl.Pair.STAGES["after"]),
            self.slider("opacity", "Second slice's opacity", 0.8),
        ]
        marking = [self.checkbox("landmarks", "Place landmarks", False)] if self.visit.edit else []
        verdicts = self.results.verdicts()
        table = Table(verdicts, "pairs", lambda row: pair.param.update(value=pair.values[row.name]))
        return [pn.Row(pair, *self.look, *marking), following(self.draw, pair, *marking), table]

    def draw(self, title: str, marking: bool = False) -> pn.Column:
        row = self.pairs[title]
        pair = pl.Pair(self.adata, row.a, row.b)
        outcome = f"{row.overlap:.0%} of {row.a} overlaps {row.b}." if row.stacked else _UNUSED
        reason = page.text(f"{row.reason} {outcome}", "name", "span")
        verdict = words(page.Html(f"{page.badge(row.verdict)} {reason}"), "prose")
        self.landmarks = Landmarks(self, pair, (row.a, row.b)) if marking else None
        return pn.Column(verdict, self.landmarks or self.evidence(pair))

    def evidence(self, pair: pl.Pair) -> pn.FlexBox:
        def overlay(coloring: str, stage: str, opacity: float, window: Any) -> Any:
            color = None if coloring == "Slice" else self.color
            return pair.overlay(_STAGES[stage], color, opacity=opacity, size=450, window=window)

        main = live(overlay, *self.look, sharpen=max(map(len, pair.rows)) > pl.MAX_DOTS)
        details = [draw(size=190) for draw in (pair.matches, pair.left_out, pair.warp)]
        details.append(pair.overlay(color=keys.CONFIDENCE, size=190))
        return pn.FlexBox(self.figure("Overlay", main), self.figure("Details", pl.grid(details, 2)))

    def follow_edits(self) -> None:
        if self.landmarks:
            self.landmarks.follow_edits()
