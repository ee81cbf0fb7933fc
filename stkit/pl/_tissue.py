"""Maps of tissue: slices side by side over their images, and the UMAP."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import holoviews as hv
import numpy as np
from anndata import AnnData
from PIL import Image

from stkit import _access, io, keys, tl
from stkit.errors import InputError
from stkit.pl._colors import paint, paints
from stkit.pl._dots import MAX_DOTS, TOOLS, Frame, Raster, Spots, Window, fit_limits, square, tile
from stkit.pl._style import grid, sample, style
from stkit.pl._values import default_basis


def _frames(adata: AnnData, xy: np.ndarray, basis: str, rows: dict[str, np.ndarray]) -> dict[str, Frame]:
    """Each slice's frame. Slices of one stack share theirs."""
    stacked = basis in (keys.ALIGNED, keys.RIGID) and keys.STACK in adata.obs
    roots = {name: str(adata.obs[keys.STACK].iloc[own[0]]) if stacked else name for name, own in rows.items()}
    members = _access.slice_rows(adata, keys.STACK) if stacked else rows
    measurable = rows if basis in (keys.SPATIAL, keys.ALIGNED, keys.RIGID) else {}
    units = {name: _access.um_per_unit(adata, own[0]) for name, own in measurable.items()}
    found = {root: Frame.around(xy[own], units.get(root, np.nan)) for root, own in members.items()}
    # Frames of about one size get one reach. A much smaller one would be a speck, so it starts a new size.
    reaches = sorted((frame.reach for frame in found.values() if frame.to_scale), reverse=True) or [1.0]
    common: dict[float, float] = {}
    for own in reaches:
        last = min(common.values(), default=own)
        common[own] = last if own > last / 2 else own
    for root, frame in found.items():
        reach = common[frame.reach] if frame.to_scale else reaches[0]
        found[root] = replace(frame, reach=reach, factor=frame.factor * (1 if frame.to_scale else reach))
    return {name: found[root] for name, root in roots.items()}


def _photograph(image: Image.Image, to_pixels: Callable[[Any], np.ndarray], window: Window, side: int) -> Any:
    """A window of a tissue image, moved as its spots were. A coarse mesh is enough for a smooth warp."""
    edges = np.linspace(0, side, 17).round().astype(int)
    (left, right), (bottom, top) = window
    nodes = np.meshgrid(left + edges / side * (right - left), top - edges / side * (top - bottom))
    source = to_pixels(np.stack(nodes, axis=-1))
    factor = max(int(np.linalg.norm(source[0, -1] - source[0, 0]) / side), 1)  # averaging avoids aliasing
    mesh = [
        (
            (edges[x], edges[y], edges[x + 1], edges[y + 1]),
            source[[y, y + 1, y + 1, y], [x, x, x + 1, x + 1]].ravel() / factor,
        )
        for y, x in np.ndindex(16, 16)
    ]
    small = image.reduce(factor).convert("RGBA")
    return np.asarray(small.transform((side, side), Image.Transform.MESH, mesh, Image.Resampling.BILINEAR))


def tissue_raster(adata: AnnData, name: str, to_spatial: Callable[[Any], np.ndarray]) -> Raster | None:
    """A slice's image, if it has one. `to_spatial` takes drawn points back to the slice's own coordinates."""
    if (found := io.tissue_image(adata, name)) is None:
        return None
    pixels, scale = found
    image = Image.fromarray(
        pixels if pixels.dtype == np.uint8 else np.uint8(255 / max(pixels.max(), 1) * pixels)
    )
    return Raster(partial(_photograph, image, lambda drawn: to_spatial(drawn) * scale))


