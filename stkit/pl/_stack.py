"""The rotatable 3D stack, drawn by Plotly since Bokeh has no third axis."""

from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
import plotly.graph_objects as go
from anndata import AnnData

from stkit import _access, keys
from stkit.errors import InputError
from stkit.pl._dots import NO_VALUE, Paint, paint
from stkit.pl._style import GREY, INK, sample, shorten


def stack(
    adata: AnnData,
    color: Any = keys.SLICE,
    *,
    slices: Sequence[str] | None = None,
    aligned: bool = True,
    spacing: float = 0.9,
    max_spots: int = 15_000,
) -> go.Figure:
    """Slices stacked in 3D. The caption says when spots are sampled or heights are not true.

    Parameters
    ----------
    color
        A column of `obs`, a gene, or one value for each spot.
    aligned
        If false, each slice is drawn as it was mounted, centred on its place in the stack.
    spacing
        Spread the slices evenly over this share of the tissue's width. With 0, use true heights if known.
    """
    if keys.SPATIAL_3D not in adata.obsm:
        raise InputError("The slices have not been stacked. Run stkit.tl.stack first.")
    rows, stacked = _access.slice_rows(adata), np.asarray(adata.obsm[keys.SPATIAL_3D])
    shown = [
        _access.lookup(rows, name, "The list of slices") for name in (rows if slices is None else slices)
    ]
    if not (total := sum(map(len, shown))):
        raise InputError("No slice is selected. Choose at least one.")
    firsts = [own[0] for own in rows.values()]
    heights = adata.obs.iloc[firsts, :0].assign(z=stacked[firsts, 2]).set_axis(firsts)["z"]
    levels = heights.groupby(np.asarray(adata.obs[keys.STACK])[firsts]).rank(method="first") - 1
    width = np.ptp(stacked[shown[0], :2], axis=0).max() or 1.0
    to_scale = spacing == 0 and adata.uns[keys.UNS]["stack"]["to_scale"]

    places, chosen = [], [own[sample(len(own), max(max_spots * len(own) // total, 1))] for own in shown]
    for own, some in zip(shown, chosen, strict=True):
        xy, z = stacked[some, :2], levels[own[0]] / max(levels.max(), 1) * width * spacing
        if not aligned:
            mounted = np.asarray(adata.obsm[keys.SPATIAL])[some, :2]
            mounted, middle = mounted - mounted.mean(axis=0), xy.mean(axis=0)
            xy = middle + mounted * np.linalg.norm(xy - middle) / (np.linalg.norm(mounted) or 1)
        places.append(np.c_[xy * [1, -1], stacked[some, 2] if to_scale else np.full(len(some), z)])
    xyz = np.vstack(places)
    xyz = ((xyz - xyz.min(axis=0)) / width).astype(np.float32)

    extent = np.maximum(xyz.max(axis=0), 0.01).astype(float)
    zoom = min(
        3.4 / extent[0], 1.75 / (0.35 * extent[1] + 0.95 * extent[2])
    )  # to fill the frame from this camera
    scene: dict[str, Any] = {
        "aspectmode": "manual",
        "aspectratio": dict(zip("xyz", zoom * extent, strict=True)),
    }
    for axis, size in zip("xyz", extent, strict=True):
        scene[f"{axis}axis"] = {"visible": False, "range": [-0.01 * size, 1.01 * size]}
    scene["camera"] = {"eye": {"x": 0.3, "y": -2, "z": 0.7}, "projection": {"type": "orthographic"}}
    caption = (
        f"A sample of {len(xyz):,} of {total:,} spots. " if len(xyz) < total else f"All {total:,} spots. "
    )
    caption += "Heights are to scale." if to_scale else "Slices are spread evenly: heights are not to scale."
    layout = {"scene": scene, "height": 560, "template": "none", "uirevision": "keep the camera"}
    layout["title"] = {"text": caption, "font": {"size": 12, "color": INK}, "x": 0.01, "y": 0.98}
    layout |= {"legend": {"itemsizing": "constant", "y": 0.9}, "margin": {"l": 0, "r": 0, "t": 24, "b": 0}}
    size = float(np.clip(125 * zoom / np.sqrt(len(xyz) / len(shown)), 2, 7))
    return go.Figure(_traces(xyz, paint(adata, color)[np.concatenate(chosen)], size), layout)


def _traces(xyz: np.ndarray, colours: Paint, size: float) -> list[go.Scatter3d]:
    def trace(part: Any, name: str, **marker: Any) -> go.Scatter3d:
        x, y, z = xyz[part].T
        look = {"mode": "markers", "hoverinfo": "name", "marker": marker | {"size": size}}
        return go.Scatter3d(
            x=x, y=y, z=z, name=escape(shorten(name), quote=False), **look
        )  # Plotly reads tags

    if colours.colors is None:
        scale = {"colorscale": "Viridis", "cmin": colours.limits[0], "cmax": colours.limits[1]}
        return [trace(slice(None), "", color=colours.values, colorbar={"thickness": 10, "len": 0.6}, **scale)]
    groups = [*enumerate(colours.colors.items()), (-1, (NO_VALUE, GREY))]
    return [
        trace(colours.values == n, name, color=shade) for n, (name, shade) in groups if n in colours.values
    ]
