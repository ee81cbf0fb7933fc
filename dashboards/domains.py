"""Domains on the tissue, in the embedding, and across slices or conditions."""

import json
from functools import partial
from typing import Any

import holoviews as hv
import numpy as np
import panel as pn

from stkit import io, keys, pl
from stkit.errors import InputError

from .view import View, attempt, figure, following, words

_CORNERS = 40  # of a lasso, so that it fits in a link
_MOST_SLICES = 24


def _is_polygon(text: str) -> bool:
    corners = np.array(json.loads(text), float)
    return corners.shape[1:] == (2,) and 2 < len(corners) <= _CORNERS


class Domains(View):
    def build(self) -> list[Any]:
        results = self.results
        color, slices = self.select("color", "Colour by", list(results.colorings)), self.slices(6)
        has_image = any(io.tissue_image(self.adata, name) for name in results.slices)
        image = self.checkbox("image", "Tissue image", has_image)
        opacity = self.slider("opacity", "Spot opacity", 0.7 if has_image else 1.0)
        image.visible = opacity.visible = has_image
        self.lasso = self.control("lasso", pn.widgets.TextInput(value=""), _is_polygon)
        clear = pn.widgets.Button(label="Clear the lasso", visible=self.lasso.rx() != "")
        clear.on_click(lambda _: self.lasso.param.update(value=""))
        left = pn.Column(following(self.maps, color, slices, image, opacity, self.lasso))
        right = pn.Column(following(self.umap, color), clear, attempt(self.paga), width=470)
        below = pn.FlexBox(attempt(self.sankey))
        # Two slices leave room beside PAGA.
        (left if len(results.slices) == 2 else below).append(attempt(self.composition))
        return [pn.Row(color, image, opacity, slices), pn.Row(left, right), below]

    def maps(self, coloring: str, slices: list[str], image: bool, opacity: float, lasso: str) -> pn.Column:
        if not 0 < len(slices) <= _MOST_SLICES:
            raise InputError(f"Tick from 1 to {_MOST_SLICES} slices.")
        chosen = pl.lassoed(self.adata, json.loads(lasso)) if lasso and keys.UMAP in self.adata.obsm else None
        columns, size = (1, 560) if len(slices) == 1 else (2, 290) if len(slices) <= 4 else (3, 190)
        names = [name for name in self.results.slices if name in slices]
        draw = partial(pl.spatial, image=image, opacity=opacity, columns=columns, size=size, live=True)
        maps = draw(self.adata, self.results.colorings[coloring], slices=names, highlight=chosen)
        advice = (
            "Scroll to zoom, and drag to pan."
            if chosen is None
            else f"{chosen.sum():,} spots are in the lasso."
        )
        return pn.Column(figure(maps), words(advice))

    def umap(self, coloring: str) -> Any:
        self.results.need(keys.UMAP in self.adata.obsm, "embedding", "embed")
        color, tools = self.results.colorings[coloring], ["lasso_select", "wheel_zoom", "reset", "save"]
        plot = pl.umap(self.adata, color, title="UMAP: drag around spots to find them", size=290)
        self.stream = hv.streams.Lasso(
            source=plot.opts(backend="bokeh", default_tools=tools, active_tools=tools[:1])
        )
        self.stream.add_subscriber(self.remember)
        return figure(plot)

    def remember(self, geometry: np.ndarray | None) -> None:
        if geometry is not None and len(geometry) > 2:
            corners = geometry[:: 1 + len(geometry) // _CORNERS].round(3).tolist()
            self.lasso.value = json.dumps(corners, separators=(",", ":"))

    def paga(self) -> Any:
        return figure(pl.paga(self.adata, self.results.table("paga")))

    def composition(self) -> Any:
        self.results.need(self.results.has(keys.DOMAIN), "domains", "domains")
        return figure(pl.composition(self.adata, by=self.results.comparison))

    def sankey(self) -> Any:
        flows = self.results.table("label_flows")
        return figure(pl.sankey(flows, colors=pl.palette(self.adata, self.results.label_key)))
