"""Positions and labels, joined to spots by name."""

import re
from collections.abc import Container
from pathlib import Path

import numpy as np
import pandas as pd

from stkit.errors import InputError
from stkit.io._text import MISSING, NAME_COLUMN, logger, numbers, read_table

# Headings of x, after `plain`, from the most to the least preferred, with the headings of y
_XY = "center?globalpx center?globalmm ?globalpx ?slidemm ?centroid centroid? center? new? ? ?coord"
_XY += " ?coordinate ?um coord? spatial? ?pos pos? ?position global? pixel? ?pixel"
_AXES = {"pxlcolinfullres": "pxlrowinfullres", "imagecol": "imagerow", "spatial1": "spatial2"}
_AXES |= {form.replace("?", "x"): form.replace("?", "y") for form in _XY.split()} | {"col": "row"}
_VISIUM = ["barcode", "intissue", "arrayrow", "arraycol", "pxlrowinfullres", "pxlcolinfullres"]
_LABELS = "labels? (manual)?annotations? groundtruth layers? regions? domains? celltypes? clusters?"
_AXIS_COLUMNS = [*_AXES, *_AXES.values(), "z"]
_USEFUL = re.compile("|".join([*_AXIS_COLUMNS, NAME_COLUMN.pattern, *_VISIUM, "fov|selected|area(um2)?"]))


def examples(names: pd.Index | pd.Series) -> str:
    return ", ".join(repr(str(name)) for name in np.asarray(names)[:2])


def axes(columns: Container[str]) -> list[str]:
    """The columns that hold x and y, if there are any."""
    return next(([x, y] for x, y in _AXES.items() if x in columns and y in columns), [])


def xy_of(table: pd.DataFrame, path: Path) -> np.ndarray:
    return np.column_stack([numbers(table[axis], path, table.attrs.get("separator")) for axis in axes(table)])


def xy_in_names(names: pd.Index) -> np.ndarray:
    """Positions from names like 10x13, and NaN for other names."""
    return names.str.extract(r"(?i)(?:^X?|_)(\d+\.?\d*)x(\d+\.?\d*)$").to_numpy(float)


def read_positions(path: Path) -> pd.DataFrame:
    """A coordinates file, in which `axes` finds x and y."""
    table = read_table(path, "a table of positions", keep=_USEFUL)
    unnamed = [name for name in table if isinstance(name, int) or name in ("", "0", "1", "v1", "v2")]
    if not axes(table) and len(unnamed) == table.shape[1]:
        layouts = {2: ["x", "y"], 3: ["barcode", "x", "y"], 6: _VISIUM}
        table.columns = layouts.get(table.shape[1], table.columns)
    if not axes(table):
        raise InputError(
            f"{path} has no columns for x and y; it has {', '.join(map(str, table.columns[:8]))}. "
            "Give it the header barcode,x,y."
        )
    return table


def match_rows(names: pd.Index, table: pd.DataFrame, path: Path) -> tuple[np.ndarray, object]:
    """Each name's row in `table`, or -1, and the column that held the names; None if there is none."""
    named = [column for column in table if column != "" and NAME_COLUMN.fullmatch(str(column))]
    rest = [column for column in table if column == "" or not _USEFUL.fullmatch(str(column))]
    options = {column: table[column].astype(str) for column in named + rest}
    if {"x", "y"} <= set(table) and np.isfinite(xy_in_names(names[:1])).all():  # ST spots go by grid position
        x, y = (
            pd.to_numeric(table[axis], errors="coerce").round().astype("Int64").astype(str) for axis in "xy"
        )
        options["x"] = x + "x" + y
    best: tuple[np.ndarray, object] = (np.full(len(names), -1), None)
    # R turns AAAC-1 into AAAC.1 and 10x13 into X10x13, and a spreadsheet may write 12 as 12.0.
    for loosen in (None, r"^X(?=\d)|[-.]1$|\.0$"):
        ours = names.str.replace(loosen, "", regex=True) if loosen else names
        for column, text in options.items():
            theirs = pd.Index(text.str.replace(loosen, "", regex=True) if loosen else text)
            first = np.arange(len(theirs)) if theirs.is_unique else np.flatnonzero(~theirs.duplicated())
            at = (theirs if theirs.is_unique else theirs[first]).get_indexer(ours)
            if (at >= 0).sum() > (best[0] >= 0).sum() and not (loosen and ours.has_duplicates):
                best, chosen = (np.where(at >= 0, first[at], -1), column), theirs
            if (best[0] >= 0).sum() == min(len(names), len(table)):
                break
        if best[1] is not None:
            break
    if best[1] is not None and chosen.has_duplicates:
        clash = chosen.duplicated() & chosen.isin(ours) & ~table.duplicated().to_numpy()
        if clash.any():
            raise InputError(
                f"{path} lists {examples(chosen[clash])} twice, differently. Keep one row a spot."
            )
    return best


