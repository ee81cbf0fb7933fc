"""stkit's own figures in Bokeh, read from their layers and options as print reads them."""

from collections.abc import Callable
from typing import Any, cast

import holoviews as hv
import numpy as np
from bokeh import events
from bokeh.core.properties import field
from panel.pane import Bokeh

from stkit.errors import InputError
from stkit.pl import _hooks
from stkit.pl._hooks import Guides, Hover, Raster, hook_of, options_of, square_window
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
    """Describes figures as Bokeh models. Its maps share their tools and, if linked, their ranges.

    A `live` scene's keys have both a legend and a colour bar, so that either can be shown later.
    """

    def __init__(self, *, live: bool = False, lasso: bool = False, scroll: bool = False) -> None:
        self.live = live
        self.tools = {kind: Model(kind) for kind in ("PanTool", "WheelZoomTool", "ResetTool")}
        if lasso:  # it only reports its corners
            self.tools["LassoSelectTool"] = Model("LassoSelectTool", renderers=[], continuous=False)
        self.active = {"active_drag": "LassoSelectTool" if lasso else "PanTool"}
        self.active["active_scroll"] = "WheelZoomTool" if scroll else ""
        self.ranges: dict[str, list[Model]] = {}  # of each set of maps that zoom together

    def grid(self, figure: Any) -> Model:
        """The figure's panels under one toolbar."""
        panels, columns = panels_of(figure)
        linked = options_of(figure).get("shared_axes", False)
        children, windows = [], dict[Any, int]()
        for number, panel in enumerate(panels):
            if not isinstance(panel, hv.Empty):
                look, link = options_of(panel), f"panel {number}" if _is_map(panel) else ""
                if link and linked and look["shared_axes"]:
                    link = f"window {windows.setdefault(look['xlim'], len(windows))}"
                children.append((self._plot(panel, number, link), *divmod(number, columns)))
        tools = self.tools if any(map(_is_map, panels)) else {}
        proxies = {kind: Model("ToolProxy", tools=[tool]) for kind, tool in tools.items()}
        toolbar = self._toolbar(proxies, [Model("SaveTool")])
        return Model("GridPlot", children=children, toolbar=toolbar, toolbar_location="left")

    def _toolbar(self, tools: dict[str, Model], others: list[Model]) -> Model:
        active = {gesture: tools.get(kind) for gesture, kind in self.active.items()}
        return Model("Toolbar", tools=[*tools.values(), *others], logo=None, **active)

    def _shared(self, link: str, wanted: list[Model]) -> list[Model]:
        """The ranges of the maps that zoom together. They keep their zoom until they are to show another window."""
        for kept, own in zip(self.ranges.setdefault(link, wanted), wanted, strict=True):
            if kept.built and kept.properties != own.properties:
                kept.built.update(**own.properties)
            kept.properties = own.properties
        return self.ranges[link]

    def _plot(self, panel: Any, number: int, link: str) -> Model:
        look = options_of(panel)
        ranges = [_range(look.get(f"{axis}lim")) for axis in "xy"]
        ranges = self._shared(link, ranges) if link else ranges
        renderers, hovers = list[Model](), []
        for layer in layers_of(panel):
            renderers.append(renderer := _renderer(layer, ranges))
            if hover := hook_of(layer, Hover):
                hovers.append(hover.tool(renderer))
            elif tooltips := options_of(layer).get("hover_tooltips"):
                hovers.append(Model("HoverTool", renderers=[renderer], tooltips=tooltips, visible=False))
        parts = hook_of(panel, Guides).models(panel, ranges[0], look["frame_height"], both=self.live)
        parts["renderers"][:0] = renderers
        parts |= {"below": _axis(look, "x"), "left": _axis(look, "y")}
        # BokehJS fails when a drawn plot gains a part, so a plot with other parts has another name.
        kinds = [part.properties.get("name", part.kind) for own in parts.values() for part in own]
        return Model(
            "Figure",
            name=" ".join([link, *kinds]),
            tags=[number],
            title=Model("Title", text=look["title"].format(), **_hooks.TITLE),
            frame_width=look["frame_width"],
            frame_height=look["frame_height"],
            width=None,
            height=None,
            outline_line_color=_hooks.OUTLINE,
            x_range=ranges[0],
            y_range=ranges[1],
            **parts,
            toolbar=self._toolbar(self.tools if link else {}, hovers),
            toolbar_location=None,
        )


