"""Text, figures and tables as parts of a page."""

from collections.abc import Callable
from html import escape
from io import BytesIO
from typing import Any

import holoviews as hv
import pandas as pd
import panel as pn
from bokeh.models.widgets.tables import ScientificFormatter
from bokeh.themes import Theme

from stkit import pl
from stkit.errors import InputError
from stkit.pl import page

# A grid's toolbar would otherwise show panning as active while its plots' lasso is.
_THEME = Theme(json={"attrs": {"Toolbar": {"logo": None, "active_drag": None}}})
_MOST_ROWS = 500


def words(content: Any = "", kind: str = "caption") -> pn.pane.HTML:
    """Text, which stays text whatever it holds."""
    pane = pn.pane.HTML(stylesheets=[page.CSS], margin=(0, 10), sizing_mode="stretch_width")
    rewrite(pane, content, kind)
    return pane


def rewrite(pane: pn.pane.HTML, content: Any, kind: str = "caption") -> None:
    """Change the text of `words`."""
    pane.object = page.text(content, kind) if content else ""


def attempt(draw: Callable[[], Any]) -> Any:
    """What `draw` makes, or a note on what is missing."""
    try:
        return draw()
    except InputError as missing:
        return words(missing, "note")


def plot_pane(plot: Any) -> pn.pane.HoloViews:
    """A HoloViews figure that zooms on its own."""
    # Beside a bare plot, Bokeh 3.9 never lays out the grids in nested rows and columns. So all are grids.
    panels = plot if isinstance(plot, hv.Layout) else pl.grid([plot], 1)
    return pn.pane.HoloViews(panels, backend="bokeh", linked_axes=False, theme=_THEME)


def settled(widget: Any) -> Any:
    """The parameter to follow. Sliders count once they are let go."""
    return widget.param["value_throttled" if "value_throttled" in widget.param else "value"]


def following(draw: Callable[..., Any], *widgets: Any) -> Any:
    """Draw again whenever a widget changes."""
    redraw = pn.bind(
        lambda *_: attempt(lambda: draw(*(widget.value for widget in widgets))), *map(settled, widgets)
    )
    return pn.param.ParamFunction(redraw, loading_indicator=True, sizing_mode="stretch_width")


def live(draw: Callable[..., Any], *widgets: Any, sharpen: bool = False) -> hv.DynamicMap:
    """A figure that follows widgets in place, and so keeps its zoom. `draw` gets their values, then the window."""

    def update(x_range: Any = None, y_range: Any = None, **_: Any) -> Any:
        return draw(*(widget.value for widget in widgets), (x_range, y_range))

    changed = hv.streams.Counter()
    pn.bind(lambda *_: changed.event(), *map(settled, widgets), watch=True)
    return hv.DynamicMap(update, streams=[changed, *[hv.streams.RangeXY()] * sharpen], cache_size=1)


class Table(pn.viewable.Viewer):
    """The first rows of a table, to sort and click, and a download of all of it."""

    def __init__(
        self, frame: pd.DataFrame, name: str, on_row: Callable[[pd.Series], Any] | None = None, rows: int = 12
    ) -> None:
        super().__init__()
        self.grid: Any = pn.widgets.Tabulator(
            show_index=False,
            disabled=True,
            selectable=1 if on_row else False,
            page_size=rows,
            layout="fit_data",
            sizing_mode="stretch_width",
            stylesheets=[".tabulator { font-size: 13px; }"],
        )
        if on_row:
            self.grid.on_click(lambda event: on_row(self.frame.iloc[event.row]))
        self.download = pn.widgets.FileDownload(
            callback=lambda: BytesIO(page.csv_bytes(self.frame)), filename=f"{name}.csv", label="Download CSV"
        )
        self.footer = words()
        self.layout = pn.Column(self.grid, pn.Row(self.download, self.footer), sizing_mode="stretch_width")
        self.fill(frame)

    def fill(self, frame: pd.DataFrame) -> None:
        """Show another table."""
        self.frame = frame.reset_index(drop=True)
        shown = self.frame.head(_MOST_ROWS)
        shown = shown.astype({title: str for title, column in shown.items() if column.dtype == "category"})
        numbers = ScientificFormatter(precision=3, nan_format="–")
        formats = {
            title: numbers if shown[title].dtype.kind == "f" else {"type": "plaintext"} for title in shown
        }
        self.grid.param.update(
            value=shown,
            titles={title: escape(str(title).replace("_", " ")) for title in shown},  # headings run HTML
            formatters=formats,
            pagination="local" if len(shown) > self.grid.page_size else None,
            selection=[],
        )
        rest = f"The first {len(shown)} of {len(frame):,} rows. " * (len(shown) < len(frame))
        rewrite(self.footer, rest + pl.explain(frame.columns))

    def __panel__(self) -> pn.Column:
        return self.layout
