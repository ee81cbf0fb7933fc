"""Maps of tissue: slices side by side over their images, and the UMAP."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import holoviews as hv
import numpy as np
from anndata import AnnData
from PIL import Image

from stkit import _access, io, keys, tl
from stkit.pl._dots import MAX_DOTS, MAX_OVERLAID, Frame, Paint, dots, paint, square, tile
from stkit.pl._style import GREY, grid, sample, style


def frames(adata: AnnData, basis: str) -> dict[str, Frame]:
    """Each slice's frame. Slices of one stack share theirs."""
    xy, rows = _access.positions(adata, basis), _access.slice_rows(adata)
    stacked = basis in (keys.ALIGNED, keys.RIGID) and keys.STACK in adata.obs
    roots = {name: str(adata.obs[keys.STACK].iloc[own[0]]) if stacked else name for name, own in rows.items()}
    members = _access.slice_rows(adata, keys.STACK) if stacked else rows
    units = {root: _access.um_per_unit(adata, rows[root][0]) if root in rows else np.nan for root in members}
    found = {root: Frame.around(xy[own], units[root]) for root, own in members.items()}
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


def spatial(
    adata: AnnData,
    color: Any = None,
    *,
    slices: Sequence[str] | None = None,
    basis: str | None = None,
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
        A column of `obs`, a gene, or one value for each spot.
    basis
        A key of `obsm`. By default the aligned positions, if there are any.
    highlight
        True for each spot to colour. The others are faint.
    image
        Draw each slice over its tissue image, where it has one.
    live
        Zoom with the wheel, and rasterise large slices again each time. This needs a kernel or a server.
    """
    basis = basis or (keys.ALIGNED if keys.ALIGNED in adata.obsm else keys.SPATIAL)
    xy, rows, colours = _access.positions(adata, basis), _access.slice_rows(adata), paint(adata, color)
    names, placed, panels = list(rows if slices is None else slices), frames(adata, basis), []
    shown = [_access.lookup(rows, name, "The list of slices") for name in names]
    legend = None if color is None else colours[np.concatenate(shown)].legend
    for number, (name, own) in enumerate(zip(names, shown, strict=True), 1):
        frame, keyed = placed[name], number == min(columns, len(names))
        under = _photograph(adata, name, basis, frame) if image else []
        alpha = (0.7 if under else 1) if opacity is None else opacity
        if highlight is not None:
            faint, own = own[~highlight[own]], own[highlight[own]]
            under.append(dots(frame(xy[faint]), Paint.plain(len(faint), "not chosen", GREY), alpha=0.6))
        layer = partial(dots, frame(xy[own]), colours[own], alpha=alpha, bar=keyed)
        look = {"legend": legend if keyed else None, "active_tools": ["pan", "wheel_zoom"][: 1 + live]}
        panels.append(_zoomable(layer, under, live and len(own) > MAX_DOTS, name, frame, size, **look))
    return grid(panels, columns, linked=True)


def _zoomable(layer: Any, under: list[Any], live: bool, *where: Any, **look: Any) -> Any:
    def draw(x_range: Any = None, y_range: Any = None) -> Any:
        return square([*under, layer(window=x_range and y_range and (x_range, y_range))], *where, **look)

    return hv.DynamicMap(draw, streams=[hv.streams.RangeXY()]) if live else draw()


def _photograph(adata: AnnData, name: str, basis: str, frame: Frame) -> list[hv.RGB]:
    """A slice's tissue image, made small and moved as its spots were."""
    found = io.tissue_image(adata, name)
    if found is None or basis not in (keys.SPATIAL, keys.ALIGNED, keys.RIGID):
        return []
    full, origin = found[0], np.zeros(2)
    small = Image.fromarray(full if full.dtype == np.uint8 else np.uint8(255 / max(full.max(), 1) * full))
    small.thumbnail((420, 420))
    pixels, scale = np.asarray(small.convert("RGBA")), found[1] * small.width / full.shape[1]
    if basis != keys.SPATIAL:
        entry = {"images": {"hires": pixels}, "scalefactors": {"tissue_hires_scalef": scale}}
        move, alone = tl.transforms(adata)[name], AnnData(uns={"spatial": {"only": entry}})
        moved = io.warp_image(alone, name, move if basis == keys.ALIGNED else move.rigid)
        pixels, scale, origin = moved.pixels, moved.scale, moved.origin
    (left, top), (right, bottom) = frame(origin + np.array([(0, 0), pixels.shape[1::-1]]) / scale).tolist()
    return [style(hv.RGB(pixels, bounds=(left, bottom, right, top), vdims=list("RGBA")))]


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
    panels = [tile(frame(xy), values, title, frame, size) for title, values in colors.items()]
    return grid(panels, columns, linked=True)


def umap(adata: AnnData, color: Any = keys.DOMAIN, *, title: str = "", size: int = 300) -> hv.Element:
    """The UMAP of the embedding, drawn in random order so that no slice hides another."""
    xy, rows = _access.positions(adata, keys.UMAP), sample(adata.n_obs, MAX_OVERLAID)
    frame, colours = Frame.around(xy), paint(adata, color)[rows]
    layer = dots(frame(xy[rows]), colours, bar=True, shrink=1.9)
    title = title or (f"UMAP by {color}" if isinstance(color, str) else "UMAP")
    return square([layer], title, frame, size, legend=colours.legend, shared_axes=False)


def lassoed(adata: AnnData, corners: Any) -> np.ndarray:
    """Whether each spot lies inside a polygon drawn on `umap`."""
    from matplotlib.path import Path

    xy = _access.positions(adata, keys.UMAP)
    return Path(corners).contains_points(Frame.around(xy)(xy))
