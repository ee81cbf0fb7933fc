"""Maps of tissue: slices side by side over their images, and the UMAP."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import holoviews as hv
import numpy as np
from anndata import AnnData
from PIL import Image

from stkit import _access, io, keys, tl
from stkit.errors import InputError
from stkit.pl._colors import Expression, paint
from stkit.pl._dots import Frame, Spots, fit_limits, square
from stkit.pl._hooks import Raster, Window
from stkit.pl._results import default_basis
from stkit.pl._style import chosen_slices, grid, sample, style


def _frames(adata: AnnData, xy: np.ndarray, basis: str, rows: dict[str, np.ndarray]) -> dict[str, Frame]:
    """Each slice's frame. Slices of one stack share theirs."""
    stacked = basis in (keys.ALIGNED, keys.RIGID) and keys.STACK in adata.obs
    roots = {name: str(adata.obs[keys.STACK].iloc[own[0]]) if stacked else name for name, own in rows.items()}
    members = _access.slice_rows(adata, keys.STACK) if stacked else rows
    measurable = _access.slice_rows(adata) | rows if basis in (keys.SPATIAL, keys.ALIGNED, keys.RIGID) else {}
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


def tissue_raster(adata: AnnData, name: str, to_spatial: Callable[[Any], np.ndarray]) -> Raster | None:
    """A slice's image, if it has one. `to_spatial` takes drawn points back to the slice's own coordinates."""
    if (found := io.tissue_image(adata, name)) is None:
        return None
    pixels, scale = found
    pixels = pixels if pixels.dtype == np.uint8 else (255 / max(pixels.max(), 1) * pixels).astype(np.uint8)

    def draw(window: Window, side: int) -> np.ndarray:
        x, y = (np.linspace(*ends, 2 * side + 1)[1::2] for ends in window)  # the middles of its pixels
        source = to_spatial(np.stack(np.meshgrid(x, y[::-1]), axis=-1)) * scale
        factor = max(int(np.linalg.norm(source[0, 1] - source[0, 0])), 1)  # averaging avoids aliasing
        small = np.asarray(Image.fromarray(pixels).reduce(factor).convert("RGBA"))
        framed = np.pad(small, [(1, 1), (1, 1), (0, 0)])  # clear beyond its edges
        column, row = np.moveaxis(source / factor + 1, -1, 0).astype(int)
        return framed[row.clip(0, len(framed) - 1), column.clip(0, framed.shape[1] - 1)]

    return Raster(lru_cache(2)(draw))  # the whole frame, and the window in view


