"""One square map of spots: how values become colours, and positions become dots or pixels."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import holoviews as hv
import numpy as np
import pandas as pd
from anndata import AnnData
from bokeh.models.annotations.legends import ScaleBar

from stkit import _access, pp
from stkit._core.points import nearest
from stkit.errors import InputError
from stkit.pl._style import GREY, RAMP, Colors, colors_of, finish, palette, sample, style

MAX_DOTS = 20_000  # more are rasterised
MAX_OVERLAID = 150_000  # a small panel's pixels could show no more
NO_VALUE = "(none)"
_TOOLS = ["pan", "wheel_zoom", "reset", "save"]


@dataclass(frozen=True)
class Paint:
    """Each spot's value, and its colour scale: numbers within `limits`, or places in `colors` (−1: none)."""

    values: np.ndarray
    colors: Colors | None = None
    limits: tuple[float, float] = (0, 1)

    @classmethod
    def of(cls, values: Any, colors: Colors | None = None) -> "Paint":
        """Paint numbers along a ramp, and anything else as categories."""
        column = pd.Series(values)
        if colors is None and column.dtype.kind in "fiu":
            numbers = column.to_numpy(np.float32, na_value=np.nan)
            some = numbers[:: 1 + len(numbers) // 50_000]
            some = some[np.isfinite(some)] if np.isfinite(some).any() else np.zeros(1)
            low, *highs = np.quantile(some, [0.005, 0.995, 1]).tolist()  # outliers would flatten the rest
            return cls(numbers, None, (low, next(high for high in [*highs, low + 1] if high > low)))
        groups = pd.Categorical(column)
        colors = colors or colors_of(groups.categories)
        places = pd.Index(list(colors)).get_indexer(groups.categories.astype(str))
        return cls(np.append(places, -1).astype(np.int32)[groups.codes], colors)

    @classmethod
    def plain(cls, count: int, name: str, color: str) -> "Paint":
        """One colour for all."""
        return cls(np.zeros(count, np.int32), {name: color})

    def __getitem__(self, rows: Any) -> "Paint":
        return Paint(self.values[rows], self.colors, self.limits)

    @property
    def legend(self) -> Colors | None:
        """The names and colours that occur, if these are categories."""
        if self.colors is None:
            return None
        entries = [(NO_VALUE, GREY), *self.colors.items()]
        used = np.flatnonzero(np.bincount(self.values + 1))
        return dict(entries[n] for n in sorted(used, key=lambda n: n == 0))


def logged(adata: AnnData) -> Any:
    """log1p counts per 10,000, by columns. Values that are not counts stay as they are."""
    try:
        return pp.log_normalize(pp.counts(adata)).tocsc()
    except InputError:
        return _access.matrix(adata).tocsc()


def paint(adata: AnnData, color: Any) -> Paint:
    """Colours from a column of `obs`, a gene, or one value for each spot."""
    if isinstance(color, Paint):
        return color
    if color is None:
        return Paint.plain(adata.n_obs, "spots", "#7b8794")
    if not isinstance(color, str):
        if np.shape(color) != (adata.n_obs,):
            raise InputError(f"`color` must be a name, or one value for each of the {adata.n_obs} spots.")
        return Paint.of(color)
    if color in adata.obs:
        column = adata.obs[color]
        if color.endswith("confidence"):
            return Paint(column.to_numpy(np.float32))
        return Paint.of(column, None if column.dtype.kind in "fiu" else palette(adata, color))
    names = dict.fromkeys(adata.obs) | {gene: n for n, gene in enumerate(adata.var_names)}
    gene = _access.lookup(names, color, "The list of genes and columns")
    return Paint.of(logged(adata)[:, [gene]].toarray().ravel())


@dataclass(frozen=True)
class Frame:
    """Puts tissue in the middle of a square, with y running down as in its image, in micrometres if known."""

    middle: np.ndarray
    factor: float
    reach: float  # half the side of the square
    to_scale: bool

    @classmethod
    def around(cls, xy: np.ndarray, um_per_unit: float = np.nan, *, reach: float = 1.0) -> "Frame":
        """The frame that holds `xy`. Without units, it is stretched to `reach`."""
        low, high = np.array([(axis.min(), axis.max()) for axis in xy.T]).T
        half, known = 0.54 * (high - low).max() or 1.0, bool(np.isfinite(um_per_unit))
        factor = um_per_unit if known else reach / half
        return cls((low + high) / 2, factor, half * factor, known)

    def __call__(self, xy: np.ndarray) -> np.ndarray:
        return ((xy - self.middle) * [self.factor, -self.factor]).astype(np.float32)


def dots(
    xy: np.ndarray,
    paint: Paint,
    *,
    alpha: float = 1,
    shrink: float = 1,
    bar: bool = False,
    window: Any = None,
) -> hv.Element:
    """Spots as discs that just touch, or as an image of the x and y ranges in `window` if there are many."""
    options: dict[str, Any] = {"alpha": alpha, "show_legend": False, "default_tools": _TOOLS}
    if paint.colors is None:
        bar_look = {"width": 9, "padding": 4, "major_label_text_font_size": "10px"}
        options |= {
            "cmap": RAMP,
            "clim": paint.limits,
            "colorbar": bar,
            "clabel": "",
            "colorbar_opts": bar_look,
        }
    if len(xy) > MAX_DOTS:
        if paint.colors is not None:
            options |= {"cmap": [GREY, *paint.colors.values()], "clim": (-1.5, len(paint.colors) - 0.5)}
        return style(_raster(xy, paint, window), **options)
    values = paint.values
    if paint.colors is not None:
        values = np.array([*paint.colors, NO_VALUE], object)[values]
        options["cmap"] = {NO_VALUE: GREY, **paint.colors}
    gap = np.median(nearest(xy, xy[sample(len(xy), 200)], 5)[0][:, 1:]) if len(xy) > 1 else 0
    radius = shrink * max(0.52 * gap, np.ptp(xy, axis=0).max() / 400 if len(xy) else 0) or 0.01
    points = hv.Points(
        {"x": xy[:, 0], "y": xy[:, 1], "value": values}, vdims="value", datatype=["dictionary"]
    )
    hover = {"tools": ["hover"], "hover_tooltips": "@value"}
    return style(points, color="value", line_color=None, radius=float(radius), **options, **hover)


def _raster(xy: np.ndarray, paint: Paint, window: Any) -> hv.Image:
    """Each pixel has the mean of its spots' numbers, or the category of one of them."""
    import datashader

    x, y = xy.T
    (left, right), (bottom, top) = window or ((x.min(), x.max() + 1e-6), (y.min(), y.max() + 1e-6))
    step = 1 + len(xy) // 20_000
    inside = step * np.sum(
        (left <= x[::step]) & (x[::step] <= right) & (bottom <= y[::step]) & (y[::step] <= top)
    )
    side = int(np.clip(np.sqrt(inside / 3), 80, 300))
    canvas = datashader.Canvas(side, side, (float(left), float(right)), (float(bottom), float(top)))
    table = pd.DataFrame({"x": x, "y": y, "value": paint.values.astype(np.float32)}, copy=False)
    pixels = canvas.points(table, "x", "y", (datashader.first if paint.colors else datashader.mean)("value"))
    return hv.Image(
        pixels.to_numpy()[::-1].astype(np.float32), bounds=(left, bottom, right, top), vdims="value"
    )


def square(layers: list[Any], title: str, frame: Frame, size: int, **options: Any) -> Any:
    """Layers over each other at equal scales, with a scale bar where the units are known."""
    labels = {axis: f"{axis} within {frame.reach}" for axis in "xy"}  # axes with one label zoom together
    layers = [layer.redim.label(**labels) for layer in layers]
    figure = hv.Overlay(layers) if len(layers) > 1 else layers[0]
    look: dict[str, Any] = dict.fromkeys(["xlim", "ylim"], (-frame.reach, frame.reach))
    look |= {
        "xaxis": None,
        "yaxis": None,
        "default_tools": _TOOLS,
        "active_tools": ["pan"],
        "shared_axes": True,
    }
    hooks = [partial(_scale_bar, to_scale=frame.to_scale)]
    return finish(figure, title, (size, size), hooks=hooks, **look | options)


def tile(xy: np.ndarray, values: Any, title: str, frame: Frame, size: int) -> hv.Element:
    """A map of positions that are already in `frame`, with its own legend or colour bar."""
    colours = values if isinstance(values, Paint) else Paint.of(values)
    return square([dots(xy, colours, bar=True)], title, frame, size, legend=colours.legend)


def _scale_bar(plot: Any, _element: Any, *, to_scale: bool) -> None:
    if to_scale and not any(isinstance(part, ScaleBar) for part in plot.state.center):
        bar = ScaleBar(range=plot.state.x_range, unit="µm", location="bottom_left", bar_length=0.2)
        bar.update(
            label_text_font_size="10px",
            border_line_color=None,
            background_fill_alpha=0.6,
            margin=2,
            padding=2,
        )
        plot.state.add_layout(bar)
