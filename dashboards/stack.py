"""The 3D stack."""

from typing import Any

import panel as pn

from stkit import keys, pl

from .parts import words
from .view import View


class Stack(View):
    def build(self) -> list[Any]:
        results = self.results
        results.need(keys.SPATIAL_3D in self.adata.obsm, "3D stack", "align")
        controls = [
            *self.coloring(list(results.colorings)),
            self.select("stage", "Positions", ["After alignment", "Before alignment"]),
            self.slider("spacing", "z spacing", 0.9, 2),
            self.slices(len(results.slices)),
        ]
        self.pane = pn.pane.Plotly(config={"displaylogo": False}, height=560, link_figure=False)
        self.pane.sizing_mode = "stretch_width"
        self.watch(self.draw, *self.controls)
        self.draw()
        advice = "Drag to rotate. A z spacing of 0 gives the true heights, if the units are known."
        return [pn.Row(*controls), self.pane, words(advice)]

    def draw(self) -> None:
        chosen = {key: widget.value for key, widget in self.controls.items()}
        self.pane.visible = bool(chosen["slices"])
        self.pane.object = self.figures["3D stack"] = pl.stack(
            self.adata,
            self.color,
            slices=chosen["slices"],
            aligned=chosen["stage"] == "After alignment",
            spacing=chosen["spacing"],
        )
