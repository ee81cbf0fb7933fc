"""Landmarks for a pair that was aligned wrongly. The next run uses them."""

from functools import partial
from itertools import pairwise
from typing import Any

import holoviews as hv
import numpy as np
import panel as pn

from stkit import _access, pl

from .parts import live, plot_pane, rewrite, words
from .view import View


class Landmarks(pn.viewable.Viewer):
    """The two slices as they were mounted. A click on one and then on the other saves a landmark."""

    def __init__(self, view: View, pair: pl.Pair, names: tuple[str, str]) -> None:
        super().__init__()
        self.view, self.pair, self.names = view, pair, names
        self.clicked: dict[str, np.ndarray] = {}  # the half of a landmark that waits for the other
        self.changed, self.advice = pn.widgets.Toggle(), words()
        self.follow_edits()

    def __panel__(self) -> Any:
        if not any(self.names in pairwise(names) for names in _access.specimens(self.view.adata).values()):
            return words("Landmarks go between consecutive slices, and these two are not.", "note")
        controls = self.view.controls["color"], self.changed
        maps = [live(partial(self.draw, side), *controls, sharpen=True) for side in (0, 1)]
        self.streams = [
            hv.streams.SingleTap(source=own, subscribers=[partial(self.click, side)])
            for side, own in enumerate(maps)
        ]
        row = pn.Row(self.view.button("Undo my last landmark", self.undo), self.advice)
        return pn.Column(row, plot_pane(pl.grid(maps, 2)))

    def draw(self, side: int, coloring: str, _changed: bool, window: Any) -> Any:
        waiting = [self.clicked[self.names[side]]] if self.names[side] in self.clicked else []
        marks = np.vstack([self.view.edits.landmarks(*self.names)[side], *waiting])
        # One flat colour would show nothing to click on.
        color = next(iter(self.view.results.colorings.values())) if coloring == "Slice" else self.view.color
        return self.pair.mounted(side, color, size=420, window=window, marks=marks)

    def click(self, side: int, x: float, y: float) -> None:
        self.clicked[self.names[side]] = self.pair.position(side, x, y)
        if len(self.clicked) == 2:
            places, self.clicked = self.clicked, {}
            self.view.act(lambda: self.view.edits.add_landmark(places, who=self.view.visit.editor()))
        self.follow_edits()

    def undo(self) -> None:
        if not self.clicked:
            self.view.edits.undo(who=self.view.visit.editor(), pair=self.names)
        self.clicked = {}
        self.follow_edits()

    def follow_edits(self) -> None:
        count = len(self.view.edits.landmarks(*self.names)[0])
        step = (
            "Now click the same place on the other slice." if self.clicked else "Click a place on one slice."
        )
        use = "With two or more, the next run starts from them. Three that are not in line also settle mirroring."
        rewrite(self.advice, f"{step} Saved landmarks: {count}. {use}")
        self.changed.value = not self.changed.value