class SliceMaps:
    """Live maps of slices, which keep their zoom when recoloured and sharpen as it grows.

    `figure` holds them all, and `panels` each slice's `DynamicMap`. With `lasso` they have a lasso tool.
    """

    def __init__(
        self,
        adata: AnnData,
        *,
        slices: Sequence[str] | None = None,
        basis: str | None = None,
        slice_key: str = keys.SLICE,
        columns: int = 4,
        size: int = 230,
        lasso: bool = False,
    ) -> None:
        self.adata, self.basis, rows = (
            adata,
            basis or default_basis(adata),
            _access.slice_rows(adata, slice_key),
        )
        names = rows if slices is None else [slices] if isinstance(slices, str) else map(str, slices)
        self.rows = {name: _access.lookup(rows, name, "The list of slices") for name in names}
        if not self.rows:
            raise InputError("No slice is selected. Choose at least one.")
        self.columns, self.size, self.lasso = columns, size, ["lasso_select"] * lasso
        xy = _access.positions(adata, self.basis, slice_key)
        frames = _frames(adata, xy, self.basis, rows)
        self.spots = {
            name: Spots(frames[name](xy[own]), frames[name], size) for name, own in self.rows.items()
        }
        self.images = {name: self._image(name, frames[name]) for name in self.rows}
        self._photos: dict[str, tuple[Any, hv.RGB]] = {}
        self._changed = hv.streams.Counter()
        self.update()

    def update(
        self,
        color: Any = None,
        *,
        highlight: np.ndarray | None = None,
        opacity: float | None = None,
        image: bool = True,
    ) -> None:
        """Draw again with these options, which are those of `spatial`."""
        colours = fit_limits(
            paint(self.adata, color), zip(self.spots.values(), self.rows.values(), strict=True)
        )
        self._paint, self._opacity, self._show_image = colours.only(highlight), opacity, image
        self._key = None if color is None else self._paint[np.concatenate(list(self.rows.values()))].key
        self._changed.event()

    @cached_property
    def panels(self) -> dict[str, hv.DynamicMap]:
        """Each slice's live map."""

        def live(name: str) -> hv.DynamicMap:
            def draw(x_range: Any = None, y_range: Any = None, **_: Any) -> Any:
                return self.draw(name, window=(x_range, y_range), live=True)

            sharpens = self.images[name] or len(self.rows[name]) > MAX_DOTS
            return hv.DynamicMap(draw, streams=[self._changed, *[hv.streams.RangeXY()] * bool(sharpens)])

        return {name: live(name) for name in self.rows}

    @cached_property
    def figure(self) -> hv.Layout:
        """All the live maps, with linked zoom."""
        return grid(list(self.panels.values()), self.columns, linked=True)

    def inside(self, name: str, corners: Any) -> np.ndarray:
        """Whether each spot of the data lies inside a polygon drawn on this slice's map."""
        chosen = np.zeros(self.adata.n_obs, bool)
        chosen[self.rows[name]] = _inside(self.spots[name].xy, corners)
        return chosen

    def draw(self, name: str, *, prefix: str = "", window: Any = None, live: bool = False) -> Any:
        """One slice's map as it is now. The panel that ends the first row has the key."""
        spots, colours, image = self.spots[name], self._paint[self.rows[name]], self.images[name]
        visible, layers = image is not None and self._show_image, []
        if image and (visible or live):  # a live map keeps its layers
            view = spots.frame.window(window), 2 * self.size if visible else 2, float(visible)
            if self._photos.get(name, [None])[0] != view:
                self._photos[name] = view, image.layer(*view)
            layers.append(self._photos[name][1])
        opacity = (0.7 if visible else 1) if self._opacity is None else self._opacity
        layers.append(
            style(spots.layer(colours, alpha=opacity, window=window), default_tools=TOOLS + self.lasso)
        )
        keyed = name == list(self.rows)[: self.columns][-1]
        look = {
            "default_tools": TOOLS + self.lasso,
            "active_tools": (self.lasso or ["pan"]) + ["wheel_zoom"] * live,
        }
        return square(layers, prefix + name, spots.frame, self.size, key=self._key if keyed else None, **look)

    def _image(self, name: str, frame: Frame) -> Raster | None:
        if self.basis == keys.SPATIAL:
            return tissue_raster(self.adata, name, frame.invert)
        if self.basis not in (keys.ALIGNED, keys.RIGID) or io.tissue_image(self.adata, name) is None:
            return None
        if (move := tl.transforms(self.adata).get(name)) is None:
            return None
        back = (move if self.basis == keys.ALIGNED else move.rigid).inverse()
        return tissue_raster(self.adata, name, lambda drawn: back.apply(frame.invert(drawn)))