class SliceMaps:
    """Slices side by side, placed once to be drawn in many colourings. The options are those of `spatial`."""

    def __init__(
        self,
        adata: AnnData,
        *,
        slices: Sequence[str] | None = None,
        basis: str | None = None,
        slice_key: str = keys.SLICE,
        columns: int = 4,
        size: int = 230,
    ) -> None:
        self.adata, self.basis, self.columns = adata, basis or default_basis(adata), columns
        rows, xy = _access.slice_rows(adata, slice_key), _access.positions(adata, self.basis, slice_key)
        self.rows, frames = chosen_slices(rows, slices), _frames(adata, xy, self.basis, rows)
        self.spots = {name: Spots(frames[name](xy[rows[name]]), frames[name], size) for name in self.rows}
        self.images = {name: self._image(name, frames[name]) for name in self.rows}

    def draw(
        self,
        color: Any = None,
        *,
        highlight: Any = None,
        opacity: float | None = None,
        image: bool = True,
        prefix: str = "",
    ) -> hv.Layout:
        """A map of each slice, with `prefix` before its name. The last of the first row has the key."""
        parts = zip(self.spots.values(), self.rows.values(), strict=True)
        colours = fit_limits(paint(self.adata, color), parts).only(highlight)
        key = None if color is None else colours[np.concatenate(list(self.rows.values()))].key
        keyed, panels = list(self.rows)[: self.columns][-1], []
        for name, spots in self.spots.items():
            photo = self.images[name] if image else None
            alpha = (0.7 if photo else 1) if opacity is None else opacity
            layers = [spots.frame.image(photo, 2 * spots.size)] if photo else []
            layers.append(spots.layer(colours[self.rows[name]], alpha=alpha))
            panels.append(
                square(layers, prefix + name, spots.frame, spots.size, key=key if name == keyed else None)
            )
        return grid(panels, self.columns, linked=True)

    def inside(self, name: str, corners: Any) -> np.ndarray:
        """Whether each spot of the data lies inside a polygon drawn on this slice's map."""
        chosen = np.zeros(self.adata.n_obs, bool)
        chosen[self.rows[name]] = self.spots[name].inside(corners)
        return chosen

    def _image(self, name: str, frame: Frame) -> Raster | None:
        if self.basis == keys.SPATIAL:
            return tissue_raster(self.adata, name, frame.invert)
        moved = self.basis in (keys.ALIGNED, keys.RIGID) and io.tissue_image(self.adata, name)
        if not moved or (move := tl.transforms(self.adata).get(name)) is None:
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
) -> hv.Layout:
    """Slices side by side over their tissue images, with linked zoom.

    `color` is a column of `obs`, a gene, a list of those, or one value for each spot. `basis` is a key of
    `obsm`: by default the aligned positions without warps. Spots where `highlight` is false are grey.
    """
    view = SliceMaps(adata, slices=slices, basis=basis, slice_key=slice_key, columns=columns, size=size)
    draw = partial(view.draw, highlight=highlight, opacity=opacity, image=image)
    if not (np.ndim(color) == 1 and 0 < len(color) != adata.n_obs and all(isinstance(c, str) for c in color)):
        return draw(color)
    across = columns if len(view.rows) == 1 else min(columns, len(view.rows))
    expression, panels = cache(partial(Expression, adata)), list[Any]()
    for name in color:
        if len(view.rows) > 1:  # each name starts a row
            panels += [hv.Empty()] * (-len(panels) % across)
        panels += draw(paint(adata, name, expression), prefix=f"{name}, ").values()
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
    xy = np.asarray(xy, float)[:, :2]
    if not np.isfinite(xy).all() or any(len(own) != len(xy) for own in colors.values()):
        raise InputError(f"All {len(xy)} spots need a finite position, and a value in each colouring.")
    frame = Frame.around(xy, um_per_unit)
    spots = Spots(frame(xy), frame, size)
    panels = [spots.draw(values, title) for title, values in colors.items()]
    return grid(panels, columns, linked=True)


class Umap:
    """The UMAP, placed once to be drawn in many colourings. Spots are shuffled, so that no slice hides another."""

    def __init__(self, adata: AnnData, *, size: int = 300) -> None:
        xy, self.order = _access.positions(adata, keys.UMAP), sample(adata.n_obs, adata.n_obs)
        frame = Frame.around(xy)
        self.adata, self.spots = adata, Spots(frame(xy)[self.order], frame, size, 1.9)

    def draw(self, color: Any = keys.DOMAIN, *, highlight: Any = None, title: str = "") -> hv.Element:
        """The map with these options, which are those of `umap`."""
        colours = paint(self.adata, color).only(highlight)[self.order]
        title = title or (f"UMAP by {color}" if isinstance(color, str) else "UMAP")
        return style(self.spots.draw(colours, title), shared_axes=False)

    def inside(self, corners: Any) -> np.ndarray:
        """Whether each spot of the data lies inside a polygon drawn on the map."""
        chosen = np.empty(self.adata.n_obs, bool)
        chosen[self.order] = self.spots.inside(corners)
        return chosen


def umap(
    adata: AnnData, color: Any = keys.DOMAIN, *, highlight: Any = None, title: str = "", size: int = 300
) -> hv.Element:
    """The UMAP of the embedding. Spots where `highlight` is false are grey."""
    return Umap(adata, size=size).draw(color, highlight=highlight, title=title)