def no_match(path: Path, names: pd.Index, table: pd.DataFrame) -> InputError:
    return InputError(
        f"{path} names none of the slice's spots: its rows start with {examples(table.iloc[:, 0])}, and the "
        f"spots are {examples(names)}. Check that it belongs to this slice and has a column of barcodes."
    )


def is_row_numbers(names: pd.Index | pd.Series) -> bool:
    return any(all(str(name) == str(n) for n, name in enumerate(names, start)) for start in (0, 1))


def position_rows(names: pd.Index, table: pd.DataFrame, path: Path) -> np.ndarray:
    """Each spot's row in a table of positions, or -1. Only a table without names is taken in order."""
    rows, key = match_rows(names, table, path)
    nameless = all(is_row_numbers(table[column]) for column in table if column not in _AXIS_COLUMNS)
    by_chance = axes(table) == ["x", "y"] if key == "x" else is_row_numbers(names)
    if key is not None and not (nameless and by_chance and len(table) == len(names) and (rows < 0).any()):
        return rows
    if not nameless:
        raise no_match(path, names, table)
    header = len(table) == len(names) + 1 and list(table.iloc[0]) == ["0", "1"]  # as pandas writes it
    if len(table) - header != len(names):
        raise InputError(
            f"{path} has {len(table)} positions without names for {len(names)} spots. "
            "Give it the columns barcode,x,y."
        )
    # Names that spell these very positions tell the true order.
    rows, given, spelt = np.arange(header, len(table)), xy_of(table, path)[header:], xy_in_names(names)
    ours, theirs = (np.lexsort(xy.round(3).T) for xy in (spelt, given))
    return rows[theirs[np.argsort(ours)]] if np.allclose(spelt[ours], given[theirs], atol=1e-3) else rows


def read_labels(path: Path, names: pd.Index) -> pd.Categorical:
    """Each spot's label, missing where the file gives none."""
    table = read_table(path, "a table of labels", known=names, ragged=True)
    rows, key = match_rows(names, table, path)
    if key is None:
        raise no_match(path, names, table)
    others = [column for column in table if column not in (key, "")]
    named = [column for kind in _LABELS.split() for column in others if re.fullmatch(kind, str(column))]
    if not named and len(others) != 1:
        raise InputError(f"{path} has no clear column of labels among {others}. Name that column 'label'.")
    text = table[(named or others)[0]].astype("string").str.replace("\xa0", " ")
    labels = pd.Categorical(text.mask(text.isin(MISSING)).astype(object)).take(rows, allow_fill=True)
    if labels.isna().all():
        raise InputError(f"{path} gives no spot a label. Fill in its label column, or leave the file out.")
    if (rows < 0).any() and (unused := len(table) - np.sum(rows >= 0)) > 0:
        logger.warning("%s: %d rows name no spot, and %d spots have no row.", path, unused, np.sum(rows < 0))
    return labels.remove_unused_categories()
