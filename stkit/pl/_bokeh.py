"""stkit's own figures in Bokeh, read from their layers and options as print reads them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import holoviews as hv
import numpy as np
from bokeh import events
from bokeh.core.properties import field

from stkit.errors import InputError
from stkit.pl import _hooks
from stkit.pl._hooks import Guides, Hover, Raster, Window, color_mapper, color_scale, hook_of, options_of
from stkit.pl._models import Model, build
from stkit.pl._style import is_unchanged, layers_of, panels_of

# Each element's glyph, and the properties that its dimensions fill
_GLYPHS = {
    hv.Points: ("Scatter", ["x", "y"]),
    hv.Scatter: ("Scatter", ["x", "y"]),
    hv.Curve: ("Line", ["x", "y"]),
    hv.Segments: ("Segment", ["x0", "y0", "x1", "y1"]),
    hv.Rectangles: ("Quad", ["left", "bottom", "right", "top"]),
    hv.Polygons: ("Patches", ["xs", "ys"]),
    hv.Labels: ("Text", ["x", "y", "text"]),
}
_SAME_IN_BOKEH = {"size", "radius", "line_width", "line_color", "text_align", "text_font_size", "text_color"}


class Scene:
    """A figure as descriptions of Bokeh models: `root` is the grid, and `plots` are its panels by number.

    `windows` holds what is in view on each set of panels that zoom together, under its entry of `links`.
    """

    def __init__(
        self, figure: Any, windows: dict[Any, Window] | None = None, lasso: bool = False, scroll: bool = False
    ) -> None:
        panels, columns = panels_of(figure)
        self.windows, self.ranges, self.links = windows or {}, dict[Any, list[Model]](), dict[int, Any]()
        self.linked = options_of(figure).get("shared_axes", False)
        self.tools = {kind: Model(kind) for kind in ("PanTool", "WheelZoomTool", "ResetTool")}
        if lasso:  # it only reports its corners
            self.tools["LassoSelectTool"] = Model("LassoSelectTool", renderers=[], continuous=False)
        self.active = {"active_drag": "LassoSelectTool" if lasso else "PanTool"}
        self.active |= {"active_scroll": "WheelZoomTool"} if scroll else {}

        self.plots = {n: self._plot(n, own) for n, own in enumerate(panels) if not isinstance(own, hv.Empty)}
        proxies = {kind: Model("ToolProxy", tools=[tool]) for kind, tool in self.tools.items() if self.links}
        toolbar = self._toolbar(proxies, [Model("SaveTool")])
        children = [(plot, *divmod(number, columns)) for number, plot in self.plots.items()]
        self.root = Model("GridPlot", children=children, toolbar=toolbar, toolbar_location="left")

    def _toolbar(self, tools: dict[str, Model], others: list[Model]) -> Model:
        active = {gesture: tools.get(kind) for gesture, kind in self.active.items()}
        return Model("Toolbar", tools=[*tools.values(), *others], logo=None, **active)

    def _plot(self, number: int, panel: Any) -> Model:
        look, link = options_of(panel), None
        ranges = [_range(look.get(f"{axis}lim")) for axis in "xy"]
        if is_map := "pan" in look.get("default_tools", ()):
            link = self.links[number] = look["xlim"], None if self.linked and look["shared_axes"] else number
            ranges = self.ranges.setdefault(link, ranges)
        renderers, hovers = [], []
        for layer in layers_of(panel):
            renderers.append(renderer := _renderer(layer, self.windows.get(link)))
            if hover := hook_of(layer, Hover):
                hovers.append(hover.tool(renderer))
            elif tooltips := options_of(layer).get("hover_tooltips"):
                hovers.append(Model("HoverTool", renderers=[renderer], tooltips=tooltips, visible=False))
        guides = hook_of(panel, Guides).models(panel, ranges[0], look["frame_height"])
        return Model(
            "Figure",
            title=Model("Title", text=look["title"].format(), **_hooks.TITLE),
            frame_width=look["frame_width"],
            frame_height=look["frame_height"],
            width=None,
            height=None,
            outline_line_color=_hooks.OUTLINE,
            x_range=ranges[0],
            y_range=ranges[1],
            renderers=renderers + guides.pop("renderers"),
            below=_axis(look, "x"),
            left=_axis(look, "y"),
            toolbar=self._toolbar(self.tools if is_map else {}, hovers),
            toolbar_location=None,
            **guides,
        )


def _range(ends: Any) -> Model:
    if ends is None:
        return Model("DataRange1d")
    start, end = map(float, ends)
    return Model("Range1d", start=start, end=end, reset_start=start, reset_end=end)


def _axis(look: dict[str, Any], name: str) -> list[Model]:
    if look.get(f"{name}axis", True) is None:
        return []
    labels = {float(place): text for place, text in look.get(f"{name}ticks", ())}
    axis = Model(
        "LinearAxis",
        axis_label=look[f"{name}label"],
        ticker=Model("FixedTicker", ticks=list(labels)) if labels else Model("BasicTicker"),
        major_label_overrides=labels,
        major_label_orientation=float(np.radians(look.get(f"{name}rotation", 0))) or "horizontal",
        **_hooks.AXIS,
    )
    return [axis]


def _renderer(layer: Any, window: Window | None) -> Model:
    data, glyph = _image(layer, window) if isinstance(layer, hv.RGB) else _marks(layer)
    return Model(
        "GlyphRenderer", name=glyph.kind, data_source=Model("ColumnDataSource", data=data), glyph=glyph
    )


def _image(layer: hv.RGB, window: Window | None) -> tuple[dict[str, Any], Model]:
    """A layer's pixels, or as many of the window that is in view."""
    pixels = hook_of(layer, Raster).draw(window, len(layer.data)) if window else layer.data
    (left, right), (bottom, top) = window or np.reshape(layer.bounds.lbrt(), (2, 2)).T.tolist()
    image = np.ascontiguousarray(pixels[::-1]).view(np.uint32)[..., 0]
    data = {"image": [image], "x": [left], "y": [bottom], "dw": [right - left], "dh": [top - bottom]}
    return data, Model(
        "ImageRGBA", global_alpha=options_of(layer)["alpha"], **{key: field(key) for key in data}
    )


