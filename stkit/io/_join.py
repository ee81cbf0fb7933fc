"""Positions and labels, joined to spots on the column whose values name them."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys
from stkit.errors import InputError
from stkit.io import _axes
from stkit.io._text import MISSING, examples, heading, is_number, logger, numbers, plain, read_table
from stkit.pp._genes import is_row_numbers

UNPLACED = "without_position"
# Plain headings of names
NAMES = r"unnamed0|index|rownames?|v1|(cell|spot|bead|entity|object|gene|feature)?(barcode|symbol)?(id|name|number)?s?"
_VISIUM = ["barcode", "in_tissue", "array_row", "array_col", "pxl_row_in_fullres", "pxl_col_in_fullres"]
_LABELS = "labels? (manual)?annotations? groundtruth layers? regions? domains? celltypes? clusters?"
_ST_GRID = "x,y"  # ST spots are named by their place in the array
# R turns AAAC-1 into AAAC.1 and 10x13 into X10x13, and a spreadsheet may write 12 as 12.0.
_DECORATION = r"^X(?=\d)|(?<=\D)[-.]1$|\.0$"


def read_positions(
    path: Path, spatial_key: str | None = None, keep: Any = ()
) -> tuple[pd.DataFrame, list[Any]]:
    """A coordinates file, and its columns of x and y."""
    table = read_table(path, "a table of positions", keep=keep)
    if all(re.fullmatch(r"v?\d?", plain(name)) for name in table):
        layouts = {2: ["x", "y"], 3: ["barcode", "x", "y"], 6: _VISIUM}
        table.columns = layouts.get(table.shape[1], table.columns)
    if not (axes := _axes.axes(table, spatial_key)):
        raise _axes.no_axes(path, table)
    first = table[axes].iloc[0].astype(str)
    units = not any(is_number(cell) or cell in MISSING for cell in first)  # or a row of types
    return table.iloc[int(units) :], axes


def match_rows(names: pd.Index, table: pd.DataFrame, path: Path, key: Any = None) -> tuple[np.ndarray, Any]:
    """Each name's row in `table`, or -1, and the column that names most spots, if any. `key` says which."""
    columns = [key] if key is not None else [name for name in table if not _axes.is_axis(name)]
    columns.sort(key=lambda name: (is_row_numbers(table[name]), not re.fullmatch(NAMES, plain(name))))
    options = {name: table[name] for name in columns}
    grid = [heading(table, axis) for axis in "xy"]
    if all(grid) and np.isfinite(_axes.xy_in_names(names[:1])).all():
        x, y = (
            pd.Series(axis).round().astype("Int64").astype(str) for axis in _axes.xy_of(table, grid, path).T
        )
        options[_ST_GRID] = x + "x" + y
    best: tuple[np.ndarray, Any] = np.full(len(names), -1), None
    for loosely in (False, True):
        ours = names.str.replace(_DECORATION, "", regex=True) if loosely else names
        for name, column in options.items():
            if (best[0] >= 0).sum() >= min(len(names), len(table)) or (ours.has_duplicates and loosely):
                break
            theirs = pd.Index(column.astype(str), dtype=object)
            theirs = theirs.str.replace(_DECORATION, "", regex=True) if loosely else theirs
            first = np.arange(len(theirs)) if theirs.is_unique else np.flatnonzero(~theirs.duplicated())
            at = (theirs if theirs.is_unique else theirs[first]).get_indexer(ours)
            if (at >= 0).sum() > (best[0] >= 0).sum():
                best, chosen, spelt = (np.where(at >= 0, first[at], -1), name), theirs, ours
    if best[1] is not None and chosen.has_duplicates:
        clash = chosen.duplicated() & chosen.isin(spelt) & ~table.duplicated().to_numpy()
        if clash.any():
            raise InputError(
                f"{path} lists {examples(chosen[clash])} twice, differently. Keep one row a spot, "
                "or name the column of spot names as `barcode_key`."
            )
    return best


def _no_match(path: Path, names: pd.Index, column: pd.Series, found: int) -> InputError:
    return InputError(
        f"{path} names {found or 'none'} of the slice's {len(names)} spots: it has {examples(column)}, and the "
        f"spots are {examples(names)}. Check that it belongs to this slice and names spots in the same way. "
        "If it does, name its column of spot names as `barcode_key`."
    )


def _position_rows(
    names: pd.Index, table: pd.DataFrame, axes: list[Any], path: Path, *, named: bool, partial: bool
) -> tuple[np.ndarray, Any]:
    """Each spot's row in a table of positions, or -1, and the column of names, if any.

    Rows are taken in order only if one side has no names. `partial` allows a table of only some spots.
    """
    others = table.drop(columns=[name for name in table if name in axes or _axes.is_axis(name)])
    numbered = is_row_numbers(names)
    rows, key = match_rows(names, table, path) if named else (np.full(len(names), -1), None)
    found = np.sum(rows >= 0)
    if found == len(names):
        return rows, key
    ids = [name for name in others if others[name].is_unique and re.fullmatch(NAMES, plain(name))]
    nameless = (key is None or numbered or key == _ST_GRID) and all(
        is_row_numbers(others[name]) for name in ids
    )
    header = len(table) == len(names) + 1 and list(table.iloc[0]) == ["0", "1"]  # as pandas writes it
    if len(table) - header == len(names) and (
        not named or (nameless and (numbered or _holds_no_names(others)))
    ):
        if not any(_is_shuffled(others[name]) for name in ids) and (key != _ST_GRID or plain(axes[0]) == "x"):
            key = next((name for name in ids if not is_row_numbers(others[name])), None)
            return header + _in_order(names, _axes.xy_of(table, axes, path)[header:]), key
    if not named or (key is None and _holds_no_names(others)):
        raise InputError(
            f"{path} has {len(table)} positions {'without names ' * named}for {len(names)} spots"
            f"{' without names, perhaps in another order' * (not named)}. Give both files a column of barcodes."
        )
    # Numbers match by chance: 0, 1, 2 and 1, 2, 3 share most of theirs.
    shifted = numbered and (rows[0] < 0 or found < len(table))
    enough = found >= 0.9 * min(len(names), len(table)) and (
        partial or key == _ST_GRID or found >= 0.7 * len(names)
    )
    if shifted or not enough:
        raise _no_match(path, names, table.get(key, table.iloc[:, 0]), found)
    return rows, key


