"""What all views share: controls that a link can set, parts that follow them, notices, and figures to save."""

import json
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from io import BytesIO
from typing import Any

import panel as pn

from stkit import keys, pl
from stkit.errors import InputError

from .parts import Figure, Text, offer, ticks

GENE = "Gene"


class View(pn.viewable.Viewer):
    """One page on one dataset. Each visitor gets a new one, so no widget is shared.

    A view is built once. Each action then ends by updating the parts whose inputs have changed.
    `who` gives the name to save edits under, and is None where editing is off.
    """

    def __init__(self, catalog: Any, dataset: str, who: Callable[[], str] | None) -> None:
        super().__init__()
        self.catalog, self.who = catalog, who
        self.results, self.edits = catalog.load(dataset)
        self.adata = self.results.adata
        self.expression = lru_cache(1)(self.results.expression)
        self.widgets: dict[str, Any] = {}
        self.controls: dict[str, tuple[Any, Callable[[Any], bool]]] = {}  # in a link: default, and check
        self.figures: dict[str, Any] = {}  # as they are now
        self.to_save = pn.widgets.Select(label="Save a figure", width=170, visible=False)
        self.after_action: Callable[[], Any] = lambda: None
        self.notice = Text(kind="box stkit-warn", styles={"position": "sticky", "top": "0", "z-index": "9"})
        self._updates: list[tuple[Callable[[], Any], Sequence[str]]] = []
        self._shown: dict[int, list[Any]] = {}  # the inputs that each update last had
        self._entries, self._acting = self.edits.entries, True
        try:
            self.rows = self.build()
        except InputError as missing:
            self.rows, self._updates = [Text(missing, "note")], []
        self._acting = False

    def build(self) -> list[Any]:
        """The rows of the page."""
        raise NotImplementedError

    def __panel__(self) -> pn.Column:
        return pn.Column(self.notice, *self.rows, self._saving(), sizing_mode="stretch_width")

    def __getitem__(self, key: str) -> Any:
        return self.widgets[key].value

    def set(self, **values: Any) -> None:
        for key, value in values.items():
            self.widgets[key].value = value

    def follow(self, update: Callable[[], Any], *inputs: str) -> None:
        """Call `update` at first, after anyone's edit, and whenever one of these widgets changes while visible."""
        self._updates.append((update, inputs))

    def act(self, action: Callable[[], Any] = lambda: None) -> None:
        """Do what the visitor asks for. The widgets that an action sets are no actions of their own."""
        if not self._acting:
            self.update(self.notice.say, action, after=self.after_action)

    def update(self, *changes: Callable[[], Any], after: Callable[[], Any] = lambda: None) -> None:
        """Make changes and show their outcome, or say why they cannot be made."""
        self._acting = True
        try:
            # One message. Bokeh then looks for new models once, while the browser is already drawing.
            with pn.io.hold(freeze=True):
                for step in (*changes, self._update_parts, after):
                    try:
                        step()
                    except InputError as error:
                        self.notice.say(error)
        finally:
            self._acting = False

    def _update_parts(self) -> None:
        if self._entries is not self.edits.entries:
            self._entries, self._shown = self.edits.entries, {}
            self.edits.store()
        for number, (update, inputs) in enumerate(self._updates):
            values = [
                widget.value for key, widget in self.widgets.items() if key in inputs and widget.visible
            ]
            if values != self._shown.get(number):
                self._shown[number] = values
                update()
        drawn = [title for title, figure in self.figures.items() if figure is not None]
        self.to_save.visible = bool(offer(self.to_save, drawn))

    @property
    def state(self) -> dict[str, str]:
        """Each control's value, as the text of a link."""
        return {key: as_text(self[key]) for key in self.controls}

    def open(self, link: Mapping[str, Any]) -> str:
        """Show what a link says, with defaults for the rest. Returns what could not be shown."""
        refused = []

        def set_controls() -> None:
            for key, (default, valid) in self.controls.items():
                try:
                    value = as_text(link.get(key, default))
                    value = value if isinstance(default, str) else json.loads(value)
                    if not valid(value):
                        raise ValueError(value)
                    self.widgets[key].value = value
                except (ValueError, TypeError):
                    if key in link:
                        instead = as_text(self[key]) or "none"
                        refused.append(f"{self.results.name} has no {key} {link[key]!r}. This is {instead}.")

        self.update(set_controls)
        return " ".join(refused)

    def watch(self, key: str, widget: Any) -> Any:
        """Make a widget an input. Sliders count once they are let go."""
        self.widgets[key] = widget
        settled = "value_throttled" if "value_throttled" in widget.param else "value"
        widget.param.watch(lambda _: self.act(), settled, precedence=1)
        return widget

    def control(self, key: str, widget: Any, valid: Callable[[Any], bool]) -> Any:
        """Make a widget an input that a link can set to any `valid` value."""
        self.controls[key] = widget.value, valid
        return self.watch(key, widget)

    def select(
        self,
        key: str,
        label: str,
        options: Any,
        first: str | None = None,
        follows: str = "",
        width: int = 170,
    ) -> Any:
        """A menu. If `options` is a function, it is asked again after an edit, and when `follows` changes."""
        widget = pn.widgets.Select(label=label, width=width)

        def choices() -> list[str]:
            return offer(widget, options() if callable(options) else options)

        if first in choices():
            widget.value = first
        self.follow(choices, follows)
        return self.control(key, widget, lambda value: value in choices())

    def slider(self, key: str, label: str, first: float, most: float = 1) -> Any:
        widget = pn.widgets.FloatSlider(label=label, value=first, end=most, step=0.05, width=170, align="end")
        return self.control(key, widget, lambda value: 0 <= value <= most)

    def checkbox(self, key: str, label: str, first: bool) -> Any:
        widget = pn.widgets.Checkbox(label=label, value=first, align="end", margin=12)
        return self.control(key, widget, lambda value: isinstance(value, bool))

    def editor(self) -> str:
        """The name to save an edit under."""
        if not self.who or not (name := self.who().strip()):
            raise InputError("Type your name at the top right first. Each edit is saved with it.")
        return name

    def button(self, label: str, action: Callable[[], Any]) -> pn.widgets.Button:
        return pn.widgets.Button(label=label, on_click=lambda _: self.act(action), align="end")

    def slices(self, most: int) -> Any:
        """A toggle for each slice. The first `most` are on."""
        names = list(self.results.slices)
        widget = ticks(names, names[:most])
        return self.control("slices", widget, lambda own: isinstance(own, list) and set(own) <= set(names))

    def gene(self) -> Any:
        """A search box that starts on the best marker. The control "gene" takes only genes that were measured."""
        if not self.results.genes:
            raise InputError("No genes: these slices came without counts.")
        genes = sorted(self.results.genes, key=str.casefold)  # so that an exact name is the first suggestion
        first = (self.results.top_genes(1) or genes)[0]
        chosen = self.control("gene", pn.widgets.TextInput(value=first), self.results.genes.__contains__)
        search = pn.widgets.AutocompleteInput(label="Gene", options=genes, value=first, width=170)
        search.param.update(restrict=False, case_sensitive=False, min_characters=1 + (len(genes) > 5000))
        pn.bind(lambda typed: self.act(lambda: self.choose_gene(typed)), search, watch=True)
        pn.bind(lambda gene: search.param.update(value=gene), chosen, watch=True)
        return search

    def choose_gene(self, typed: str | None) -> None:
        if typed not in self.results.genes:
            if not (wanted := (typed or "").strip().casefold()):
                return
            spelt = {gene.casefold(): gene for gene in self.results.genes}
            if wanted not in spelt:
                close = get_close_matches(wanted, [name for name in spelt if name[:1] == wanted[0]], 1)
                advice = f" Did you mean {spelt[close[0]]}?" if close else ""
                raise InputError(
                    f"{self.results.name} has no gene {typed!r}.{advice} This is still {self['gene']}."
                )
            typed = spelt[wanted]
        self.set(gene=typed)

    def colorings(self) -> list[str]:
        """The titles of what spots can be coloured by. An edit may add one."""
        return [*self.results.colorings, *([GENE] if self.results.genes else [])]

    def coloring(self) -> list[Any]:
        """Controls for what spots are coloured by. `color` gives their choice."""
        choice = self.select("color", "Colour by", self.colorings)
        if not self.results.genes:
            return [choice]
        search = self.gene()
        search.visible = self.widgets["gene"].visible = choice.rx() == GENE
        return [choice, search]

    @property
    def color(self) -> Any:
        """The column of `obs`, or the values of the gene, to colour by."""
        if self["color"] != GENE:
            return self.column("color")
        gene = self["gene"]
        return pl.Paint.of(self.expression(gene), title=f"{gene}, {self.results.measured.unit}")

    def column(self, key: str) -> str:
        """The column of `obs` that a control names. With no edit, edited domains are the run's."""
        colorings = self.results.colorings
        return colorings.get(self[key]) or colorings.get("Domain", keys.SLICE)

    def figure(self, title: str, draw: Callable[[], Any], *inputs: str, place: Any = None) -> Any:
        """Show what `draw` returns, if anything, as these widgets change. It can be saved under `title`."""
        place = place or Figure()

        def update() -> None:
            try:
                self.figures[title], missing = draw(), None
            except InputError as error:
                self.figures[title], missing = None, error
            place.fill(self.figures[title])
            place.note.say(missing)

        self.follow(update, *inputs)
        return place

    def download(self, label: str, filename: Any, content: Callable[[], bytes]) -> pn.widgets.FileDownload:
        """A button that downloads a file, or says why there is none."""

        def make() -> BytesIO:
            try:
                return BytesIO(content())
            except InputError as error:
                self.notice.say(error)
                raise

        return pn.widgets.FileDownload(callback=make, filename=filename, label=label, align="end")

    def _saving(self) -> pn.Row:
        def button(kind: str) -> pn.widgets.FileDownload:
            name = pn.bind(lambda title: f"{title}.{kind}".lower().replace(" ", "_"), self.to_save)
            return self.download(
                kind.upper(), name, lambda: pl.to_bytes(self.figures[self.to_save.value], kind)
            )

        return pn.Row(self.to_save, *map(button, ("pdf", "svg", "png")), visible=self.to_save.param.visible)


def as_text(value: Any) -> str:
    """A control's value in a link."""
    return value if isinstance(value, str) else json.dumps(value)
