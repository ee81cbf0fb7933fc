"""Domains on the tissue, in the embedding, and across slices or conditions."""

import json
from functools import cached_property
from typing import Any

import numpy as np
import panel as pn

from stkit import keys, pl

from .parts import Figure, Text, flow
from .tissue import Tissue

_CORNERS = 40  # of a lasso, so that it fits in a link


class Domains(Tissue):
    def build(self) -> list[Any]:
        self.advice = Text(width=400)
        lasso = self.control("lasso", pn.widgets.TextInput(), self.is_lasso)
        self.follow(self.choose, "lasso")
        clear = self.button("Clear the lasso", lambda: self.set(lasso=""))
        clear.param.update(visible=lasso.rx() != "", align="start")
        controls, maps = self.tissue(6, "lasso")
        place = Figure(on_lasso=self.remember, scroll=True)
        umap = self.figure("UMAP", self.draw_umap, "color", "gene", "lasso", place=place)
        paga = self.figure("PAGA", lambda: pl.paga(self.adata, self.results.table("paga")))
        charts = self.figure("Composition", self.composition), self.figure("Label flows", self.sankey)
        return [controls, flow(pn.Column(maps, self.advice), pn.Column(umap, clear, paga), *charts)]

    @cached_property
    def umap(self) -> pl.Umap:
        self.results.need(keys.UMAP in self.adata.obsm, "embedding", "embed")
        return pl.Umap(self.adata, size=280)

    def draw_umap(self) -> Any:
        return self.umap.draw(self.color, highlight=self.chosen, title="UMAP: drag around spots to find them")

    def is_lasso(self, text: str) -> bool:
        if not text:
            return True
        corners = np.array(json.loads(text), float)
        return keys.UMAP in self.adata.obsm and corners.shape[1:] == (2,) and 2 < len(corners) <= _CORNERS

    def remember(self, _panel: int, corners: np.ndarray) -> None:
        fewer = corners[:: 1 + len(corners) // _CORNERS]
        self.set(lasso=json.dumps(fewer.round(3).tolist(), separators=(",", ":")))

    def choose(self) -> None:
        if self["lasso"]:
            self.chosen = self.umap.inside(json.loads(self["lasso"]))
            self.advice.say(f"{self.chosen.sum():,} spots are in the lasso.")
        else:
            self.chosen = None
            self.advice.say("Scroll to zoom, and drag to pan.")

    def composition(self) -> Any:
        self.results.need(self.results.has(keys.DOMAIN), "domains", "domains")
        groups = keys.EDITED if self.results.has(keys.EDITED) else keys.DOMAIN
        return pl.composition(self.adata, groups, by=self.results.comparison)

    def sankey(self) -> Any:
        flows = self.results.table("label_flows")
        return pl.sankey(flows, colors=pl.palette(self.adata, self.results.label_key))
