"""One aligned pair with the evidence for its verdict, and landmarks for a pair that was aligned wrongly."""

import re
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
import panel as pn

from stkit import _access, keys, pl
from stkit.errors import InputError
from stkit.pl import page

from .parts import Figure, Table, Text, flow
from .view import View

_STAGES = {title: stage for stage, title in pl.Pair.STAGES.items()}
_UNUSED = "The best fit is drawn only so that you can judge it. It was not used, so nothing is matched."
_LANDMARKS = (
    "With two or more, the next run starts from them. Three that are not in line also settle mirroring."
)


class Alignment(View):
    def build(self) -> list[Any]:
        self.pairs = {f"{row.b} onto {row.a}": row for row in self.results.pairs.itertuples()}
        self.placed = lru_cache(1)(partial(pl.Pair, self.adata))
        titles = {f"{name} ({row.verdict})": name for name, row in self.pairs.items()}
        pair = self.select("pair", "Pair", titles, width=280)
        controls = pn.Row(
            pair,
            self.select("color", "Colour by", lambda: list(self.results.colorings), "Slice"),
            self.select("stage", "Positions", list(_STAGES), pl.Pair.STAGES["after"]),
            self.slider("opacity", "Second slice's opacity", 0.8),
        )
        self.verdict = Text(kind="prose")
        self.follow(self.say_verdict, "pair")
        overlay = self.figure("Overlay", self.overlay, *self.controls, place=Figure(scroll=True))
        evidence = flow(overlay, self.figure("Details", self.details, "pair"))
        table = Table("pairs", lambda row: self.set(pair=pair.values[row.name]))
        table.fill(self.results.verdicts())
        if not self.who:
            return [controls, self.verdict, evidence, table]
        controls.append(marking := self.checkbox("landmarks", "Place landmarks", False))
        return [controls, self.verdict, self.landmarks(marking), evidence, table]

    def open(self, link: Mapping[str, str]) -> str:
        if "pair" in link:  # a link may also give the verdict, which a rerun can change
            link = {**link, "pair": re.sub(r" \((good|doubtful|no match)\)$", "", link["pair"])}
        return super().open(link)

    @property
    def names(self) -> tuple[str, str]:
        row = self.pairs[self["pair"]]
        return row.a, row.b

    @property
    def pair(self) -> pl.Pair:
        return self.placed(*self.names)

    def say_verdict(self) -> None:
        row = self.pairs[self["pair"]]
        outcome = f"{row.overlap:.0%} of {row.a} overlaps {row.b}." if row.stacked else _UNUSED
        reason = page.text(f"{row.reason} {outcome}", "name", "span")
        self.verdict.say(page.Html(f"{page.badge(row.verdict)} {reason}"))

    def overlay(self) -> Any:
        color = None if self["color"] == "Slice" else self.color
        return self.pair.overlay(_STAGES[self["stage"]], color, opacity=self["opacity"], size=450)

    def details(self) -> Any:
        pair = self.pair
        panels = [draw(size=190) for draw in (pair.matches, pair.left_out, pair.warp)]
        return pl.grid([*panels, pair.overlay(color=keys.CONFIDENCE, size=190)], 2)

    def landmarks(self, marking: Any) -> pn.Column:
        """The two slices as they were mounted. A click on one and then on the other saves a landmark."""
        self.watch("clicked", pn.widgets.LiteralInput(value={}))  # half a landmark
        self.follow(lambda: self.set(clicked={}), "pair")
        self.advice = Text()
        inputs, place = ("landmarks", "pair", "color", "clicked"), Figure(on_tap=self.click, scroll=True)
        maps = self.figure("Landmarks", self.mounted, *inputs, place=place)
        undo = self.button("Undo my last landmark", self.undo)
        return pn.Column(pn.Row(undo, self.advice), maps, visible=marking.param.value)

    def mounted(self) -> Any:
        self.advice.say()
        if not self["landmarks"]:
            return None
        if self.names not in _access.consecutive(self.adata):
            raise InputError("Landmarks go between consecutive slices, and these two are not.")
        saved, clicked = self.edits.landmarks(*self.names), self["clicked"]
        step = "Now click the same place on the other slice." if clicked else "Click a place on one slice."
        self.advice.say(f"{step} Saved landmarks: {len(saved[0])}. {_LANDMARKS}")
        # One flat colour would show nothing to click on.
        color = next(iter(self.results.colorings.values())) if self["color"] == "Slice" else self.color
        marks = [np.append(saved[side], clicked.get(name, ())) for side, name in enumerate(self.names)]
        return pl.grid([self.pair.mounted(side, color, size=420, marks=marks[side]) for side in (0, 1)], 2)

    def click(self, side: int, x: float, y: float) -> None:
        def place() -> None:
            places = self["clicked"] | {self.names[side]: self.pair.position(side, x, y).tolist()}
            if len(places) == 2:
                self.edits.add_landmark(places, who=self.editor())
            self.set(clicked=places if len(places) < 2 else {})

        self.act(place)

    def undo(self) -> None:
        if not self["clicked"]:
            self.edits.undo(who=self.editor(), pair=self.names)
        self.set(clicked={})
