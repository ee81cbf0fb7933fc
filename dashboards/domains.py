"""Domains on the tissue, in the embedding, and across slices or conditions."""

import json
from typing import Any

import holoviews as hv
import numpy as np
import panel as pn

from stkit import keys, pl

from .parts import attempt, rewrite, words
from .tissue import Tissue

_CORNERS = 40  # of a lasso, so that it fits in a link


def _is_polygon(text: str) -> bool:
    corners = np.array(json.loads(text), float)
    return corners.shape[1:] == (2,) and 2 < len(corners) <= _CORNERS


class Domains(Tissue):
    def build(self) -> list[Any]:
        self.lasso = self.control("lasso", pn.widgets.TextInput(value=""), _is_polygon)
        controls, maps = self.tissue(list(self.results.colorings), most=6)
        self.advice, self.repainted = words(), hv.streams.Counter()
        self.advice.param.update(sizing_mode=None, width=400)  # or the maps would take the whole row
        clear = self.button("Clear the lasso", lambda: self.lasso.param.update(value=""))
        clear.param.update(visible=self.lasso.rx() != "", align="start")
        self.watch(self.recolor, "lasso")
        self.recolor()
        left = pn.Column(maps, self.advice)
        right = pn.Column(attempt(self.umap), clear, attempt(self.paga))
        return [controls, pn.FlexBox(left, right, attempt(self.composition), attempt(self.sankey))]

    def recolor(self) -> None:
        drawn = self.lasso.value and keys.UMAP in self.adata.obsm
        self.chosen = pl.lassoed(self.adata, json.loads(self.lasso.value)) if drawn else None
        super().recolor()
        self.repainted.event()
        advice = "Scroll to zoom, and drag to pan."
        rewrite(
            self.advice, advice if self.chosen is None else f"{self.chosen.sum():,} spots are in the lasso."
        )

    def umap(self) -> Any:
        self.results.need(keys.UMAP in self.adata.obsm, "embedding", "embed")
        title, tools = "UMAP: drag around spots to find them", ["lasso_select", "wheel_zoom", "reset"]

        def draw(**_: Any) -> Any:
            plot = pl.umap(self.adata, self.paint, highlight=self.chosen, title=title, size=280)
            return plot.opts(backend="bokeh", default_tools=tools, active_tools=tools[:1])

        plot = hv.DynamicMap(draw, streams=[self.repainted])
        self.stream = hv.streams.Lasso(source=plot, subscribers=[self.remember])
        return self.figure("UMAP", plot)

    def remember(self, geometry: np.ndarray | None) -> None:
        if geometry is not None and len(geometry) > 2:
            corners = geometry[:: 1 + len(geometry) // _CORNERS].round(3).tolist()
            self.lasso.value = json.dumps(corners, separators=(",", ":"))

    def paga(self) -> Any:
        return self.figure("PAGA", pl.paga(self.adata, self.results.table("paga")))

    def composition(self) -> Any:
        self.results.need(self.results.has(keys.DOMAIN), "domains", "domains")
        groups = keys.EDITED if self.results.has(keys.EDITED) else keys.DOMAIN
        return self.figure("Composition", pl.composition(self.adata, groups, by=self.results.comparison))

    def sankey(self) -> Any:
        flows = self.results.table("label_flows")
        return self.figure(
            "Label flows", pl.sankey(flows, colors=pl.palette(self.adata, self.results.label_key))
        )
