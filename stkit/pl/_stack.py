"""The rotatable 3D stack, drawn by Plotly since Bokeh has no third axis, and the surfaces of its domains."""

from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from anndata import AnnData

from stkit import _access, keys
from stkit.errors import InputError
from stkit.io._atomic import atomic
from stkit.pl._colors import GREY, INK, Paint, paint
from stkit.pl._dots import MAX_DOTS
from stkit.pl._hooks import shorten
from stkit.pl._style import chosen_slices, round_length, sample

_MOST_NAMES = 20  # of slices, up the side of the picture
_LAYOUT: dict[str, Any] = {"height": 560, "margin": {"l": 0, "r": 0, "t": 24, "b": 0}, "template": "none"}
_LAYOUT |= {"meta": "stkit stack", "uirevision": "keep the camera"}
_LAYOUT["modebar"] = {"remove": ["sendChartToCloud"]}  # a button that would upload the spots to Plotly


def stack(
    adata: AnnData,
    color: Any = keys.SLICE,
    *,
    slices: Sequence[str] | None = None,
    aligned: bool = True,
    spacing: float = 0.9,
    surface: str | Sequence[str] = (),
    max_spots: int = 15_000,
    slice_key: str = keys.SLICE,
) -> go.Figure:
    """Slices stacked in 3D. The caption says when spots are sampled, or heights or sizes are not true.

    `color` is a column of `obs`, a gene, or one value for each spot; `surface` names categories of it to draw
    as solids. Slices are spread evenly over `spacing` times the tissue's width, or with 0 lie at their true
    heights. Unless `aligned`, each is drawn as it was mounted.
    """
    record, rows, colours = _record(adata), _access.slice_rows(adata, slice_key), paint(adata, color)
    shown = chosen_slices(rows, slices)
    total = sum(map(len, shown.values()))
    to_scale = spacing == 0 and record["to_scale"]
    xyz, width = _positions(adata, rows, aligned, None if to_scale else spacing)
    xyz = (xyz - xyz[np.concatenate(list(shown.values()))].min(axis=0)) / width

    chosen = [own[sample(len(own), max(max_spots * len(own) // total, 1))] for own in shown.values()]
    drawn = np.concatenate(chosen)
    outlined = np.concatenate([own[sample(len(own), MAX_DOTS)] for own in shown.values()])
    solids = [_solid(adata, xyz, outlined, colours, str(name)) for name in np.atleast_1d(surface)]
    corners = np.vstack([xyz[drawn], *(np.c_[solid.x, solid.y, solid.z] for solid in solids)])
    low, high = corners.min(axis=0) - 0.05, corners.max(axis=0) + 0.05
    gap = np.ptp(xyz[drawn, 2]) / max(len(np.unique(xyz[drawn, 2])) - 1, 1)
    # The camera is low enough to see between the slices, and near enough to fill the frame.
    tilt = 0.35 if solids or not spacing else np.clip(gap / (high - low)[1], 0.15, 0.35)
    zoom = min(3.2 / (high - low)[0], 1.85 / ((high - low) @ [0, tilt, 0.95]))
    size = float(np.clip(160 * zoom / np.sqrt(len(drawn) / len(shown)), 2, 7))
    look: dict[str, Any] = {"size": size / 2, "opacity": 0.3} if solids else {"size": size}
    look["symbol"] = "square"  # a third quicker than circles in WebGL without a graphics card
    traces = [*solids, *_dots(xyz[drawn].astype(np.float32), colours[drawn], look)]
    notes = _names(list(shown), [xyz[own] for own in chosen], zoom)
    if record["has_units"]:
        length, words = round_length(width / 3)
        bar = {"mode": "lines", "line": {"color": INK, "width": 4}, "showlegend": False, "hoverinfo": "skip"}
        x, y, z = low + 0.01
        traces.append(go.Scatter3d(x=[x, x + length / width], y=[y, y], z=[z, z], **bar))
        notes.append(_note([x + length / width / 2, y, z], words) | {"yanchor": "top"})

    scene: dict[str, Any] = {"aspectmode": "manual", "annotations": notes}
    scene["aspectratio"] = dict(zip("xyz", zoom * (high - low), strict=True))
    for axis, *ends in zip("xyz", low, high, strict=True):
        scene[f"{axis}axis"] = {"visible": False, "range": ends}
    scene["camera"] = {"eye": {"x": 0.3, "y": -2, "z": 2 * tilt}, "projection": {"type": "orthographic"}}
    caption = f"A sample of {len(drawn):,} of" if len(drawn) < total else "All"
    caption += f" {total:,} spots. "
    caption += "Heights are to scale." if to_scale else "Slices are spread evenly: heights are not to scale."
    if aligned and record.get("warped", True):  # as stacks of format 1 are
        warps = not np.allclose(adata.obsm.get(keys.ALIGNED, 0), adata.obsm.get(keys.RIGID, 0))
        caption += " Warps have changed sizes." * warps
    title = {"text": caption, "font": {"size": 12, "color": INK}, "x": 0.01, "y": 0.98}
    legend = {"itemsizing": "constant", "y": 0.95, "title_text": _plain(colours.title) * bool(colours.colors)}
    return go.Figure(traces, _LAYOUT | {"scene": scene, "title": title, "legend": legend})


def save_mesh(adata: AnnData, groupby: str, group: str, path: str | Path) -> None:
    """Write the surface of one group of `obs[groupby]` as a closed Wavefront OBJ mesh.

    Its vertices are in the micrometres of `obsm["spatial_3d"]`, so the stack must be to scale.
    """
    if Path(path).suffix.lower() != ".obj":
        raise InputError(f"Cannot write a mesh to {path}. End the file's name in .obj.")
    if not _record(adata)["to_scale"]:
        raise InputError("A mesh needs a stack that is to scale. Run stkit.tl.stack with z and um_per_unit.")
    xyz, rows = np.asarray(adata.obsm[keys.SPATIAL_3D]), np.arange(adata.n_obs)
    vertices, faces = _surface(adata, xyz, rows, paint(adata, groupby), str(group))
    with atomic(path) as temporary, temporary.open("wb") as file:
        np.savetxt(file, vertices, "v %.3f %.3f %.3f", header="micrometres")
        np.savetxt(file, faces + 1, "f %d %d %d")


def _record(adata: AnnData) -> dict[str, Any]:
    if keys.SPATIAL_3D not in adata.obsm or "stack" not in adata.uns.get(keys.UNS, {}):
        raise InputError("The slices have not been stacked. Run stkit.tl.stack first.")
    return adata.uns[keys.UNS]["stack"]


def _positions(adata: AnnData, rows: dict, aligned: bool, spacing: float | None) -> tuple[np.ndarray, float]:
    """Where each spot is drawn, with y running down as in its image, and the first slice's width."""
    xyz, firsts = np.array(adata.obsm[keys.SPATIAL_3D], float), [own[0] for own in rows.values()]
    width = np.ptp(xyz[next(iter(rows.values())), :2], axis=0).max() or 1.0
    stacks = np.asarray(adata.obs[keys.STACK].iloc[firsts])
    levels = pd.Series(xyz[firsts, 2]).groupby(stacks).rank("first") - 1
    for own, level in zip(rows.values(), levels, strict=True):
        if spacing is not None:
            xyz[own, 2] = level / max(levels.max(), 1) * width * spacing
        if not aligned:
            mounted, middle = np.asarray(adata.obsm[keys.SPATIAL])[own, :2], xyz[own, :2].mean(axis=0)
            mounted = mounted - mounted.mean(axis=0)
            scale = np.linalg.norm(xyz[own, :2] - middle) / (np.linalg.norm(mounted) or 1)
            xyz[own, :2] = middle + scale * mounted
    return xyz * [1, -1, 1], width


def _surface(adata: AnnData, xyz: np.ndarray, rows: np.ndarray, colours: Paint, name: str) -> tuple[Any, Any]:
    """Vertices and triangles around one category's spots among `rows`, with a part for each stack."""
    from stkit.metrics.regions import surface

    if colours.colors is None:
        raise InputError("A surface encloses a category. Colour by domains or labels, not by numbers.")
    _access.lookup(colours.colors, name, "The list of groups")
    inside = colours.values == list(colours.colors).index(name)
    vertices, faces = np.empty((0, 3)), np.empty((0, 3), np.int32)
    for _, part in pd.Series(rows).groupby(adata.obs[keys.STACK].array[rows], observed=True):
        if inside[part].any() and np.ptp(xyz[part, 2]):
            corners, triangles = surface(xyz[part], inside[part])
            vertices, faces = np.vstack([vertices, corners]), np.vstack([faces, triangles + len(vertices)])
    if not len(faces):
        raise InputError("A surface needs a stack that holds the group, with slices at two heights or more.")
    return vertices, faces


def _solid(adata: AnnData, xyz: np.ndarray, rows: np.ndarray, colours: Paint, name: str) -> go.Mesh3d:
    vertices, faces = _surface(adata, xyz, rows, colours, name)
    arrays = dict(zip("xyzijk", [*vertices.T.astype(np.float32), *faces.T], strict=True))
    return go.Mesh3d(**arrays, color=(colours.colors or {})[name], name=_plain(name), hoverinfo="name")


def _dots(xyz: np.ndarray, colours: Paint, look: dict[str, Any]) -> list[go.Scatter3d]:
    def trace(part: np.ndarray, name: str, **marker: Any) -> go.Scatter3d:
        x, y, z = xyz[part].T
        legend = {"name": _plain(name), "showlegend": bool(name), "hoverinfo": "name"}
        return go.Scatter3d(x=x, y=y, z=z, mode="markers", marker=marker | look, **legend)

    missing = np.isnan(colours.values)
    if colours.colors is None:
        low, high = colours.limits
        bar = {"thickness": 10, "len": 0.6, "title": {"text": _plain(colours.title), "side": "right"}}
        scale = {"colorscale": "Viridis", "cmin": low, "cmax": high, "colorbar": bar}
        traces = [trace(~missing, "", color=colours.values[~missing], **scale)]
    else:
        groups = enumerate(zip(shorten(colours.colors), colours.shades, strict=False))
        traces = [trace(colours.values == place, name, color=shade) for place, (name, shade) in groups]
    return [own for own in [*traces, trace(missing, colours.missing, color=GREY)] if len(own.x)]


def _names(names: list[str], places: list[np.ndarray], zoom: float) -> list[dict[str, Any]]:
    """Slices' names at their left edges, leaving out any that would lie on an earlier one."""
    notes: list[dict[str, Any]] = []
    middle = np.vstack(places)[:, 1].mean()
    for name, own in zip(shorten(names), places, strict=True):
        at = own[:, 0].min(), middle, own[0, 2]
        rises = [abs(at[2] - note["z"]) for note in notes if abs(at[0] - note["x"]) < 0.5]
        if zoom * min(rises, default=np.inf) > 1 / _MOST_NAMES:
            notes.append(_note(at, name) | {"xanchor": "right", "xshift": -16})
    return notes


def _note(at: Any, text: str) -> dict[str, Any]:
    place = dict(zip("xyz", map(float, at), strict=True))
    return place | {"text": _plain(text), "showarrow": False, "font": {"size": 11, "color": INK}}


def _plain(text: str) -> str:
    return escape(text, quote=False)  # Plotly reads tags
