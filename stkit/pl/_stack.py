"""The rotatable 3D stack, drawn by Plotly since Bokeh has no third axis."""

from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from anndata import AnnData

from stkit import _access, keys
from stkit.errors import InputError
from stkit.pl._colors import GREY, INK, Paint, paint
from stkit.pl._style import round_length, sample, shorten

_MOST_NAMES = 20  # of slices, along the side of one stack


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
    shown = {
        name: _access.lookup(rows, name, "The list of slices")
        for name in (rows if slices is None else slices)
    }
    if not (total := sum(map(len, shown.values()))):
        raise InputError("No slice is selected. Choose at least one.")
    record, firsts = adata.uns[keys.UNS]["stack"], [own[0] for own in rows.values()]
    width = np.ptp(stacked[next(iter(shown.values())), :2], axis=0).max() or 1.0
    to_scale = spacing == 0 and record["to_scale"]
    heights = pd.Series(stacked[firsts, 2], list(rows))
    if not to_scale:
        levels = heights.groupby(np.asarray(adata.obs[keys.STACK].iloc[firsts])).rank(method="first") - 1
        heights = levels / max(levels.max(), 1) * width * spacing

    chosen = [own[sample(len(own), max(max_spots * len(own) // total, 1))] for own in shown.values()]
    places = []
    for name, some in zip(shown, chosen, strict=True):
        xy = stacked[some, :2]
        if not aligned:
            mounted = np.asarray(adata.obsm[keys.SPATIAL])[some, :2]
            mounted, middle = mounted - mounted.mean(axis=0), xy.mean(axis=0)
            xy = middle + mounted * np.linalg.norm(xy - middle) / (np.linalg.norm(mounted) or 1)
        places.append(np.c_[xy * [1, -1], np.full(len(some), heights[name])])
    corner = np.vstack(places).min(axis=0)
    places = [((own - corner) / width).astype(np.float32) for own in places]
    xyz = np.vstack(places)

    extent = np.maximum(xyz.max(axis=0), 0.01).astype(float)
    zoom = min(
        3.0 / extent[0], 1.65 / (0.35 * extent[1] + 0.95 * extent[2])
    )  # fills the frame from this camera
    size = float(np.clip(160 * zoom / np.sqrt(len(xyz) / len(shown)), 2, 7))
    colours = paint(adata, color)[np.concatenate(chosen)]
    traces, notes = _traces(xyz, colours, size), _names(list(shown), places, extent[2] * zoom)
    if record["has_units"]:
        length, words = round_length(width / 3)
        bar = {"mode": "lines", "line": {"color": INK, "width": 4}, "showlegend": False, "hoverinfo": "skip"}
        traces.append(go.Scatter3d(x=[0, length / width], y=[-0.04] * 2, z=[0, 0], **bar))
        notes.append(_note([length / width / 2, -0.04, 0], words) | {"yanchor": "top"})

    scene: dict[str, Any] = {"aspectmode": "manual", "annotations": notes}
    scene["aspectratio"] = dict(zip("xyz", zoom * (extent + 0.1), strict=True))
    for axis, end in zip("xyz", extent, strict=True):
        scene[f"{axis}axis"] = {"visible": False, "range": [-0.05, end + 0.05]}
    scene["camera"] = {"eye": {"x": 0.3, "y": -2, "z": 0.7}, "projection": {"type": "orthographic"}}
    caption = (
        f"A sample of {len(xyz):,} of {total:,} spots. " if len(xyz) < total else f"All {total:,} spots. "
    )
    caption += "Heights are to scale." if to_scale else "Slices are spread evenly: heights are not to scale."
    layout = {"scene": scene, "height": 560, "template": "none", "uirevision": "keep the camera"}
    layout["title"] = {"text": caption, "font": {"size": 12, "color": INK}, "x": 0.01, "y": 0.98}
    legend_title = "" if colours.colors is None else _plain(colours.title)
    layout["legend"] = {"itemsizing": "constant", "y": 0.9, "title": {"text": legend_title}}
    return go.Figure(traces, layout | {"margin": {"l": 0, "r": 0, "t": 24, "b": 0}})


def _plain(text: str) -> str:
    return escape(text, quote=False)  # Plotly reads tags


def _note(at: Any, text: str) -> dict[str, Any]:
    place = dict(zip("xyz", map(float, at), strict=True))
    return place | {"text": _plain(text), "showarrow": False, "font": {"size": 11, "color": INK}}


def _names(names: list[str], places: list[np.ndarray], height: float) -> list[dict[str, Any]]:
    """Slices' names at their left edges, leaving out those that would lie on the one before."""
    notes: list[dict[str, Any]] = []
    top = max(own[0, 2] for own in places)
    for name, own in zip(shorten(names), places, strict=True):
        at = own[:, 0].min(), own[:, 1].mean(), own[0, 2]
        rise = [
            abs(at[2] - note["z"]) / (top or 1) * height for note in notes if abs(at[0] - note["x"]) < 0.5
        ]
        if min(rise, default=1) > 1 / _MOST_NAMES:
            notes.append(_note(at, name) | {"xanchor": "right", "xshift": -8})
    return notes


def _traces(xyz: np.ndarray, colours: Paint, size: float) -> list[Any]:
    def trace(part: np.ndarray, name: str, **marker: Any) -> go.Scatter3d:
        x, y, z = xyz[part].T
        look = {"mode": "markers", "hoverinfo": "name", "marker": marker | {"size": size}}
        return go.Scatter3d(x=x, y=y, z=z, name=_plain(name), showlegend=bool(name), **look)

    missing = np.isnan(colours.values)
    if colours.colors is None:
        bar = {
            "thickness": 10,
            "len": 0.6,
            "y": 0.45,
            "title": {"text": _plain(colours.title), "side": "right"},
        }
        scale = {
            "colorscale": "Viridis",
            "cmin": colours.limits[0],
            "cmax": colours.limits[1],
            "colorbar": bar,
        }
        traces = [trace(~missing, "", color=colours.values[~missing], **scale)]
    else:
        groups = enumerate(zip(shorten(colours.colors), colours.shades, strict=False))
        traces = [trace(colours.values == n, name, color=shade) for n, (name, shade) in groups]
    return [own for own in [*traces, trace(missing, colours.missing, color=GREY)] if len(own.x)]