def _holds_no_names(table: pd.DataFrame) -> bool:
    """Whether no column could name the rows, other than by counting them."""
    return all(is_row_numbers(column) or not column.is_unique for _, column in table.items())


def _is_shuffled(column: pd.Series) -> bool:
    """Whether a column numbers its rows in another order than theirs."""
    values = pd.to_numeric(column, errors="coerce")
    return values.notna().all() and not values.is_monotonic_increasing


def _in_order(names: pd.Index, xy: np.ndarray) -> np.ndarray:
    """Rows as they come, unless the names spell these very positions and so tell the true order."""
    spelt = _axes.xy_in_names(names)
    ours, theirs = (np.lexsort(points.round(3).T) for points in (spelt, xy))
    return theirs[np.argsort(ours)] if np.allclose(spelt[ours], xy[theirs], atol=1e-3) else np.arange(len(xy))


def join_positions(
    adata: AnnData,
    table: pd.DataFrame,
    axes: list[Any],
    path: Path,
    *,
    barcode_key: str | None = None,
    named: bool = True,
    partial: bool = False,
) -> AnnData:
    """Give spots their rows of a table of positions. Spots that are not `named` take its names."""
    if barcode_key and named:
        _access.lookup(table, barcode_key, str(path))
        rows, key = match_rows(adata.obs_names, table, path, barcode_key)
        if key is None:
            raise _no_match(path, adata.obs_names, table[barcode_key], 0)
    else:
        rows, key = _position_rows(adata.obs_names, table, axes, path, named=named, partial=partial)
    table = table.iloc[np.where(rows >= 0, rows, max(rows.max(), 0))]
    if not named and key is not None:
        adata.obs_names = pd.Index(table[key].astype(str), dtype=object).rename(None)
    annotate(adata, table.drop(columns=[*axes, key], errors="ignore"), path)
    return place(adata, np.where(rows[:, None] >= 0, _axes.xy_of(table, axes, path), np.nan), path, axes[0])


def annotate(adata: AnnData, table: pd.DataFrame, path: Path) -> None:
    """Put a table's columns in `obs`, as numbers or as categories."""
    for name, column in table.items():
        if plain(name) in ("", "barcode") or name in adata.obs or not isinstance(name, str):
            continue
        values: Any = (
            pd.Categorical(column.mask(column.isin(MISSING))) if column.dtype != bool else column.to_numpy()
        )
        if not re.fullmatch(NAMES, plain(name)) and not re.match(r"0\d", str(column.iloc[0])):
            with suppress(InputError):
                values = pd.to_numeric(
                    numbers(column, path, table.attrs.get("separator")), downcast="integer"
                )
        adata.obs[heading(_VISIUM, re.escape(plain(name))) or name] = values


def place(adata: AnnData, xy: np.ndarray, path: Path, x_heading: object = "") -> AnnData:
    """Give spots their positions, in the heading's unit. Those without one are left out and reported."""
    placed = np.isfinite(xy).all(axis=1)
    if not placed.any():
        raise InputError(f"{path} gives no spot a position. Check that it belongs to this slice.")
    if np.isfinite(unit := _axes.um_per_unit(x_heading)):
        adata.obs[keys.UM_PER_UNIT] = unit
    adata.obsm[keys.SPATIAL] = xy
    adata.uns[UNPLACED] = int(np.sum(~placed))
    if placed.all():
        return adata
    logger.warning(
        "%s has no position for %d of %d spots, such as %s. They are left out.",
        *(path, np.sum(~placed), len(xy), examples(adata.obs_names[~placed])),
    )
    return adata[placed].copy()


def read_labels(path: Path, names: pd.Index) -> pd.Categorical:
    """Each spot's label, missing where the file gives none."""
    table = read_table(path, "a table of labels", known=names, ragged=True)
    rows, key = match_rows(names, table, path)
    found = np.sum(rows >= 0)
    if not found or (is_row_numbers(names) and rows[0] < 0 and found < len(table)):
        raise _no_match(path, names, table.get(key, table.iloc[:, 0]), found)
    others = [name for name in table if name != key and plain(name) and not is_row_numbers(table[name])]
    others = others or [name for name in table if name != key]
    named = [
        name for kind in _LABELS.split() if (name := heading(table.columns.drop(key, errors="ignore"), kind))
    ]
    if not named and len(others) != 1:
        raise InputError(f"{path} has no clear column of labels among {others}. Name that column 'label'.")
    text = table[(named or others)[0]].astype("string").str.replace("\xa0", " ")
    labels = pd.Categorical(text.mask(text.isin(MISSING)).astype(object)).take(rows, allow_fill=True)
    if labels.isna().all():
        raise InputError(f"{path} gives no spot a label. Fill in its label column, or leave the file out.")
    if found < min(len(names), len(table)):
        logger.warning(
            "%s: %d rows name no spot, and %d spots have no row.",
            path,
            len(table) - found,
            len(names) - found,
        )
    return labels.remove_unused_categories()
