"""How categories, numbers and genes become colours."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from bokeh.palettes import Viridis256

from stkit import _access, keys
from stkit.errors import InputError
from stkit.pl._values import Expression

INK, GREY, SLATE = "#1f2933", "#d5d9de", "#7b8794"
RAMP = list(Viridis256[::5])
# Three sets with no colour in common, all made for colour-blind readers: Okabe and Ito's, and two of Paul Tol's.
DOMAINS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000"]
LABELS = ["#332288", "#DDCC77", "#882255", "#117733", "#CC6677", "#999933", "#AA4499", "#44AA99", "#88CCEE"]
SAMPLES = ["#77AADD", "#EE8866", "#44BB99", "#EEDD88", "#FFAABB", "#BBCC33", "#99DDFF", "#AAAA00"]
NO_VALUE, NOT_MEASURED = "(none)", "not measured"

Colors = Mapping[str, str]


def colors_of(names: Iterable[Any], scheme: list[str] = LABELS) -> dict[str, str]:
    """Numbered groups keep their number's colour whichever others are there. Named ones fill the gaps."""
    names, numbers = [str(name) for name in names], {str(place + 1): place for place in range(255)}
    taken = {numbers[name] for name in names if name in numbers}
    free = (place for place in count() if place not in taken)
    places = [numbers[name] if name in numbers else next(free) for name in names]
    if max(places, default=0) >= len(scheme):
        scheme = scheme + _further_colors()[[DOMAINS, LABELS, SAMPLES].index(scheme) :: 3]
    return {name: scheme[place % len(scheme)] for name, place in zip(names, places, strict=True)}


def _further_colors() -> list[str]:
    """Glasbey's colours, without those that could be taken for one of the three sets' or for grey."""
    from colorcet import b_glasbey_category10 as glasbey

    gaps = _bytes(glasbey)[:, None] - _bytes([*DOMAINS, *LABELS, *SAMPLES, GREY]).astype(int)
    return [shade for shade, gap in zip(glasbey, np.linalg.norm(gaps, axis=2), strict=True) if gap.min() > 50]


def _bytes(shades: Sequence[str]) -> np.ndarray:
    return np.array([[*bytes.fromhex(shade[1:]), 255] for shade in shades], np.uint8)


def _scheme(adata: AnnData, key: str) -> list[str]:
    if key.startswith(keys.DOMAIN) or key in adata.uns.get(keys.UNS, {}).get("domains", ()):
        return DOMAINS
    of_samples = keys.SLICE, keys.STACK, keys.SPECIMEN, keys.DONOR, keys.CONDITION, keys.CENTER_CLUSTER
    return SAMPLES if key in of_samples else LABELS


def palette(adata: AnnData, key: str) -> dict[str, str]:
    """The colour of each category of `obs[key]`. As in scanpy, they are kept in `uns[key + "_colors"]`."""
    column = _access.lookup(adata.obs, key, "obs")
    names, stored = pd.Categorical(column).categories.astype(str), adata.uns.get(f"{key}_colors", ())
    if key == keys.EDITED and keys.DOMAIN in adata.obs:  # edits change its categories at any time
        colors = _inherited(pd.Categorical(column), adata.obs[keys.DOMAIN], palette(adata, keys.DOMAIN))
    elif len(stored) >= len(names):
        return dict(zip(names, map(_as_hex, stored), strict=False))
    else:
        colors = colors_of(names, _scheme(adata, key))
    if column.dtype == "category" and not adata.is_view:  # writing to a view would copy it
        adata.uns[f"{key}_colors"] = list(colors.values())
    return colors


def _inherited(groups: pd.Categorical, domains: pd.Series, colors: Colors) -> dict[str, str]:
    """Each domain's colour goes to the group that holds most of it. The other groups get new colours."""
    shared = pd.DataFrame({"group": groups, "domain": domains.array})[
        :: 1 + len(groups) // 50_000
    ].value_counts()
    heirs: dict[str, str] = {}
    for group, domain in shared[shared > 0].index:
        if str(group) not in heirs and colors[str(domain)] not in heirs.values():
            heirs[str(group)] = colors[str(domain)]
    names = groups.categories.astype(str)
    spare = list(colors_of(range(1, len(colors) + len(names) + 1), DOMAINS).values())[len(colors) :]
    return {name: heirs.get(name) or spare.pop(0) for name in names}


def store_colors(adata: AnnData) -> None:
    """Give the categorical columns of `obs` their colours in `uns`, so that scanpy and squidpy draw the same."""
    for key, column in adata.obs.items():
        if column.dtype == "category" and 0 < len(column.cat.categories) < 256:
            palette(adata, str(key))


def _as_hex(color: Any) -> str:
    if isinstance(color, str) and color.startswith("#") and len(color) == 7:
        return str(color)
    from matplotlib.colors import to_hex

    return to_hex(color)


