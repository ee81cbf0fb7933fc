"""Figures as PDF, SVG and PNG.

No figure is described twice: its layers and options are read from the HoloViews or Plotly object, and drawn
by matplotlib at the same sizes.
"""

from html import unescape
from io import BytesIO
from pathlib import Path
from threading import Lock
from typing import Any

import holoviews as hv
import matplotlib.style
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import ListedColormap, Normalize, to_rgb, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from stkit.errors import InputError
from stkit.io._atomic import atomic
from stkit.pl._colors import DOMAINS, INK, RAMP, Key, rgba
from stkit.pl._hooks import Guides, Raster, color_scale, hook_of, options_of, square_window
from stkit.pl._style import grid, layers_of, panels_of, round_length

_PIXELS_PER_INCH = 120  # of the screen's sizes, so that its 11-pixel text is about 7 points
_POINT = 72 / _PIXELS_PER_INCH
_STACK_INCHES = 6.5, 4.2
_VECTOR_DOTS = 6000  # a layer with more is rasterised
_METADATA = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
_STYLE = {
    "pdf.fonttype": 42,  # text stays text
    "svg.fonttype": "none",
    "svg.hashsalt": "stkit",
    "text.parse_math": False,
    "font.sans-serif": ["Arial", "Helvetica", "Liberation Sans", "DejaVu Sans"],
    "font.size": 7,
    "axes.titlesize": 8,
    "axes.titlelocation": "left",
    "axes.titlepad": 4,
    "axes.linewidth": 0.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.major.width": 0.5,
    "ytick.major.width": 0.5,
}
_STYLE_LOCK = Lock()  # matplotlib's style is shared by all threads


def save(figure: Any, path: str | Path, *, dpi: int = 300) -> None:
    """Write any figure of `stkit.pl` as PDF, SVG or PNG, by the ending of `path`. No browser is needed.

    Text stays text. Images and large slices are rasterised, at `dpi` pixels an inch.
    """
    content = to_bytes(figure, Path(path).suffix, dpi=dpi)
    with atomic(path) as temporary:
        temporary.write_bytes(content)


def to_bytes(figure: Any, kind: str = "pdf", *, dpi: int = 300) -> bytes:
    """The file that `save` would write. `kind` is "pdf", "svg" or "png"."""
    kind, stream = kind.lower().removeprefix("."), BytesIO()
    if kind not in _METADATA:
        raise InputError(f"Cannot save a figure as {kind!r}. End the file's name in .pdf, .svg or .png.")
    fonts = {"font.family": [*matplotlib.rcParams["font.family"], "DejaVu Sans"]}  # the last has more symbols
    with _STYLE_LOCK, matplotlib.style.context(["default", _STYLE, fonts]):
        _draw(figure, dpi).savefig(stream, format=kind, dpi=dpi, metadata=_METADATA[kind])
    return stream.getvalue()


def _draw(figure: Any, dpi: int) -> Figure:
    # Until `_arrange`, all panels lie in the corner of this page, so they are sized in inches and measured in points.
    page = Figure(figsize=(1, 1), dpi=72)
    figure = grid(figure, len(figure)) if isinstance(figure, list) else figure
    if getattr(getattr(figure, "layout", None), "meta", None) == "stkit stack":
        _arrange(page, [_stack(page, figure)], 1)
    elif isinstance(figure, hv.core.Dimensioned):
        panels, columns = panels_of(figure)
        _arrange(page, [_panel(page, panel, dpi) for panel in panels], columns)
    else:
        raise InputError(f"Cannot save a {type(figure).__name__}. Give one figure, or several in `pl.grid`.")
    return page


