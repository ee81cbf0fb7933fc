"""The 3D stack."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import panel as pn

from stkit import keys, pl

from .parts import Figure, Text
from .view import GENE, View


class Solid(Figure):
    """The place of a Plotly figure."""

    def __init__(self) -> None:
        super().__init__()
        look = {"height": 560, "sizing_mode": "stretch_width", "config": {"displaylogo": False}}
        self.pane = pn.pane.Plotly(link_figure=False, **look)

    def fill(self, figure: Any) -> None:
        self.pane.param.update(object=figure, visible=figure is not None)


class Stack(View):
    def build(self) -> list[Any]:
        self.results.need(keys.SPATIAL_3D in self.adata.obsm, "3D stack", "align")
        coloring = self.coloring()
        stage = self.select("stage", "Positions", ["After alignment", "Before alignment"], width=150)
        spacing, slices = self.slider("spacing", "z spacing", 0.9, 2), self.slices(len(self.results.slices))
        surface = self.select("surface", "Surface of", self.groups, follows="color", width=130)
        mesh = self.download("Download the surface as a mesh", "surface.obj", self.mesh)
        mesh.visible = surface.rx() != ""
        figure = self.figure("3D stack", self.draw, *self.controls, place=Solid())
        advice = Text("Drag to rotate. A z spacing of 0 gives the true heights, if the units are known.")
        return [pn.Row(*coloring, surface, stage, spacing, slices), figure, pn.Row(mesh, advice)]

    def groups(self) -> dict[str, str]:
        """The categories that the spots are coloured by, each of which has a surface."""
        dtype = None if self["color"] == GENE else self.adata.obs[self.column("color")].dtype
        return {"Nothing": ""} | {str(name): str(name) for name in getattr(dtype, "categories", ())}

    def draw(self) -> Any:
        return pl.stack(
            self.adata,
            self.color,
            slices=self["slices"],
            aligned=self["stage"] == "After alignment",
            spacing=self["spacing"],
            surface=self["surface"] or (),
        )

    def mesh(self) -> bytes:
        with TemporaryDirectory() as folder:
            pl.save_mesh(self.adata, self.color, self["surface"], file := Path(folder, "surface.obj"))
            return file.read_bytes()
