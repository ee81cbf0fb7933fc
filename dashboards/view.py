"""What all views share: controls that a link can set, a line for notices, and figures to save."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial
from getpass import getuser
from io import BytesIO
from typing import Any

import panel as pn

from stkit import keys, pl
from stkit.errors import InputError

from .parts import plot_pane, rewrite, settled, words

GENE = "Gene"
_WRAP = """
.bk-input-group { flex-wrap: wrap; gap: 2px 14px; max-height: 88px; overflow-y: auto; }
label { margin: 0 !important; }
"""


@dataclass(frozen=True)
class Visit:
    """What a visitor looks at and may do. `who` holds the name under which their edits are saved."""

    catalog: Any
    dataset: str
    edit: bool = False
    who: Any = field(default_factory=lambda: pn.widgets.TextInput(value=getuser()))

    def editor(self) -> str:
        """The name to save an edit under."""
        if not (name := self.who.value.strip()):
            raise InputError("Type your name at the top right first. Each edit is saved with it.")
        return name


class View(pn.viewable.Viewer):
    """One page on one dataset. Each visitor gets a new one, so no widget is shared.

    `link` holds the controls' first values as text, the way `state` gives them. `refused` says which were not used.
    """

    def __init__(self, visit: Visit, link: Mapping[str, str]) -> None:
        super().__init__()
        self.visit, self.link = visit, dict(link)
        self.results, self.edits = visit.catalog.load(visit.dataset)
        self.adata = self.results.adata
        self.controls: dict[str, Any] = {}
        self.refused: list[str] = []
        self.figures: dict[str, Any] = {}
        self.notice = words()
        self.notice.styles = {"position": "sticky", "top": "0", "z-index": "9"}
        try:
            self.rows = self.build()
        except InputError as missing:
            self.rows = [words(missing, "note")]
        self.warn(" ".join(self.refused))

    def __panel__(self) -> pn.Column:
        saving = [self._saving()] if self.figures else []
        return pn.Column(self.notice, *self.rows, *saving, sizing_mode="stretch_width")

    def build(self) -> list[Any]:
        """The rows of the page."""
        raise NotImplementedError

    def follow_edits(self) -> None:
        """Someone has saved an edit."""

    def warn(self, text: Any) -> None:
        """Say at the top of the page what did not work, or nothing."""
        rewrite(self.notice, text, "box stkit-warn")

    def figure(self, title: str, plot: Any) -> pn.pane.HoloViews:
        """A figure that can be saved under `title`."""
        self.figures[title] = plot
        return plot_pane(plot)

    def download(self, label: str, filename: Any, content: Callable[[], bytes]) -> pn.widgets.FileDownload:
        """A button that downloads a file, or says why there is none."""

        def make() -> BytesIO:
            try:
                return BytesIO(content())
            except InputError as error:
                self.warn(error)
                raise

        return pn.widgets.FileDownload(callback=make, filename=filename, label=label, align="end")

    def _saving(self) -> pn.Row:
        which = pn.widgets.Select(label="Save a figure", options=list(self.figures), width=170)

        def button(kind: str) -> pn.widgets.FileDownload:
            name = which.rx().lower().replace(" ", "_") + f".{kind}"
            return self.download(kind.upper(), name, lambda: pl.to_bytes(self.figures[which.value], kind))

        return pn.Row(which, *map(button, ("pdf", "svg", "png")))

    @property
    def state(self) -> dict[str, str]:
        """Each control's value as text."""
        values = {key: widget.value for key, widget in self.controls.items()}
        return {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}

    def control(self, key: str, widget: Any, valid: Callable[[Any], bool]) -> Any:
        """Register a widget, and give it the link's value if that is valid."""
        self.controls[key] = widget
        if key in self.link:
            try:
                value = self.link[key] if isinstance(widget.value, str) else json.loads(self.link[key])
                if not valid(value):
                    raise ValueError(value)
                widget.value = value
            except (ValueError, TypeError):
                asked, instead = self.link[key], self.state[key] or "none"
                self.refused.append(f"{self.results.name} has no {key} {asked!r}. This is {instead}.")
        return widget

    def select(
        self,
        key: str,
        label: str,
        options: Sequence[str] | dict[str, str],
        first: str | None = None,
        width: int = 170,
    ) -> Any:
        widget = pn.widgets.Select(label=label, options=options, width=width)
        widget.value = first or widget.value
        return self.control(key, widget, widget.values.__contains__)

    def slider(self, key: str, label: str, first: float, most: float = 1) -> Any:
        widget = pn.widgets.FloatSlider(label=label, value=first, end=most, step=0.05, width=170, align="end")
        return self.control(key, widget, lambda value: 0 <= value <= most)

    def checkbox(self, key: str, label: str, first: bool) -> Any:
        widget = pn.widgets.Checkbox(label=label, value=first, align="end", margin=12)
        return self.control(key, widget, lambda value: isinstance(value, bool))

    def slices(self, most: int) -> Any:
        """A toggle for each slice. The first `most` are on."""
        names = list(self.results.slices)
        widget = ticks(names, names[:most])
        return self.control("slices", widget, lambda own: isinstance(own, list) and set(own) <= set(names))

    def gene(self) -> Any:
        """A search box that starts on the best marker. `widget.value` is always a gene that was measured."""
        if not self.results.genes:
            raise InputError("No genes: these slices came without counts.")
        genes = sorted(self.results.genes, key=str.casefold)  # so that an exact name is the first suggestion
        first, spelled = (self.results.top_genes(1) or genes)[0], {gene.casefold(): gene for gene in genes}
        chosen = self.control("gene", pn.widgets.TextInput(value=first), self.results.genes.__contains__)
        self.search = pn.widgets.AutocompleteInput(label="Gene", options=genes, value=chosen.value, width=170)
        self.search.param.update(restrict=False, case_sensitive=False, min_characters=1 + (len(genes) > 5000))

        def settle(typed: str) -> None:
            key = (typed or "").strip().casefold()
            gene = typed if typed in self.results.genes else spelled.get(key)
            if gene is not None:
                chosen.value = self.search.value = gene
            elif key:
                close = get_close_matches(key, [name for name in spelled if name[:1] == key[0]], 1)
                advice = f" Did you mean {spelled[close[0]]}?" if close else ""
                raise InputError(
                    f"{self.results.name} has no gene {typed!r}.{advice} This is still {chosen.value}."
                )

        pn.bind(lambda typed: self.act(partial(settle, typed)), self.search, watch=True)
        pn.bind(lambda gene: self.search.param.update(value=gene), chosen, watch=True)
        return chosen

    def coloring(self, titles: Sequence[str]) -> list[Any]:
        """Controls that choose one of `titles` or a gene. `color` gives their choice."""
        choice = self.select("color", "Colour by", [*titles, *[GENE] * bool(self.results.genes)])
        if not self.results.genes:
            return [choice]
        self.gene()
        self.search.visible = choice.rx() == GENE
        return [choice, self.search]

    @property
    def color(self) -> Any:
        """The column of `obs`, or the values of the gene, to colour by."""
        if (title := self.controls["color"].value) != GENE:
            return self.column(title)
        gene = self.controls["gene"].value
        return pl.Paint.of(self.results.expression(gene), title=f"{gene}, {self.results.measured.unit}")

    def column(self, title: str) -> str:
        """The column of `obs` under a title. With no edit, or none any more, edited domains are the run's."""
        colorings = self.results.colorings
        return colorings.get(title) or colorings.get("Domain", keys.SLICE)

    def watch(self, update: Callable[[], Any], *keys: str) -> None:
        """Call `update` whenever one of these controls changes."""
        widgets = [widget for key, widget in self.controls.items() if key in keys]
        pn.bind(lambda *_: self.act(update), *map(settled, widgets), watch=True)

    def act(self, action: Callable[[], Any]) -> None:
        """Do something, and say why if it cannot be done."""
        self.warn("")
        try:
            # One message, and one search for Bokeh's models in place of one for each panel
            with pn.io.hold(freeze=True):
                action()
        except InputError as error:
            self.warn(error)

    def button(self, label: str, action: Callable[[], Any]) -> pn.widgets.Button:
        return pn.widgets.Button(label=label, on_click=lambda _: self.act(action), align="end")


def ticks(names: list[str], chosen: list[str]) -> pn.widgets.CheckBoxGroup:
    """Check boxes in as many lines as they need."""
    look = {"align": "end", "margin": 12, "sizing_mode": "stretch_width", "stylesheets": [_WRAP]}
    return pn.widgets.CheckBoxGroup(options=names, value=chosen, inline=True, **look)
