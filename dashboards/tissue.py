"""Views that are built around maps of the slices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import panel as pn

from stkit import io, pl
from stkit.errors import InputError

from .parts import attempt
from .view import GENE, View

_MOST_SLICES = 24


class Tissue(View):
    """The maps keep their zoom until other slices are ticked. Spots outside `chosen` are grey."""

    with_lasso = False
    chosen: np.ndarray | None = None
    maps: Any = None

    def tissue(self, colorings: Sequence[str], most: int) -> tuple[pn.Row, pn.Column]:
        """The row of controls, and the place of the maps, which `recolor` fills."""
        coloring = self.coloring(colorings)
        has_image = any(io.tissue_image(self.adata, name) for name in self.results.slices)
        image = self.checkbox("image", "Tissue image", has_image)
        opacity = self.slider("opacity", "Spot opacity", 0.7 if has_image else 1.0)
        image.visible = opacity.visible = has_image
        controls = pn.Row(*coloring, image, opacity, self.slices(most))
        self.watch(self.recolor, "color", "gene", "image", "opacity", "slices")
        self.place = pn.Column()
        return controls, self.place

    def recolor(self) -> None:
        """Show what the controls say."""
        self.paint = self.color
        names = [name for name in self.results.slices if name in self.controls["slices"].value]
        if self.maps and names == list(self.maps.rows):
            self._update()
        else:
            self.maps = None
            self.place.objects = [attempt(lambda: self.draw_maps(names))]

    def draw_maps(self, names: list[str]) -> Any:
        if not 0 < len(names) <= _MOST_SLICES:
            raise InputError(f"Tick from 1 to {_MOST_SLICES} slices.")
        columns, size = (1, 560) if len(names) == 1 else (2, 280) if len(names) <= 4 else (3, 185)
        self.maps = pl.SliceMaps(self.adata, slices=names, columns=columns, size=size, lasso=self.with_lasso)
        self._update()
        return self.figure("Maps", self.maps.figure)

    def follow_edits(self) -> None:
        if "color" in self.controls:
            self.controls["color"].options = [*self.results.colorings, *[GENE] * bool(self.results.genes)]
            self.recolor()

    def _update(self) -> None:
        look = {key: self.controls[key].value for key in ("image", "opacity")}
        self.maps.update(self.paint, highlight=self.chosen, **look)