def rgba(values: np.ndarray, shades: Sequence[str], limits: tuple[float, float]) -> np.ndarray:
    """Bytes of colour, with `shades` spread evenly between `limits`, and grey for NaN."""
    table = _bytes([*shades, GREY])
    places = (values - limits[0]) * (len(shades) / (limits[1] - limits[0]))
    return table[np.nan_to_num(places.clip(0, len(shades) - 1), nan=len(shades)).astype(int)]


@dataclass(frozen=True)
class Key:
    """What a panel's colours mean: a legend of `entries`, a colour bar between `limits`, or both."""

    entries: Colors
    limits: tuple[float, float] | None = None
    title: str = ""


@dataclass(frozen=True)
class Paint:
    """Each spot's value and its colour scale: numbers within `limits`, or places in `colors`.

    A NaN is drawn grey, and is called `missing` in the legend.
    """

    values: np.ndarray
    limits: tuple[float, float] = (0, 1)
    colors: Colors | None = None
    title: str = ""
    missing: str = NO_VALUE
    fitted: bool = False  # whether the limits came from the values

    @classmethod
    def of(cls, values: Any, colors: Colors | None = None, title: str = "") -> "Paint":
        """Paint numbers along a ramp, and anything else as categories."""
        column = pd.Series(values)
        if colors is None and column.dtype.kind in "fiu":
            numbers = column.to_numpy(np.float32, na_value=np.nan)
            some = numbers[np.isfinite(numbers)] if np.isfinite(numbers).any() else np.zeros(1)
            low, high = np.quantile(
                some[:: 1 + len(some) // 50_000], [0.005, 0.995]
            )  # outliers flatten the rest
            high = next(end for end in (high, some.max(), low + 1) if end > low)
            return cls(numbers, (float(low), float(high)), None, title, NOT_MEASURED, fitted=True)
        groups = pd.Categorical(column)
        colors = colors or colors_of(groups.categories)
        places = np.append(pd.Index(list(colors)).get_indexer(groups.categories.astype(str)), -1)
        return cls.coded(np.where(places < 0, np.nan, places)[groups.codes], colors, title)

    @classmethod
    def coded(cls, places: np.ndarray, colors: Colors, title: str = "") -> "Paint":
        """Paint each spot with the entry of `colors` at its place."""
        return cls(places.astype(np.float32), (-0.5, max(len(colors), 1) - 0.5), colors, title)

    def __getitem__(self, rows: Any) -> "Paint":
        return replace(self, values=self.values[rows])

    def only(self, chosen: np.ndarray | None) -> "Paint":
        """Grey out the spots that are not chosen."""
        if chosen is None:
            return self
        missing = "not chosen" + f", or {self.missing}" * bool(np.isnan(self.values[chosen]).any())
        return replace(self, values=np.where(chosen, self.values, np.float32("nan")), missing=missing)

    @property
    def shades(self) -> list[str]:
        """The colours that are spread between `limits`."""
        return RAMP if self.colors is None else list(self.colors.values()) or [GREY]

    @property
    def key(self) -> Key:
        """The colour bar, or the categories that occur."""
        known = ~np.isnan(self.values)
        rest = {} if known.all() else {self.missing: GREY}
        if self.colors is None:
            return Key(rest, self.limits if known.any() else None, self.title)
        entries, used = list(self.colors.items()), np.flatnonzero(np.bincount(self.values[known].astype(int)))
        return Key(dict(entries[place] for place in used) | rest, None, self.title)


def paints(adata: AnnData, colors: Sequence[Any]) -> list[Paint]:
    """Colours from each of `colors`: a column of `obs`, a gene, or one value for each spot."""
    genes = [color for color in colors if isinstance(color, str) and color not in adata.obs]
    found = {}
    if genes:
        names = dict.fromkeys([*adata.obs, *adata.var_names])
        for gene in genes:
            _access.lookup(names, gene, "The list of genes and columns")
        expression = Expression(adata)
        for gene, values in zip(genes, expression(genes).T, strict=True):
            found[gene] = Paint.of(values, title=f"{gene}, {expression.unit}")
    return [
        found[color] if isinstance(color, str) and color in found else _paint(adata, color)
        for color in colors
    ]


def paint(adata: AnnData, color: Any) -> Paint:
    """Colours from a column of `obs`, a gene, or one value for each spot."""
    return paints(adata, [color])[0]


def _paint(adata: AnnData, color: Any) -> Paint:
    if isinstance(color, Paint):
        return color
    if color is None:
        return Paint.coded(np.zeros(adata.n_obs), {"spots": SLATE})
    if not isinstance(color, str):
        if np.shape(color) != (adata.n_obs,):
            raise InputError(f"`color` must be a name, or one value for each of the {adata.n_obs} spots.")
        return Paint.of(color)
    column, title = adata.obs[color], color.replace("_", " ")
    if column.dtype.kind not in "fiu":
        return Paint.of(column, palette(adata, color), title)
    numbers = replace(Paint.of(column, title=title), missing=NO_VALUE)
    return replace(numbers, limits=(0, 1), fitted=False) if color.endswith("confidence") else numbers
