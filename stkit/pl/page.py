"""Text, tables and figures as HTML that needs no network. Every name passes through `escape`."""

from base64 import b64encode
from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import bokeh
import holoviews as hv
import pandas as pd
from bokeh.embed import components
from bokeh.resources import Resources
from plotly.basedatatypes import BaseFigure

from stkit import io, pl
from stkit.pl._bokeh import Scene
from stkit.pl._models import embed
from stkit.pl._style import is_unchanged

CSS = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
_VISIBLE_ROWS = 15  # what page.css has room for
# The class of colour for each verdict on a pair, and on a cohort's dataset
_VERDICTS = {"good": "good", "doubtful": "warn", "no match": "bad"}
_VERDICTS |= {"finished": "good", "needs a look": "warn", "failed": "bad"}


class Html(str):
    """Markup, as opposed to text."""


def text(content: Any, kind: str = "caption", tag: str = "p") -> Html:
    """Text in one element. `kind` is a class of `page.css`, such as "caption", "note" or "prose"."""
    markup = content if isinstance(content, Html) else escape(str(content))
    return Html(f'<{tag} class="stkit-{kind}">{markup}</{tag}>')


def badge(verdict: str) -> Html:
    """A verdict on its colour."""
    return text(verdict, f"badge stkit-{_VERDICTS[verdict]}", "span")


def bullets(title: str, lines: Iterable[str], kind: str) -> Html:
    """A titled box with a list."""
    items = "".join(text(line, "item", "li") for line in lines)
    return text(Html(f"{text(title, 'title', 'div')}<ul>{items}</ul>"), f"box stkit-{kind}", "div")


def tiles(figures: Mapping[str, Any]) -> Html:
    """A row of large numbers, each over its name."""
    cells = (Html(text(figure, "figure", "div") + escape(name)) for name, figure in figures.items())
    return text(Html("".join(text(cell, "tile", "div") for cell in cells)), "tiles", "div")


def csv_bytes(frame: pd.DataFrame) -> bytes:
    """A table as the file that `io.write_csv` makes, in which no cell is a formula."""
    with TemporaryDirectory() as folder:
        io.write_csv(frame, Path(folder, "table.csv"))
        return Path(folder, "table.csv").read_bytes()


def _number_format(column: pd.Series) -> str:
    """One format for a column of numbers, so that their digits line up."""
    sizes = column.dropna().abs()
    if str(column.name).startswith("p_"):
        return ".2g"
    return f"z,.{0 if sizes.max() >= 1000 or not (sizes % 1).any() else 1 if sizes.max() >= 20 else 3}f"


def _cells(column: pd.Series, bars: bool) -> pd.Series:
    """A column as markup, under its heading."""
    kind, values = "text", column.astype(object).mask(column.isna(), "–").tolist()
    if column.dtype.kind in "fiu":
        kind, digits = "number", _number_format(column)
        form = '<meter value="{0:.3f}"></meter> ' * (bars and column.dtype.kind == "f") + f"{{0:{digits}}}"
        values = ["–" if pd.isna(value) else Html(form.format(value)) for value in column]
    elif column.dtype.kind == "b":
        values = column.map({True: "yes", False: "no"}).fillna("–").tolist()
    elif column.name in ("verdict", "outcome") and column.isin(_VERDICTS).all():
        values = list(map(badge, column))
    heading = text(str(column.name).replace("_", " "), kind, "div")
    return pd.Series([text(value, kind, "div") for value in values], name=heading, dtype=object)


def _with_row_names(frame: pd.DataFrame) -> pd.DataFrame:
    """The index as leading columns, unless it only counts the rows."""
    if frame.index.names == [None] and frame.index.equals(pd.RangeIndex(len(frame))):
        return frame
    names = ["" if name is None else name for name in frame.index.names]
    return frame.reset_index(names=names, allow_duplicates=True)


def table(frame: pd.DataFrame, *, name: str | None = None, most: int = 300, bars: bool = False) -> Html:
    """A table that scrolls when it is long, and prints whole, up to `most` rows.

    With a `name`, all rows can be downloaded as CSV. With `bars`, fractions are also drawn as bars from 0 to 1.
    """
    headings = [" ".join(map(str, key)) if isinstance(key, tuple) else key for key in frame.columns]
    frame = _with_row_names(frame.set_axis(headings, axis=1))
    columns = [_cells(column, bars) for _, column in frame.head(most).items()]
    cells = pd.concat(columns, axis=1) if columns else pd.DataFrame()
    markup = Html(cells.to_html(index=False, escape=False, border=0))
    footer = f"The first {most} of {len(frame):,} rows. " if len(frame) > most else ""
    if len(cells) > _VISIBLE_ROWS:
        footer += text(f"Scroll the table for all {len(cells)} rows. ", "screen", "span")
    if name:
        content = b64encode(csv_bytes(frame)).decode()
        target = f'download="{escape(name)}.csv" href="data:text/csv;base64,{content}"'
        footer += f'<a class="stkit-screen" {target}>Download CSV</a>'
    return Html(text(markup, "table", "div") + (text(Html(footer), "footer") if footer else ""))


def to_html(item: Any) -> str:
    """A table, a figure, a list of items to set in a row, or anything else as text."""
    if isinstance(item, list):
        return text(Html("".join(f"<div>{to_html(part)}</div>" for part in item)), "row", "div")
    if isinstance(item, pd.DataFrame | pd.Series):
        return table(pd.DataFrame(item))
    if isinstance(item, hv.core.Dimensioned):
        return text(_bokeh_html(item), "plot", "div")
    if isinstance(item, BaseFigure):
        return _plotly_html(item)
    return item if isinstance(item, Html) else text(item)


def _bokeh_html(figure: Any) -> Html:
    if is_unchanged(figure):
        return Html(embed(Scene().grid(figure)))
    script, place = components(hv.render(figure, backend="bokeh"))
    return Html(place + script)


def _plotly_html(figure: Any) -> str:
    live = Html(figure.to_html(full_html=False, config={"displaylogo": False, "scrollZoom": False}))
    if figure.layout.meta != "stkit stack":
        return live
    # Browsers print a WebGL canvas blank, so a picture takes its place.
    picture = b64encode(pl.to_bytes(figure, "png", dpi=120)).decode()
    printed = f'<img class="stkit-print" alt="The 3D stack" src="data:image/png;base64,{picture}">'
    return text(live, "screen", "div") + printed


def show(*items: Any) -> None:
    """Display figures, tables and text in a notebook, so that they also draw offline in an exported page.

    A list is set in a row. Call `start` once before.
    """
    from IPython.display import HTML, display

    display(HTML("\n".join(map(to_html, items))))


def start() -> None:
    """Put the scripts and styles that `show` needs into the notebook."""
    # HoloViews sets the title of a grid as a widget.
    sources = Resources("inline", components=["bokeh", "bokeh-widgets"], log_level="warn").js_raw
    # If Panel has loaded Bokeh, a second copy would hide Panel's models.
    script = "\n".join([f"if (window.Bokeh?.version !== '{bokeh.__version__}') {{", *sources, "}"])
    show(Html(f"<style>{CSS}</style><script>{script}</script>"))
