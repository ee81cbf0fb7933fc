"""Which columns of a table are x and y, and in what unit."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stkit.io._text import numbers, plain

XY_IN_NAME = re.compile(r"(?i)(?:^X?|_)(\d+\.?\d*)x(\d+\.?\d*)$")
_UNITS = {r"[uμ]m|microns?|micromet(er|re)s?": 1.0, "mm": 1000.0, "nm": 0.001}
# What a position's heading says besides its axis
_WORDS = "cent(er|re|roid)|global|local|slide|pos(ition)?|coord(inate)?|loc(ation)?|spatial|image|array|cell"
_WORDS += "|coor|sdim|spot|new|adj(usted)?|raw|min|max|pixel|pxl?|infullres|in|s|" + "|".join(_UNITS)
_AXIS = re.compile(rf"({_WORDS})*?(?P<axis>xx?|col|yy?|row|zz?|(?<=spatial)[123]|(?<=coord)[123])({_WORDS})*")
_Y = {"x": "y", "xx": "yy", "col": "row", "1": "2"}
# Of several pairs, the first of these wins: an image's pixels, the slide's frame, centres, and so on.
_PREFERRED = ["fullres|image", "global", "slide", "cent|new|adj", "^x$", "^(?!.*(pixel|px|col))", ""]


def is_axis(name: object) -> bool:
    return bool(_AXIS.fullmatch(plain(name)))


def axes(headings: Iterable[Any], spatial_key: str | None = None) -> list[Any]:
    """The headings of x and y, or none. They differ in the axis alone. `spatial_key` names them, as 'u,v'."""
    given = {plain(name): name for name in headings}
    if spatial_key:
        named = [given[name] for name in map(plain, spatial_key.split(",")) if name in given]
        return named if len(named) == 2 else []
    pairs = {}
    for name, x in given.items():
        if (found := _AXIS.fullmatch(name)) and found["axis"] in _Y:
            y = name[: found.start("axis")] + _Y[found["axis"]] + name[found.end("axis") :]
        else:  # among unknown words, x must stand alone
            y = plain(re.sub(r"(?<![A-Za-z])[xX](?![a-z])", "y", str(x)))
        if y != name and y in given and not re.search("min|max|array|local|umap|tsne|pca", name):
            pairs[name] = [x, given[y]]
    return next((pairs[name] for kind in _PREFERRED for name in pairs if re.search(kind, name)), [])


def um_per_unit(name: object) -> float:
    """Micrometres in the unit that a heading ends with, or NaN."""
    return next((size for unit, size in _UNITS.items() if re.search(f"({unit})$", plain(name))), np.nan)


def xy_of(table: pd.DataFrame, columns: list[Any], path: Path) -> np.ndarray:
    return np.column_stack([numbers(table[axis], path) for axis in columns])


def xy_in_names(names: pd.Index) -> np.ndarray:
    """Positions from names like 10x13, and NaN for other names."""
    return names.str.extract(XY_IN_NAME.pattern).to_numpy(float)