def _marks(layer: Any) -> tuple[dict[str, Any], Model]:
    (kind, places), look = _GLYPHS[type(layer)], options_of(layer)
    names = layer.dimensions(label="name")
    columns = dict(zip(places, names, strict=False)) | {name: name for name in names[len(places) :]}
    if kind == "Patches":
        data = {name: [shape[column] for shape in layer.data] for name, column in columns.items()}
    else:
        data = {name: layer.dimension_values(column) for name, column in columns.items()}

    def option(name: str) -> Any:
        return field(look[name]) if look[name] in data else look[name]

    glyph = {place: field(place) for place in places}
    if kind == "Text":
        glyph |= {"text_baseline": "middle", "angle": float(np.radians(look["angle"]))}
    else:
        color = option("color")
        if scale := color_scale(layer):
            data["color"], color = data.pop(look["color"]), field("color", color_mapper(*scale))
        part = "line" if kind in ("Line", "Segment") else "fill"
        glyph |= {f"{part}_color": color, f"{part}_alpha": look.get("alpha", 1)}
    glyph |= {name: option(name) for name in _SAME_IN_BOKEH & look.keys()}
    return data, Model("Circle" if "radius" in look else kind, **glyph)


class Live:
    """A figure for Panel, in a notebook or on a server. It keeps its zoom when updated, and its rasters sharpen.

    `on_lasso` is called with a panel's number and the corners of a lasso, and `on_tap` with a panel's number, x
    and y. With `scroll`, the wheel zooms. `model` is the Bokeh layout, and `figure` is what it now shows.
    """

    def __init__(
        self,
        figure: Any,
        *,
        on_lasso: Callable[[int, np.ndarray], Any] | None = None,
        on_tap: Callable[[int, float, float], Any] | None = None,
        scroll: bool = False,
    ) -> None:
        self._on_lasso, self._on_tap, self._scroll = on_lasso, on_tap, scroll
        self._scene: Any = None
        self._windows: dict[Any, Window] = {}
        self.update(figure)

    def update(self, figure: Any) -> None:
        """Show another figure of `stkit.pl`, by changing only what differs."""
        if not is_unchanged(figure):
            raise InputError(
                "Live draws figures as stkit.pl made them. Show others with panel.pane.HoloViews."
            )
        scene = Scene(figure, self._windows, self._on_lasso is not None, self._scroll)
        self.model = build(scene.root, self._scene and self._scene.root)
        self.figure, self._scene = figure, scene
        self._windows = {link: window for link, window in self._windows.items() if link in scene.ranges}
        handlers = {
            events.RangesUpdate: self._zoomed,
            events.SelectionGeometry: self._on_lasso and self._lassoed,
            events.Tap: self._on_tap and self._tapped,
        }
        for number in scene.links:
            if not (plot := scene.plots[number].built).subscribed_events:
                for event in filter(handlers.get, handlers):
                    plot.on_event(event, partial(handlers[event], number))

    def _zoomed(self, number: int, event: Any) -> None:
        link, window = (
            self._scene.links[number],
            _hooks.square_window([(event.x0, event.x1), (event.y0, event.y1)]),
        )
        if window != self._windows.get(link):  # linked panels each report the same
            self._windows[link] = window
            self.update(self.figure)

    def _lassoed(self, number: int, event: Any) -> None:
        if self._on_lasso and event.final and len(event.geometry["x"]) > 2:
            self._on_lasso(number, np.c_[event.geometry["x"], event.geometry["y"]])

    def _tapped(self, number: int, event: Any) -> None:
        if self._on_tap:
            self._on_tap(number, event.x, event.y)

    def __panel__(self) -> Any:
        from panel.pane import Bokeh

        return Bokeh(self.model)