def _is_map(panel: Any) -> bool:
    return "pan" in options_of(panel).get("default_tools", ())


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


def _renderer(layer: Any, ranges: list[Model]) -> Model:
    data, glyph = _image(layer, ranges) if isinstance(layer, hv.RGB) else _marks(layer)
    source = Model("ColumnDataSource", data=data)
    return Model("GlyphRenderer", name=glyph.kind, data_source=source, glyph=glyph)


def _image(layer: hv.RGB, ranges: list[Model]) -> tuple[dict[str, Any], Model]:
    """As many pixels as the layer has, of what is now in view."""
    ends = [own.built.properties_with_values() if own.built else own.properties for own in ranges]
    (left, right), (bottom, top) = window = square_window([(own["start"], own["end"]) for own in ends])
    pixels = hook_of(layer, Raster).draw(window, len(layer.data))
    image = np.ascontiguousarray(pixels[::-1]).view(np.uint32)[..., 0]
    data = {"image": [image], "x": [left], "y": [bottom], "dw": [right - left], "dh": [top - bottom]}
    fields = {name: field(name) for name in data}
    return data, Model("ImageRGBA", global_alpha=options_of(layer)["alpha"], **fields)


def _marks(layer: Any) -> tuple[dict[str, Any], Model]:
    (kind, places), look = _GLYPHS[type(layer)], options_of(layer)
    names = layer.dimensions(label="name")
    columns = dict(zip(places, names, strict=False)) | {name: name for name in names[len(places) :]}
    data: dict[str, Any]
    if kind == "Patches":
        data = {name: [shape[column] for shape in layer.data] for name, column in columns.items()}
    else:
        data = {name: np.asarray(layer.dimension_values(column)) for name, column in columns.items()}

    def option(name: str) -> Any:
        return field(look[name]) if look[name] in data else look[name]

    glyph: dict[str, Any] = {place: field(place) for place in places}
    if kind == "Text":
        glyph |= {"text_baseline": "middle", "angle": float(np.radians(look["angle"]))}
    else:
        color = option("color")
        if scale := _hooks.color_scale(layer):
            data["color"] = data.pop(look["color"])
            color = field("color", cast(Any, _hooks.color_mapper(*scale)))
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
        self._on_lasso, self._on_tap = on_lasso, on_tap
        self._scene = Scene(live=True, lasso=on_lasso is not None, scroll=scroll)
        self._grid: Any = None
        self.update(figure)

    def update(self, figure: Any) -> None:
        """Show another figure of `stkit.pl`, by changing only what differs."""
        if not is_unchanged(figure):
            raise InputError("This figure has layers or options of yours. Show it with panel.pane.HoloViews.")
        grid = self._scene.grid(figure)
        self.model = build(grid, self._grid)
        self.figure, self._grid = figure, grid
        for plot, *_ in self.model.children:
            if not plot.subscribed_events:
                plot.on_event(events.RangesUpdate, self._zoomed)
                plot.on_event(events.SelectionGeometry, self._lassoed)
                plot.on_event(events.Tap, self._tapped)

    def _zoomed(self, _event: Any) -> None:
        if self.figure.traverse(specs=[hv.RGB]):
            self.update(self.figure)

    def _lassoed(self, event: Any) -> None:
        if self._on_lasso and event.final and len(event.geometry["x"]) > 2:
            self._on_lasso(event.model.tags[0], np.c_[event.geometry["x"], event.geometry["y"]])

    def _tapped(self, event: Any) -> None:
        if self._on_tap:
            self._on_tap(event.model.tags[0], event.x, event.y)

    def __panel__(self) -> Bokeh:
        return Bokeh(self.model)