def _arrange(page: Figure, panels: list[Any], columns: int) -> None:
    """Set panels in a grid with their frames in line, and fit the page to them."""
    rows = -(-len(panels) // columns)
    before, after = np.zeros((2, rows, columns, 2))  # from each frame's corner to the edges of its labels
    for number, axes in enumerate(panels):
        box, cell = axes.get_tightbbox(), divmod(number, columns)
        before[cell], after[cell] = 5 - box.min, 5 + box.max
    widths = before[..., 0].max(0) + after[..., 0].max(0)
    heights = before[..., 1].max(1) + after[..., 1].max(1)
    lefts = widths.cumsum() - after[..., 0].max(0)
    bottoms = heights.sum() - heights.cumsum() + before[..., 1].max(1)
    size, frames = np.array([widths.sum(), heights.sum()]), [axes.bbox.size for axes in panels]
    page.set_size_inches(size / 72)
    for number, (axes, frame) in enumerate(zip(panels, frames, strict=True)):
        row, column = divmod(number, columns)
        axes.set_position((lefts[column] / size[0], bottoms[row] / size[1], *(frame / size)))


def _panel(page: Figure, panel: Any, dpi: int) -> Any:
    if isinstance(panel, hv.Empty):
        return page.add_axes((0, 0, 0.01, 0.01), frame_on=False, xticks=[], yticks=[])
    layers = [layer for layer in layers_of(panel) if not isinstance(layer, hv.Dataset) or len(layer)]
    # A user's overlay has no guides of its own, but one of its layers may.
    framed = next((part for part in (panel, *layers) if hook_of(part, Guides)), panel)
    look = options_of(framed) | options_of(panel)
    width, height = (look.get(side, 300) / _PIXELS_PER_INCH for side in ("frame_width", "frame_height"))
    axes: Any = page.add_axes((0, 0, width, height))
    axes.set_title(look.get("title", "").replace("{{", "{").replace("}}", "}"))
    for name, axis, spine in (("x", axes.xaxis, "bottom"), ("y", axes.yaxis, "left")):
        if f"{name}ticks" in look:
            rotation = look.get(f"{name}rotation", 0)
            turn = {"rotation": rotation, "ha": "right", "va": "center", "rotation_mode": "anchor"}
            axis.set_ticks(*zip(*look[f"{name}ticks"], strict=True), **(turn if rotation else {}))
        axis.set_label_text(look.get(f"{name}label", ""))
        for part in (axis, axes.spines[spine]):
            part.set_visible(look.get(f"{name}axis", True) is not None)
    axes.set(**{name: look[name] for name in ("xlim", "ylim") if name in look})
    for depth, layer in enumerate(layers):
        _layer(axes, layer, {"zorder": depth / 10, "alpha": options_of(layer).get("alpha")}, dpi)
    axes.autoscale_view()
    if guides := hook_of(framed, Guides):
        _key(axes, guides.key, *guides.ramp(panel))
        if guides.scale_bar:
            _scale_bar(axes)
    return axes


def _layer(axes: Any, layer: Any, common: dict[str, Any], dpi: int) -> None:
    look = options_of(layer)

    def option(name: str, default: Any) -> Any:
        """An option's value, or the column that it names."""
        given = look.get(name, default)
        named = isinstance(given, str) and given in layer.vdims
        return layer.dimension_values(given, expanded=not isinstance(layer, hv.Polygons)) if named else given

    color, width = option("color", DOMAINS[0]), option("line_width", 2) * _POINT
    if (scale := color_scale(layer)) and not isinstance(color, str):
        color = rgba(color, *scale) / 255
    if raster := hook_of(layer, Raster):
        window = square_window([axes.get_xlim(), axes.get_ylim()])
        pixels = raster.draw(window, round(axes.bbox.width / 72 * dpi))
        axes.imshow(pixels, extent=(*window[0], *window[1]), aspect="auto", interpolation="none", **common)
    elif isinstance(layer, hv.Points | hv.Scatter):
        points_per_unit = axes.bbox.width / np.ptp(axes.get_xlim())
        diameter = 2 * look["radius"] * points_per_unit if "radius" in look else option("size", 5) * _POINT
        rim = {"edgecolors": look["line_color"], "linewidths": 0.5} if look.get("line_color") else {"lw": 0}
        x, y = layer.array([0, 1]).T
        axes.scatter(x, y, diameter**2, color, rasterized=len(layer) > _VECTOR_DOTS, **rim, **common)
    elif isinstance(layer, hv.Curve):
        axes.plot(*layer.array([0, 1]).T, color=color, linewidth=width, **common)
    elif isinstance(layer, hv.Rectangles):
        corners = layer.array([0, 1, 2, 3])[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
        axes.add_collection(PolyCollection(corners, facecolors=color, linewidths=0, **common))
    elif isinstance(layer, hv.Segments):
        ends = layer.array([0, 1, 2, 3]).reshape(-1, 2, 2)
        axes.add_collection(LineCollection(ends, colors=color, linewidths=width, **common))
    elif isinstance(layer, hv.Polygons):
        outlines = layer.split(datatype="array", dimensions=layer.kdims)
        axes.add_collection(PolyCollection(outlines, facecolors=color, linewidths=0, **common))
    elif isinstance(layer, hv.Labels):
        align = {"ha": look.get("text_align", "center"), "va": "center", "rotation": look.get("angle", 0)}
        for x, y, text in zip(*map(layer.dimension_values, range(3)), strict=True):
            axes.text(x, y, text, **align)
    else:
        raise InputError(f"Cannot save a layer of type {type(layer).__name__}. Use holoviews.save for it.")


def _key(axes: Any, key: Key, shades: list[str], limits: Any) -> None:
    """The colour bar and the legend, to the right of the frame."""
    (width, height), left = axes.bbox.size, 1.0
    if key.limits:
        tall = min(1, 130 / height)
        place = axes.inset_axes((1 + 5 / width, 1 - tall, 5 / width, tall))
        scale = ScalarMappable(Normalize(*limits), ListedColormap(shades))
        axes.figure.colorbar(scale, place, label=key.title).outline.set_visible(False)
        left = place.get_tightbbox().x1 / width
    if key.entries:
        swatches = [Line2D([], [], marker="o", ms=5, ls="", color=shade) for shade in key.entries.values()]
        axes.legend(
            swatches,
            key.entries,
            title=None if key.limits else key.title or None,
            ncols=-(-len(swatches) // max(int(height / 9.5) - 1, 8)),
            loc="upper left",
            bbox_to_anchor=(left, 1),
            alignment="left",
            frameon=False,
            borderaxespad=0,
            labelspacing=0.3,
            handletextpad=0.1,
            columnspacing=0.5,
        )


def _scale_bar(axes: Any) -> None:
    """A scale bar under the frame, where it hides no tissue."""
    span, drop = np.ptp(axes.get_xlim()), -5 / axes.bbox.height
    length, words = round_length(span / 3)
    place: dict[str, Any] = {"transform": axes.transAxes, "clip_on": False, "color": INK}
    axes.plot([0.04, 0.04 + length / span], [drop] * 2, linewidth=1.5, solid_capstyle="butt", **place)
    axes.text(0.06 + length / span, drop, words, va="center", **place)


def _stack(page: Figure, figure: Any) -> Any:
    """Plotly's traces as its camera sees them, with the farthest drawn first."""
    scene = figure.layout.scene
    axes: Any = page.add_axes((0, 0, 1, 1))
    eye = np.array([scene.camera.eye[axis] for axis in "xyz"], float)
    right = np.cross([0, 0, 1], eye)
    view = np.array([right, np.cross(eye, right), eye])
    view /= np.linalg.norm(view, axis=1, keepdims=True)

    def seen(part: Any) -> np.ndarray:
        return np.column_stack([part[axis] for axis in "xyz"]) @ view.T

    entries, limits, title = {}, None, figure.layout.legend.title.text
    spots, colors, meshes = [], [], []
    for trace in figure.data:
        if trace.type == "mesh3d":
            meshes.append((seen(trace)[np.c_[trace.i, trace.j, trace.k]], trace.color))
        elif trace.mode == "lines":
            axes.plot(*seen(trace)[:, :2].T, color=INK, linewidth=1.5, solid_capstyle="butt")
        elif isinstance((marker := trace.marker).color, str):
            entries[unescape(trace.name)] = marker.color
            spots.append(seen(trace))
            colors.append(to_rgba_array(marker.color, marker.opacity).repeat(len(trace.x), axis=0))
        else:
            limits, title = (marker.cmin, marker.cmax), marker.colorbar.title.text
            spots.append(seen(trace))
            colors.append(rgba(np.asarray(marker.color), RAMP, limits) / 255)
    x, y, depth = np.vstack(spots).T
    order, area = np.argsort(depth), (marker.size * _POINT) ** 2
    axes.scatter(x[order], y[order], area, np.vstack(colors)[order], linewidths=0, rasterized=True)
    if meshes:
        axes.add_collection(_solids(meshes))
    for note in scene.annotations:
        align = {"ha": note.xanchor or "center", "va": note.yanchor or "center", "annotation_clip": False}
        offset = (note.xshift or 0) * _POINT, -2 * (note.yanchor == "top")
        axes.annotate(unescape(note.text), seen(note)[0, :2], offset, textcoords="offset points", **align)
    axes.margins(0.03)
    spans = np.ptp([axes.get_xlim(), axes.get_ylim()], axis=1)
    axes.set_position((0, 0, *(spans / (spans / _STACK_INCHES).max())))
    axes.set_title(unescape(figure.layout.title.text or ""), fontsize=7)
    axes.set_axis_off()
    _key(axes, Key(entries, limits, unescape(title or "")), RAMP, limits)
    return axes


def _solids(meshes: list[tuple[np.ndarray, str]]) -> PolyCollection:
    """Triangles in the camera's coordinates, lit from its upper left."""
    faces = np.vstack([triangles for triangles, _ in meshes])
    colors = np.repeat([to_rgb(color) for _, color in meshes], [len(own) for own, _ in meshes], axis=0)
    normals = np.cross(faces[:, 1] - faces[:, 0], faces[:, 2] - faces[:, 0])
    light = np.abs(normals @ [-0.4, 0.5, 0.77]) / (np.linalg.norm(normals, axis=1) + 1e-20)
    order = np.argsort(faces[..., 2].sum(axis=1))
    shades = colors * (0.5 + 0.5 * light[:, None])
    return PolyCollection(list(faces[order, :, :2]), color=shades[order], linewidths=0.1, rasterized=True)
