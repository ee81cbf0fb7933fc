"""Text, tables and figures as HTML that needs no network. Every name passes through `escape`."""

from base64 import b64encode
from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import holoviews as hv
import numpy as np
import pandas as pd
from bokeh.embed import components
from bokeh.resources import Resources

from stkit import io

CSS = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
_VERDICTS = {"good": "good", "doubtful": "warn", "no match": "bad", "failed": "bad", "finished": "good"}


class Html(str):
    """Markup, as opposed to text."""


def text(content: Any, kind: str = "caption", tag: str = "p") -> Html:
    """Text in one element. `kind` is a class of `page.css`, such as "caption", "note" or "lead"."""
    return Html(
        f'<{tag} class="stkit-{kind}">{content if isinstance(content, Html) else escape(str(content))}</{tag}>'
    )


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


def _cell(column: Any, value: Any) -> str:
    if column in ("verdict", "outcome") and value in _VERDICTS:
        return f"<td>{badge(value)}</td>"
    if isinstance(value, bool | np.bool_):
        return f"<td>{'yes' if value else 'no'}</td>"
    if isinstance(value, int | float | np.number):
        whole = abs(value) >= 100 or value % 1 == 0 and not isinstance(value, float | np.floating)
        return text("–" if pd.isna(value) else f"{value:,.0f}" if whole else f"{value:.3g}", "number", "td")
    return text("–" if value is None else value, "text", "td")


def table(frame: pd.DataFrame, *, name: str | None = None, most: int = 300) -> Html:
    """A table that scrolls when it is long. With a `name`, all its rows can be downloaded as CSV."""
    kinds = ["number" if column.dtype.kind in "fiu" else "text" for _, column in frame.items()]
    head = "".join(
        text(str(title).replace("_", " "), kind, "th") for title, kind in zip(frame, kinds, strict=True)
    )
    rows = ("".join(map(_cell, frame, row)) for row in frame.head(most).itertuples(index=False))
    markup = f"<table><thead><tr>{head}</tr></thead><tbody><tr>{'</tr><tr>'.join(rows)}</tr></tbody></table>"
    footer = f"The first {most} of {len(frame):,} rows. " if len(frame) > most else ""
    if name:
        footer += f'<a download="{escape(name)}.csv" href="data:text/csv;base64,{b64encode(csv_bytes(frame)).decode()}">Download CSV</a>'
    return Html(text(Html(markup), "table", "div") + (text(Html(footer), "footer") if footer else ""))


def to_html(item: Any) -> str:
    """Text, a table, a figure, or a list of those to set in a row."""
    if isinstance(item, list):
        return text(Html("".join(f"<div>{to_html(part)}</div>" for part in item)), "row", "div")
    if isinstance(item, str):
        return item if isinstance(item, Html) else text(item)
    if isinstance(item, pd.DataFrame):
        return table(item)
    if isinstance(item, hv.core.Dimensioned):
        script, place = components(hv.render(item, backend="bokeh"))
        return f'<div class="stkit-plot">{place}</div>{script}'
    return item.to_html(full_html=False, config={"displaylogo": False, "scrollZoom": False})


def show(*items: Any) -> None:
    """Display figures, tables and text in a notebook, so that they also draw offline in an exported page.

    A list is set in a row. Call `start` once before.
    """
    from IPython.display import HTML, display

    display(HTML("\n".join(map(to_html, items))))


def start() -> None:
    """Put the scripts and styles that `show` needs into the notebook."""
    scripts = Resources("inline", components=["bokeh"], log_level="warn").render_js()
    show(Html(f"<style>{CSS}</style>{scripts}"))
