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


class Alignment(View):
    landmarks: Landmarks | None = None

    def build(self) -> list[Any]:
        self.pairs = {f"{row.b} onto {row.a}": row for row in self.results.pairs.itertuples()}
        titles = {f"{name} ({row.verdict})": name for name, row in self.pairs.items()}
        if "pair" in self.link:  # a link may also give the verdict, which a rerun can change
            self.link = {
                **self.link,
                "pair": re.sub(r" \((good|doubtful|no match)\)$", "", self.link["pair"]),
            }
        pair = self.select("pair", "Pair", titles, width=280)
        color = self.select("color", "Colour by", list(self.results.colorings), "Slice")
        stage = self.select("stage", "Positions", list(_STAGES), pl.Pair.STAGES["after"])
        opacity = self.slider("opacity", "Second slice's opacity", 0.8)
        table = Table(
            self.results.verdicts(), "pairs", lambda row: pair.param.update(value=pair.values[row.name])
        )
        return [pn.Row(pair, color, stage, opacity), following(self.draw, pair), table]

    def draw(self, title: str) -> pn.Column:
        row = self.pairs[title]
        pair, controls = (
            pl.Pair(self.adata, row.a, row.b),
            [self.controls[key] for key in ("stage", "opacity", "color")],
        )

        def overlay(stage: str, opacity: float, coloring: str, window: Any) -> Any:
            color = None if coloring == "Slice" else self.color
            return pair.overlay(_STAGES[stage], color, opacity=opacity, size=450, window=window)

        outcome = f"{row.overlap:.0%} of {row.a} overlaps {row.b}."
        if row.verdict == "no match":
            outcome = (
                "The best fit is drawn only so that you can judge it. It was not used, so nothing is matched."
            )
        verdict = page.Html(
            f"{page.badge(row.verdict)} {page.text(f'{row.reason} {outcome}', 'name', 'span')}"
        )
        details = [draw(size=190) for draw in (pair.matches, pair.left_out, pair.warp)]
        details.append(pair.overlay(color=keys.CONFIDENCE, size=190))
        main = self.figure(
            "Overlay", live(overlay, *controls, sharpen=max(map(len, pair.rows)) > pl.MAX_DOTS)
        )
        parts = pn.Column(
            words(verdict, "prose"), pn.FlexBox(main, self.figure("Details", pl.grid(details, 2)))
        )
        if self.visit.edit:
            self.landmarks = Landmarks(self, pair, (row.a, row.b))
            parts.append(self.landmarks)
        return parts

    def follow_edits(self) -> None:
        if self.landmarks:
            self.landmarks.follow_edits()
