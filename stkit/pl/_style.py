"""The look that every figure shares, and the panels and layers of a figure."""

from collections.abc import Iterable, Sequence
from textwrap import fill
from typing import Any
from weakref import WeakKeyDictionary

import holoviews as hv
import holoviews.plotting.bokeh
import numpy as np

from stkit import _access
from stkit.errors import InputError
from stkit.pl._colors import INK, Key
from stkit.pl._hooks import Guides, hook_of, options_of, shorten

# HoloViews's number for the options that `style` set
_STYLED: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def sample(count: int, most: int) -> np.ndarray:
    """At most `most` of `count` row numbers, shuffled the same way every time."""
    return np.random.default_rng(0).choice(count, min(count, most), replace=False)


def chosen_slices(rows: dict[str, np.ndarray], names: Any) -> dict[str, np.ndarray]:
    """The rows of the named slices, or of all."""
    if not (names := list(rows) if names is None else np.atleast_1d(names).astype(str).tolist()):
        raise InputError("No slice is selected. Choose at least one.")
    return {name: _access.lookup(rows, name, "The list of slices") for name in names}


def named_axis(axis: str, names: Any, label: str = "", *, room: int = 1000) -> dict[str, Any]:
    """Options for names at 0, 1, 2 and so on along x or down y. They slant if they need over `room` pixels."""
    if not len(names):
        raise InputError(f"There are no groups to draw: {label or 'the column'} has no values.")
    short, ends = shorten(names, 28), (-0.6, len(names) - 0.4)
    options: dict[str, Any] = {"ticks": list(enumerate(short))[:: 1 + len(short) // 200], "label": label}
    slant = 45 * (7 * len(short) * max(map(len, short)) > room)
    options |= {"lim": ends, "rotation": slant} if axis == "x" else {"lim": ends[::-1]}
    return {axis + name: option for name, option in options.items()}


def round_length(most: float) -> tuple[float, str]:
    """The longest scale bar of 1, 2 or 5 × 10ⁿ micrometres that is no longer than `most`, and its label."""
    power = 10.0 ** np.floor(np.log10(most))
    length = max(step * power for step in (1, 2, 5) if step == 1 or step * power <= most)
    return length, f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"


def style(element: Any, **options: Any) -> Any:
    """Set Bokeh options, whichever HoloViews backend is the current one."""
    tools = {"default_tools": ["save"]} if isinstance(element, hv.Element) and element not in _STYLED else {}
    _STYLED[element] = element.opts(backend="bokeh", **tools | options).id
    return element


def is_unchanged(figure: Any) -> bool:
    """Whether a figure has whole panels, with only the layers and options that stkit gave them."""
    styled = figure.traverse(lambda part: isinstance(part, hv.Empty) or _STYLED.get(part, -1) == part.id)
    return all(styled) and all(
        isinstance(own, hv.Empty) or hook_of(own, Guides) for own in panels_of(figure)[0]
    )


def labels(words: Iterable[tuple[Any, Any, Any]], align: str = "center", angle: int = 0) -> hv.Labels:
    """Words on a chart, each given as x, y and text."""
    x, y, texts = np.array(list(words), object).reshape(-1, 3).T
    layer = hv.Labels((x.astype(float), y.astype(float), texts.astype(str)), vdims="text")
    return style(layer, text_align=align, angle=angle, text_font_size="11px", text_color=INK)


def finish(
    figure: Any,
    title: str,
    size: tuple[int, int],
    *,
    key: Key | None = None,
    scale_bar: bool = False,
    **options: Any,
) -> Any:
    """Give one panel its title, frame size, key and the common look."""
    hooks = [*options_of(figure).get("hooks", []), Guides(key or Key({}), scale_bar)]
    title = fill(title, size[0] // 7).replace("{", "{{").replace("}", "}}")  # HoloViews formats titles
    look = {"active_tools": [], "show_legend": False, "shared_axes": False, "toolbar": "left"} | options
    return style(figure, title=title, frame_width=size[0], frame_height=size[1], hooks=hooks, **look)


def grid(panels: Sequence[Any], columns: int, *, linked: bool = False) -> hv.Layout:
    """Panels in rows, under one toolbar."""
    return style(hv.Layout(list(panels)).cols(columns), shared_axes=linked, toolbar="left", title="")


def panels_of(figure: Any) -> tuple[list[Any], int]:
    """A figure's panels, row by row, and the number of columns."""
    return (figure.values(), figure.shape[1]) if isinstance(figure, hv.Layout) else ([figure], 1)


def layers_of(panel: Any) -> list[Any]:
    """A panel's layers, from the lowest."""
    return panel.values() if isinstance(panel, hv.Overlay) else [panel]
