"""The rotatable 3D stack, drawn by Plotly since Bokeh has no third axis."""

from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
import plotly.graph_objects as go
from anndata import AnnData

from stkit import _access, keys
from stkit.errors import InputError
from stkit.pl._dots import NO_VALUE, paint
from stkit.pl._style import GREY, INK, sample, shorten


def stack(
    adata: AnnData,
    color: Any = keys.SLICE,
    *,
    slices: Sequence[str] | None = None,
    aligned: bool = True,
    spacing: float | None = None,
    max_spots: int = 15_000,
    height: int = 560,
) -> go.Figure:
    """Slices stacked in 3D. The caption says when spots are sampled or heights are not true.

    Parameters
    ----------
    color
        A column of `obs`, a gene, or one value for each spot.
    aligned
        If false, each slice is drawn as it was mounted, centred on its place in the stack.
    spacing
        Spread the slices evenly over this share of the tissue's width; 0.75 by default. With 0, use true heights.
    """
    if keys.SPATIAL_3D not in adata.obsm:
        raise InputError("The slices have not been stacked. Run stkit.tl.stack first.")
    rows, record = _access.slice_rows(adata), adata.uns.get(keys.UNS, {}).get("stack", {})
    stacked, given = np.asarray(adata.obsm[keys.SPATIAL_3D]), np.asarray(adata.obsm[keys.SPATIAL])[:, :2]
    names = list(rows if slices is None else slices)
    total = sum(len(_access.lookup(rows, name, "The list of slices")) for name in names)
    if not total:
        raise InputError("No slice is selected. Choose at least one.")
    levels = np.unique([stacked[own[0], 2] for own in rows.values()])
    width = np.ptp(stacked[next(iter(rows.values())), :2], axis=0).max() or 1.0
    true_heights = spacing == 0 and bool(record.get("to_scale"))
    places, chosen = [], []
    for name in names:
        own = rows[name][sample(len(rows[name]), max(max_spots * len(rows[name]) // total, 1))]
        xyz = stacked[own].astype(float)
        if not aligned:
            mounted, middle = given[own] - given[own].mean(axis=0), xyz[:, :2].mean(axis=0)
            xyz[:, :2] = middle + mounted * np.linalg.norm(xyz[:, :2] - middle) / (
                np.linalg.norm(mounted) or 1
            )
        if not true_heights:
            xyz[:, 2] = (
                np.searchsorted(levels, xyz[0, 2])
                / max(len(levels) - 1, 1)
                * width
                * (0.75 if spacing is None else spacing)
            )
        places.append(xyz * [1, -1, 1])
        chosen.append(own)
    xyz, colours = np.vstack(places), paint(adata, color)[np.concatenate(chosen)]
    xyz = (xyz - xyz.mean(axis=0)).astype(np.float32)

    def trace(part: Any, name: str, **marker: Any) -> dict[str, Any]:
        size = float(np.clip(170 / np.sqrt(len(xyz) / len(names)), 2, 7))
        look = {
            "type": "scatter3d",
            "mode": "markers",
            "hoverinfo": "name",
            "marker": marker | {"size": size},
        }
        return (
            dict(zip("xyz", xyz[part].T, strict=True)) | look | {"name": escape(shorten(name), quote=False)}
        )

    if colours.colors is None:
        low, high = colours.limits
        bar = {"thickness": 10, "len": 0.6, "outlinewidth": 0}
        traces = [
            trace(
                slice(None), "", color=colours.values, colorscale="Viridis", cmin=low, cmax=high, colorbar=bar
            )
        ]
    else:
        groups = [*enumerate(colours.colors.items()), (-1, (NO_VALUE, GREY))]
        traces = [
            trace(part, name, color=shade)
            for n, (name, shade) in groups
            if (part := colours.values == n).any()
        ]
    notes = [f"A sample of {len(xyz):,} of {total:,} spots." if len(xyz) < total else f"All {total:,} spots."]
    notes.append(
        "Heights are to scale." if true_heights else "Slices are spread evenly: heights are not to scale."
    )
    extent = np.maximum(np.ptp(xyz, axis=0), 0.01 * width)
    scene = {
        f"{axis}axis": {"visible": False, "range": [low - 0.01 * size, low + 1.01 * size]}
        for axis, low, size in zip("xyz", xyz.min(axis=0), extent, strict=True)
    }
    scene |= {
        "aspectmode": "manual",
        "aspectratio": dict(zip("xyz", 1.5 * extent / extent.max(), strict=True)),
    }
    layout = {
        "scene": scene | {"camera": {"eye": {"x": 0.3, "y": -1.7, "z": 0.95}, "center": {"z": -0.12}}},
        "title": {"text": " ".join(notes), "font": {"size": 12, "color": INK}, "x": 0.01, "y": 0.98},
        "legend": {"itemsizing": "constant", "y": 0.9},
        "margin": {"l": 0, "r": 0, "t": 24, "b": 0},
    }
    return go.Figure(traces, layout | {"height": height, "template": "none", "uirevision": "keep the camera"})
