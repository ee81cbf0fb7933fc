"""The 3D stack."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import panel as pn

from stkit import keys, pl

from .parts import words
from .view import GENE, View


class Stack(View):
    def build(self) -> list[Any]:
        results = self.results
        results.need(keys.SPATIAL_3D in self.adata.obsm, "3D stack", "align")
        coloring = self.coloring(list(results.colorings))
        stage = self.select("stage", "Positions", ["After alignment", "Before alignment"], width=150)
        spacing, slices = self.slider("spacing", "z spacing", 0.9, 2), self.slices(len(results.slices))
        self.surface = self.select("surface", "Surface of", self.groups(), width=130)
        mesh = self.download("Download the surface as a mesh", "surface.obj", self.mesh)
        mesh.visible = self.surface.rx() != ""
        self.pane = pn.pane.Plotly(config={"displaylogo": False}, height=560, link_figure=False)
        self.pane.sizing_mode = "stretch_width"
        self.watch(lambda: self.surface.param.update(options=self.groups(), value=""), "color")
        self.watch(self.draw, *self.controls)
        self.draw()
        advice = words("Drag to rotate. A z spacing of 0 gives the true heights, if the units are known.")
        return [pn.Row(*coloring, self.surface, stage, spacing, slices), self.pane, pn.Row(mesh, advice)]

    def groups(self) -> dict[str, str]:
        """The categories that the spots are coloured by, each of which has a surface."""
        title = self.controls["color"].value
        names = getattr(self.adata.obs[self.column(title)].dtype, "categories", ()) if title != GENE else ()
        return {"Nothing": ""} | {str(name): str(name) for name in names}

    def draw(self) -> None:
        chosen = {key: widget.value for key, widget in self.controls.items()}
        self.pane.visible = False  # until there is a figure that fits the controls
        self.pane.object = self.figures["3D stack"] = pl.stack(
            self.adata,
            self.color,
            slices=chosen["slices"],
            aligned=chosen["stage"] == "After alignment",
            spacing=chosen["spacing"],
            surface=chosen["surface"] or (),
        )
        self.pane.visible = True

    def mesh(self) -> bytes:
        with TemporaryDirectory() as folder:
            pl.save_mesh(self.adata, self.color, self.surface.value, file := Path(folder, "surface.obj"))
            return file.read_bytes()
