"""Views that are built around maps of the slices."""

from typing import Any

import numpy as np
import panel as pn

from stkit import io, pl
from stkit.errors import InputError

from .parts import Figure
from .view import View

_MOST_SLICES = 24


class Tissue(View):
    """Spots outside `chosen` are grey."""

    chosen: np.ndarray | None = None
    maps: Any = None

    def tissue(self, most: int, *choosers: str, **options: Any) -> tuple[pn.Row, Figure]:
        """The controls and the maps, which start with `most` slices. `choosers` are the inputs of `chosen`."""
        coloring = self.coloring()
        has_image = any(io.tissue_image(self.adata, name) for name in self.results.slices)
        image = self.checkbox("image", "Tissue image", has_image)
        opacity = self.slider("opacity", "Spot opacity", 0.7 if has_image else 1.0)
        image.visible = opacity.visible = has_image
        controls = pn.Row(*coloring, image, opacity, self.slices(most))
        inputs = "color", "gene", "image", "opacity", "slices", *choosers
        return controls, self.figure("Maps", self.draw_maps, *inputs, place=Figure(scroll=True, **options))

    def draw_maps(self) -> Any:
        names = [name for name in self.results.slices if name in self["slices"]]
        if not 0 < len(names) <= _MOST_SLICES:
            raise InputError(f"Tick from 1 to {_MOST_SLICES} slices.")
        if not self.maps or names != list(self.maps.rows):
            columns, size = (1, 560) if len(names) == 1 else (2, 280) if len(names) <= 4 else (3, 185)
            self.maps = pl.SliceMaps(self.adata, slices=names, columns=columns, size=size)
        return self.maps.draw(self.color, highlight=self.chosen, image=self["image"], opacity=self["opacity"])