def spatial(
    adata: AnnData,
    color: Any = None,
    *,
    slices: Sequence[str] | None = None,
    basis: str | None = None,
    slice_key: str = keys.SLICE,
    highlight: np.ndarray | None = None,
    image: bool = True,
    opacity: float | None = None,
    columns: int = 4,
    size: int = 230,
    live: bool = False,
) -> hv.Layout:
    """Slices side by side, with linked zoom.

    Parameters
    ----------
    color
        A column of `obs`, a gene, a list of those, or one value for each spot. Each of a list has its own rows.
    basis
        A key of `obsm`. By default the aligned positions without warps, if there are any.
    highlight
        True for each spot to colour. The others are grey.
    image
        Draw each slice over its tissue image, where it has one.
    live
        Zoom with the wheel, and sharpen images and large slices each time. This needs a kernel or a server.
    """
    several = np.ndim(color) == 1 and 0 < len(color) != adata.n_obs and all(isinstance(c, str) for c in color)
    colors = list(color) if several else [color]
    build = partial(
        SliceMaps, adata, slices=slices, basis=basis, slice_key=slice_key, columns=columns, size=size
    )
    view, panels = build(), list[Any]()
    across = columns if len(view.rows) == 1 else min(columns, len(view.rows))
    for name, colours in zip(colors, paints(adata, colors), strict=True):
        if panels and len(view.rows) > 1:
            panels += [hv.Empty()] * (-len(panels) % across)
        view = build() if live and panels else view
        view.update(None if color is None else colours, highlight=highlight, opacity=opacity, image=image)
        prefix = f"{name}, " if several else ""
        panels += view.panels.values() if live else [view.draw(own, prefix=prefix) for own in view.rows]
    return grid(panels, across, linked=True)


def maps(
    xy: np.ndarray,
    colors: Mapping[str, Any],
    *,
    um_per_unit: float = np.nan,
    columns: int = 4,
    size: int = 215,
) -> hv.Layout:
    """One set of positions, drawn once for each title and values in `colors`, each on its own scale."""
    frame = Frame.around(xy, um_per_unit)
    spots = Spots(frame(xy), frame, size)
    return grid(
        [tile(spots, values, title, frame, size) for title, values in colors.items()], columns, linked=True
    )


def umap(
    adata: AnnData,
    color: Any = keys.DOMAIN,
    *,
    highlight: np.ndarray | None = None,
    title: str = "",
    size: int = 300,
) -> hv.Element:
    """The UMAP of the embedding, in random order so that no slice hides another. Outside `highlight` is grey."""
    xy, rows = _access.positions(adata, keys.UMAP), sample(adata.n_obs, adata.n_obs)
    frame, colours = Frame.around(xy), paint(adata, color).only(highlight)[rows]
    layer = Spots(frame(xy[rows]), frame, size, 1.9).layer(colours)
    title = title or (f"UMAP by {color}" if isinstance(color, str) else "UMAP")
    return square([layer], title, frame, size, key=colours.key, shared_axes=False)


def lassoed(adata: AnnData, corners: Any) -> np.ndarray:
    """Whether each spot lies inside a polygon drawn on `umap`."""
    xy = _access.positions(adata, keys.UMAP)
    return _inside(Frame.around(xy)(xy), corners)


def _inside(xy: np.ndarray, corners: Any) -> np.ndarray:
    from matplotlib.path import Path

    return Path(corners).contains_points(xy)
