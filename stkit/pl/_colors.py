"""How categories, numbers and genes become colours."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, count
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from bokeh.palettes import Viridis256
from scipy.spatial.distance import cdist

from stkit import _access, keys, pp
from stkit._core.rows import log_normalize, row_sums
from stkit.errors import InputError

INK, GREY, SLATE = "#1f2933", "#d5d9de", "#7b8794"
RAMP = list(Viridis256[::5])
# Three sets with no colour in common, all made for colour-blind readers: Okabe and Ito's, and two of Paul Tol's.
DOMAINS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#000000"]
LABELS = ["#332288", "#ddcc77", "#882255", "#117733", "#cc6677", "#999933", "#aa4499", "#44aa99", "#88ccee"]
SAMPLES = ["#77aadd", "#ee8866", "#44bb99", "#eedd88", "#ffaabb", "#bbcc33", "#99ddff", "#aaaa00"]
_OF_SAMPLES = keys.SLICE, keys.STACK, keys.SPECIMEN, keys.DONOR, keys.CONDITION, keys.CENTER_CLUSTER
NO_VALUE, NOT_MEASURED = "(none)", "not measured"

Colors = Mapping[str, str]


def colors_of(names: Iterable[Any], scheme: list[str] = LABELS) -> dict[str, str]:
    """Numbered groups keep their number's colour whichever others are there. Named ones fill the gaps."""
    names, numbers = [str(name) for name in names], {str(place + 1): place for place in range(255)}
    taken = {numbers.get(name) for name in names}
    free = (place for place in count() if place not in taken)
    places = [numbers[name] if name in numbers else next(free) for name in names]
    if max(places, default=0) >= len(scheme):  # go on with Glasbey's colours that resemble none above
        from colorcet import b_glasbey_category10 as glasbey

        gaps = cdist(_bytes(glasbey), _bytes([*DOMAINS, *LABELS, *SAMPLES, GREY])).min(axis=1)
        scheme = scheme + list(compress(glasbey, gaps > 50))[[DOMAINS, LABELS, SAMPLES].index(scheme) :: 3]
    return {name: scheme[place % len(scheme)] for name, place in zip(names, places, strict=True)}


def palette(adata: AnnData, key: str) -> dict[str, str]:
    """The colour of each category of `obs[key]`. As in scanpy, they are kept in `uns[key + "_colors"]`."""
    column = _access.lookup(adata.obs, key, "obs")
    names, stored = pd.Categorical(column).categories.astype(str), adata.uns.get(f"{key}_colors", ())
    if len(stored) >= len(names):
        from matplotlib.colors import to_hex

        return dict(zip(names, map(to_hex, stored), strict=False))
    of_domains = key.startswith(keys.DOMAIN) or key in adata.uns.get(keys.UNS, {}).get("domains", ())
    colors = colors_of(names, DOMAINS if of_domains else SAMPLES if key in _OF_SAMPLES else LABELS)
    if column.dtype == "category" and not adata.is_view:  # writing to a view would copy it
        adata.uns[f"{key}_colors"] = list(colors.values())
    return colors


def store_colors(adata: AnnData) -> None:
    """Give the categorical columns of `obs` their colours in `uns`, so that scanpy and squidpy draw the same."""
    for key, column in adata.obs.items():
        if column.dtype == "category" and 0 < len(column.cat.categories) < 256:
            palette(adata, str(key))


def _bytes(shades: Sequence[str]) -> np.ndarray:
    return np.array([[*bytes.fromhex(shade[1:]), 255] for shade in shades], np.uint8)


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
            low, high = np.quantile(some[:: 1 + len(some) // 50_000], [0.005, 0.995])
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

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> "Paint":
        return replace(self, values=self.values[rows])

    def only(self, chosen: np.ndarray | None) -> "Paint":
        """Grey out the spots that are not chosen."""
        if chosen is None:
            return self
        if (chosen := np.asarray(chosen, bool)).shape != self.values.shape:
            raise InputError(f"`highlight` must be true or false for each of the {len(self.values)} spots.")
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


class Expression:
    """Genes in log1p counts per 10,000, normalised as they are asked for. Other values stay as they are."""

    def __init__(self, adata: AnnData) -> None:
        self.columns = {gene: column for column, gene in enumerate(adata.var_names)}
        self.measured, self.panel = _access.panels(adata)
        self.totals: np.ndarray | None = None
        try:
            self.matrix = pp.counts(adata)
            self.totals, self.unit = row_sums(self.matrix), "log counts per 10,000"
        except InputError:
            self.matrix, self.unit = _access.matrix(adata), "expression"

    def __call__(self, genes: Sequence[str]) -> np.ndarray:
        """Spots × genes, with NaN where a spot's slice did not measure the gene."""
        columns = [_access.lookup(self.columns, gene, "The list of genes") for gene in genes]
        block = self.matrix[:, columns]
        values = (block if self.totals is None else log_normalize(block, totals=self.totals)).toarray()
        values[~self.measured[:, columns][self.panel]] = np.nan
        return values


def paint(adata: AnnData, color: Any, expression: Callable[[], Expression] | None = None) -> Paint:
    """Colours from a column of `obs`, a gene, or one value for each spot."""
    if isinstance(color, Paint):
        return color
    if color is None:
        return Paint.coded(np.zeros(adata.n_obs), {"spots": SLATE})
    if not isinstance(color, str):
        if np.shape(color) != (adata.n_obs,):
            raise InputError(f"`color` must be a name, or one value for each of the {adata.n_obs} spots.")
        return Paint.of(color)
    if color not in adata.obs:
        _access.lookup(dict.fromkeys([*adata.obs, *adata.var_names]), color, "The list of genes and columns")
        genes = expression() if expression else Expression(adata)
        return Paint.of(genes([color]).ravel(), title=f"{color}, {genes.unit}")
    column, title = adata.obs[color], color.replace("_", " ")
    if color.endswith("confidence") and column.dtype.kind == "f" and column.dropna().between(0, 1).all():
        return Paint(column.to_numpy(np.float32, na_value=np.nan), title=title)
    colors = None if column.dtype.kind in "fiu" else palette(adata, color)
    return replace(Paint.of(column, colors, title), missing=NO_VALUE)
