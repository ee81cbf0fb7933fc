"""One square map of spots: how positions become dots or pixels."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import holoviews as hv
import numpy as np
from matplotlib.path import Path
from scipy.ndimage import distance_transform_edt

from stkit._core.points import nearest
from stkit.pl._colors import GREY, Paint, rgba
from stkit.pl._hooks import Hover, Raster, Window
from stkit.pl._style import finish, sample, style

MAX_DOTS = 20_000  # more are rasterised
TOOLS = ["pan", "wheel_zoom", "reset", "save"]


@dataclass(frozen=True)
class Frame:
    """Puts tissue in the middle of a square, with y running down as in its image, in micrometres if known."""

    middle: np.ndarray
    factor: float
    reach: float  # half the side of the square
    to_scale: bool

    @classmethod
    def around(cls, xy: np.ndarray, um_per_unit: float = np.nan) -> "Frame":
        """The frame that holds `xy`. Without units, it reaches to 1."""
        low, high = np.array([(axis.min(), axis.max()) for axis in xy.T]).T
        half, known = 0.54 * float((high - low).max()) or 1.0, bool(np.isfinite(um_per_unit))
        factor = um_per_unit if known else 1 / half
        return cls((low + high) / 2, factor, half * factor, known)

    def __call__(self, xy: np.ndarray) -> np.ndarray:
        return ((xy - self.middle) * [self.factor, -self.factor]).astype(np.float32)

    def invert(self, drawn: Any) -> np.ndarray:
        """The positions that are drawn at these points of the square."""
        return np.asarray(drawn, float) / [self.factor, -self.factor] + self.middle

    @property
    def window(self) -> Window:
        """The ranges of x and y."""
        return (-self.reach, self.reach), (-self.reach, self.reach)

    @property
    def axes(self) -> list[tuple[str, str]]:
        """Names and labels for x and y. HoloViews zooms axes with one label together."""
        return [(axis, f"{axis} within {self.reach}") for axis in "xy"]

    def image(self, raster: Raster, side: int, alpha: float = 1) -> hv.RGB:
        """The square as a layer of `side` × `side` pixels."""
        image = hv.RGB(raster.draw(self.window, side), self.axes, list("RGBA"), bounds=self.reach)
        return style(image, alpha=alpha, hooks=[raster], default_tools=TOOLS)


class Spots:
    """Positions that are already in `frame`, as discs that just touch, times `scale`."""

    def __init__(self, xy: np.ndarray, frame: Frame, size: int, scale: float = 1) -> None:
        offsets = abs(xy[:, 0] - np.median(xy[:, 0]))  # a strip down the middle is enough to find the spacing
        strip = xy[np.argpartition(offsets, min(len(xy), MAX_DOTS) - 1)[:MAX_DOTS]]
        gap = np.median(nearest(strip, strip[sample(len(strip), 200)], 5)[0][:, 1:]) if len(xy) > 1 else 0
        least = frame.reach / 200 if len(xy) <= MAX_DOTS else 0  # a raster shows even the smallest
        self.xy, self.frame, self.radius = xy, frame, scale * max(0.52 * float(gap), least)
        self.size, self.side = size, round(1.4 * size)  # of the map and of its rasters, in pixels

    def draw(self, values: Any, title: str) -> hv.Element:
        """A map of one value for each spot, with its own key."""
        colours = fit_limits(values if isinstance(values, Paint) else Paint.of(values), [(self, slice(None))])
        return square([self.layer(colours)], title, self.frame, self.size, key=colours.key)

    def inside(self, corners: Any) -> np.ndarray:
        """Whether each spot lies inside a polygon that was drawn on the map."""
        return Path(corners).contains_points(self.xy)

    def layer(self, paint: Paint, *, alpha: float = 1) -> hv.Element:
        """Dots, or a raster if there are many. Grey spots lie under the others."""
        order = np.argsort(~np.isnan(paint.values), kind="stable")
        xy, paint = self.xy[order], paint[order]
        if len(xy) > MAX_DOTS:
            raster = Raster(lru_cache(1)(partial(_rasterise, xy, paint, self.radius)))
            return self.frame.image(raster, self.side, alpha)
        columns = {"x": xy[:, 0], "y": xy[:, 1], "value": paint.values}
        dots = hv.Points(columns, self.frame.axes, "value", datatype=["dictionary"])
        look: dict[str, Any] = {"cmap": paint.shades, "clim": paint.limits, "clipping_colors": {"NaN": GREY}}
        look |= {"radius": self.radius, "line_color": None, "alpha": alpha}
        hover = Hover(list(paint.colors or ()), paint.missing)
        return style(dots, color="value", show_legend=False, default_tools=TOOLS, hooks=[hover], **look)


def fit_limits(paint: Paint, parts: Iterable[tuple[Spots, Any]]) -> Paint:
    """Fit the colour scale to the pixels of the rasterised parts, each some spots and their rows of `paint`.

    Means of shallow bins lie far under single bins' values, and would all be dark on those bins' scale.
    """
    pixels = [
        _pixels(spots.xy, paint[rows], spots.frame.window, spots.side)[0]
        for spots, rows in parts
        if paint.fitted and len(spots.xy) > MAX_DOTS
    ]
    return replace(paint, limits=Paint.of(np.ravel(pixels)).limits) if pixels else paint


def _pixels(xy: np.ndarray, paint: Paint, window: Window, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's mean of its spots' numbers, or its last spot's category, and whether it has no spot."""
    # A first map of 500,000 spots takes 0.2 s, and 2.7 s with HoloViews's `rasterize`, which compiles datashader.
    (left, right), (_, top) = window
    density = side / (right - left)
    column, row = (xy[:, 0] - left) * density, (top - xy[:, 1]) * density
    inside = (column >= 0) & (column < side) & (row >= 0) & (row < side)
    cells, values = row[inside].astype(int) * side + column[inside].astype(int), paint.values[inside]
    pixels = np.full(side**2, np.nan)
    pixels[cells] = values
    if paint.colors is None:
        known = ~np.isnan(values)
        sums, counts = (np.bincount(cells[known], weights, side**2) for weights in (values[known], None))
        np.divide(sums, counts, out=pixels, where=counts > 0)
    return pixels.reshape(side, side), np.bincount(cells, minlength=side**2).reshape(side, side) == 0


def _rasterise(xy: np.ndarray, paint: Paint, radius: float, window: Window, side: int) -> np.ndarray:
    """The pixels in colour, with each spot grown to its radius."""
    pixels, empty = _pixels(xy, paint, window, side)
    if empty.all():
        return np.zeros((side, side, 4), np.uint8)
    distance, closest = distance_transform_edt(empty, return_indices=True)
    image = rgba(pixels[*closest], paint.shades, paint.limits)
    image[distance > radius * side / np.ptp(window[0]) + 0.6] = 0  # a spot may lie anywhere in its own pixel
    return image


def square(layers: list[Any], title: str, frame: Frame, size: int, **options: Any) -> Any:
    """Layers over each other at equal scales, with a scale bar where the units are known."""
    figure = hv.Overlay(layers) if len(layers) > 1 else layers[0]
    look: dict[str, Any] = dict(zip(["xlim", "ylim"], frame.window, strict=True))
    look |= {"xaxis": None, "yaxis": None, "shared_axes": True, "scale_bar": frame.to_scale}
    look |= {"default_tools": TOOLS, "active_tools": ["pan"]}
    return finish(figure, title, (size, size), **look | options)
