"""What a figure has that HoloViews has no option for: its key and scale bar, names on hover, and finer rasters.

Each rides on its element as a HoloViews hook, where Bokeh and print find it too.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import holoviews as hv
import numpy as np
from bokeh.core.properties import field, value
from holoviews.plotting.util import process_cmap

from stkit.pl._colors import GREY, INK, RAMP, Colors, Key
from stkit.pl._models import Model, build

Window = tuple[tuple[float, float], tuple[float, float]]  # the ranges of x and y

OUTLINE = "#e4e7eb"
TITLE = {"text_font_size": "12px", "text_color": INK}
AXIS = {"axis_line_color": GREY, "major_tick_line_color": GREY, "minor_tick_line_color": None}
AXIS |= {"axis_label_text_font_style": "normal", "axis_label_text_font_size": "12px"}


def options_of(figure: Any) -> dict[str, Any]:
    """The Bokeh options that were set on a panel or a layer."""
    return figure.opts.get(backend="bokeh", defaults=False).kwargs


def hook_of(figure: Any, kind: type) -> Any:
    """A panel's or layer's hook of this class, or None."""
    return next((hook for hook in options_of(figure).get("hooks", []) if isinstance(hook, kind)), None)


def color_scale(layer: Any) -> tuple[list[str], tuple[float, float]] | None:
    """The colours and limits of a layer that maps numbers to colours, as its options now stand."""
    look = options_of(layer)
    return (process_cmap(look["cmap"]), look["clim"]) if "clim" in look else None


def square_window(ranges: Any) -> Window:
    """The square that holds these ranges of x and y."""
    (x, y), half = np.mean(ranges, axis=1).tolist(), float(np.ptp(ranges, axis=1).max()) / 2
    return (x - half, x + half), (y - half, y + half)


def shorten(names: Iterable[Any], most: int = 26) -> list[str]:
    """Names cut to fit a legend or an axis, as far as they stay distinct."""

    def cut(text: str) -> str:
        return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"

    whole = [str(name) for name in names]
    shared = next((n for n, letters in enumerate(zip(*whole, strict=False)) if len(set(letters)) > 1), 0)
    for short in ([cut(name) for name in whole], [cut("…" + name[shared:]) for name in whole]):
        if len(set(short)) == len(set(whole)):
            return short
    return whole


@dataclass(frozen=True)
class Raster:
    """Draws a window as a square of RGBA pixels, with a given side."""

    draw: Callable[[Window, int], np.ndarray]

    def __call__(self, _plot: Any, _element: Any) -> None:
        """HoloViews draws the pixels that the layer holds."""


@dataclass(frozen=True)
class Hover:
    """Names the value under the pointer. Categories travel as places in `names`, which are quicker to draw."""

    names: list[str]
    missing: str

    def tool(self, renderer: Any) -> Model:
        code = "return isNaN(value) ? missing : names.length ? names[value] : value.toPrecision(3)"
        namer = Model("CustomJSHover", code=code, args={"names": self.names, "missing": self.missing})
        text = {"tooltips": [("", "@color{name}")], "formatters": {"@color": namer}}
        return Model("HoverTool", renderers=[renderer], visible=False, **text)

    def __call__(self, plot: Any, _element: Any) -> None:
        earlier, plot.handles["names"] = plot.handles.get("names"), self.tool(plot.handles["glyph_renderer"])
        tool = build(plot.handles["names"], earlier)
        if not earlier:
            plot.state.add_tools(tool)


@dataclass(frozen=True)
class Guides:
    """A panel's key and scale bar."""

    key: Key
    scale_bar: bool

    def ramp(self, panel: Any) -> tuple[list[str], Any]:
        """The colour bar's colours and limits, which follow a user's `cmap` and `clim`."""
        return next(filter(None, panel.traverse(color_scale, [hv.Points])), (RAMP, self.key.limits or (0, 1)))

    def models(self, panel: Any, x_range: Any, height: int, both: bool = False) -> dict[str, list[Model]]:
        """What to add to each list of a Bokeh plot. With `both`, the unused half of a key is there, but hidden."""
        parts: dict[str, list[Model]] = {"renderers": [], "right": [], "center": []}
        if self.key.limits or (both and self.key.entries):
            parts["right"].append(_color_bar(self.key, *self.ramp(panel)))
        if self.key.entries or (both and self.key.limits):
            swatches, legend = _legend(self.key.entries, max(height // 19, 1))
            parts["renderers"].append(swatches)
            parts["right"].append(legend)
        if self.scale_bar:
            place = {"location": "bottom_left", "bar_length": 0.2, "margin": 2, "padding": 2}
            look = {"label_text_font_size": "10px", "border_line_color": None, "background_fill_alpha": 0.6}
            parts["center"].append(Model("ScaleBar", range=x_range, unit="µm", **place, **look))
        return parts

    def __call__(self, plot: Any, panel: Any) -> None:
        figure = plot.state
        # Bokeh warns of HoloViews's sizing mode when only the frame has a size.
        figure.update(sizing_mode=None, output_backend="canvas", outline_line_color=OUTLINE)
        figure.toolbar.logo = None
        figure.title.update(**TITLE)
        for axis in figure.axis:
            axis.update(**AXIS)
        earlier, added = plot.handles.get("guides", ({}, {}))
        described = self.models(panel, figure.x_range, figure.frame_height)
        plot.handles["guides"] = described, (built := build(described, earlier))
        for place, parts in built.items():
            others = [part for part in getattr(figure, place) if part not in added.get(place, ())]
            setattr(figure, place, others + parts)
        for key in described["right"]:  # HoloViews empties and hides legends at each update
            key.built.update(**key.given)


def color_mapper(shades: list[str], limits: tuple[float, float]) -> Model:
    """Spreads `shades` evenly between `limits`, with grey for NaN."""
    return Model("LinearColorMapper", palette=shades, low=limits[0], high=limits[1], nan_color=GREY)


def _color_bar(key: Key, shades: list[str], limits: tuple[float, float]) -> Model:
    look = {"width": 9, "padding": 4, "major_label_text_font_size": "10px", "visible": bool(key.limits)}
    look |= {"title": key.title or None, "title_text_font_size": "10px", "title_text_font_style": "normal"}
    return Model("ColorBar", color_mapper=color_mapper(shades, limits), **look)


def _legend(entries: Colors, rows: int) -> tuple[Model, Model]:
    """Dots that lie nowhere, and a legend that takes its swatches from them."""
    shown = list(entries)[: (3 if max(map(len, entries), default=0) < 7 else 2) * rows]
    # Always as many swatches: Bokeh may paint a longer legend before its swatches arrive, and then stops.
    shades = [entries[name] for name in shown] + [GREY] * (3 * rows - len(shown))
    source = Model("ColumnDataSource", data={"x": np.full(len(shades), np.nan), "shade": shades})
    dots = Model("Scatter", x=field("x"), y=field("x"), size=11, fill_color=field("shade"), line_color=None)
    swatches = Model("GlyphRenderer", name="swatches", data_source=source, glyph=dots)
    items = [
        Model("LegendItem", name=shades[place], label=value(name), renderers=[swatches], index=place)
        for place, name in enumerate(shorten(shown, 26 if len(shown) <= rows else 18))
    ]
    title = f"{len(shown)} of {len(entries)}" if len(shown) < len(entries) else None
    look = {"location": "top", "border_line_color": None, "label_text_font_size": "11px"}
    sizes = {"label_height": 16, "glyph_height": 16, "spacing": 2, "padding": 0, "margin": 4}
    content = {"items": items, "nrows": min(rows, len(shown)) or 1, "title": title, "visible": bool(items)}
    return swatches, Model("Legend", **content, **look, **sizes)
