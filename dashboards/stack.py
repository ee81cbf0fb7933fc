"""The 3D stack."""

from typing import Any

import panel as pn

from stkit import keys, pl

from .view import View, attempt, words

_GENE = "Gene"


class Stack(View):
    def build(self) -> list[Any]:
        results = self.results
        results.need(keys.SPATIAL_3D in self.adata.obsm, "3D stack", "align")
        color, gene = self.select("color", "Colour by", [*results.colorings, _GENE]), self.gene()
        gene.visible = color.rx() == _GENE
        stage = self.select("stage", "Positions", ["After alignment", "Before alignment"])
        spacing, slices = self.slider("spacing", "z spacing", 0.9, 2), self.slices(len(results.slices))
        pane = pn.pane.Plotly(
            config={"displaylogo": False}, sizing_mode="stretch_width", height=560, link_figure=False
        )
        notice = pn.Column()

        def draw() -> None:
            by_gene = color.value == _GENE
            values = results.expression(gene.value) if by_gene else results.colorings[color.value]
            aligned = stage.value == stage.options[0]
            pane.object = pl.stack(
                self.adata, values, slices=slices.value, aligned=aligned, spacing=spacing.value
            )

        def update(*_: Any) -> None:
            note = attempt(draw)
            notice.objects, pane.visible = [] if note is None else [note], note is None

        pn.bind(update, color, gene, stage, slices, spacing.param.value_throttled, watch=True)
        update()
        advice = "Drag to rotate. A z spacing of 0 gives the true heights, if the units are known."
        return [pn.Row(color, gene, stage, spacing, slices), notice, pane, words(advice)]
