"""Positions and labels, joined to spots on the column whose values name them."""

import re
from contextlib import suppress
from itertools import product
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
_NAME = re.compile(
    r"unnamed0|index|rownames?|v1|(cell|spot|bead|entity|object|gene|feature)?(barcode|symbol)?(id|name|number)?s?"
)
_VISIUM = ["barcode", "in_tissue", "array_row", "array_col", "pxl_row_in_fullres", "pxl_col_in_fullres"]
_LABELS = "labels? (manual)?annotations? groundtruth layers? regions? domains? celltypes? clusters?"
_ST_GRID = "x,y"  # ST spots are named by their place in the array
# R turns AAAC-1 into AAAC.1 and 10x13 into X10x13, and a spreadsheet may write 12 as 12.0.
_DECORATION = r"^X(?=\d)|(?<=\D)[-.]1$|\.0$"


def is_name(column: object) -> bool:
    """Whether a heading is a usual one for names."""
    return bool(_NAME.fullmatch(plain(column)))


def read_positions(
    path: Path, spatial_key: str | None = None, keep: Any = ()
) -> tuple[pd.DataFrame, list[Any]]:
    """A coordinates file, and its columns of x and y."""
    table = read_table(path, "a table of positions", keep=keep)
    if all(re.fullmatch(r"v?\d?", plain(name)) for name in table):
        first = table.iloc[:, 0].astype(str)
        named = not is_number(first.iloc[-1]) or (first.is_unique and first.str.isdigit().all())
        layouts = {2: ["x", "y"], 3: ["x", "y", "z"]}
        layouts |= {3: ["barcode", "x", "y"], 4: ["barcode", "x", "y", "z"], 6: _VISIUM} if named else {}
        table.columns = layouts.get(table.shape[1], table.columns)
    if not (axes := _axes.axes(table, spatial_key)):
        raise _axes.no_axes(path, table)
    first = table[axes].iloc[0].astype(str)
    units = not any(is_number(cell) or cell in MISSING for cell in first)  # or a row of types
    return table.iloc[int(units) :], axes


def match_rows(names: pd.Index, table: pd.DataFrame, path: Path, key: Any = None) -> tuple[np.ndarray, Any]:
    """Each name's row in `table`, or -1, and the column that names most spots, if any. `key` says which."""
    columns = [key] if key is not None else [name for name in table if not _axes.is_axis(name)]
    columns.sort(key=lambda name: (is_row_numbers(table[name]), not is_name(name)))
    # Names are text or whole numbers, so columns of other numbers are not worth comparing.
    options = {name: table[name] for name in columns if table[name].dtype.kind != "f" or is_name(name)}
    grid = [heading(table, axis) for axis in "xy"]
    if all(grid) and np.isfinite(_axes.xy_in_names(names[:1])).all():
        places = _axes.xy_of(table, grid, path).tolist()
        options[_ST_GRID] = pd.Series([f"{x:.0f}x{y:.0f}" for x, y in places])
    if columns and np.array_equal(table[columns[0]], names):  # they may then repeat, as between sections
        return np.arange(len(names)), columns[0]
    rows, key, most = np.full(len(names), -1), None, min(len(names), len(table))
    for loosely, name in product((False, True), options):
        ours, theirs = names, pd.Index(options[name].astype(str), dtype=object)
        if loosely:
            ours, theirs = (text.str.replace(_DECORATION, "", regex=True) for text in (ours, theirs))
        first = np.arange(len(theirs)) if theirs.is_unique else np.flatnonzero(~theirs.duplicated())
        at = (theirs if theirs.is_unique else theirs[first]).get_indexer(ours)
        if np.sum(at >= 0) > np.sum(rows >= 0) and not (loosely and ours.has_duplicates):
            rows, key = np.where(at >= 0, first[at], -1), name
            twice = (
                []
                if theirs.is_unique
                else theirs[theirs.duplicated() & theirs.isin(ours) & ~table.duplicated().to_numpy()]
            )
        if np.sum(rows >= 0) >= most:
            break
    if key is not None and len(twice):
        raise InputError(
            f"{path} lists {examples(twice)} twice, differently. Keep one row a spot, "
            "or name the column of spot names as `barcode_key`."
        )
    return rows, key


def _no_match(path: Path, names: pd.Index, column: pd.Series, found: int) -> InputError:
    return InputError(
        f"{path} names {found or 'none'} of the slice's {len(names)} spots: it has {examples(column)}, and the "
        f"spots are {examples(names)}. Check that it belongs to this slice and names spots in the same way. "
        "If it does, name its column of spot names as `barcode_key`."
    )


def _names_rows(table: pd.DataFrame, name: Any) -> bool:
    """Whether a column could be a list of spots."""
    words = not is_number(str(table[name].iloc[0]))
    return (words or is_name(name)) and not _axes.is_axis(name) and table[name].is_unique


def _rows_in_order(
    names: pd.Index, table: pd.DataFrame, xy: np.ndarray, ids: list[Any], path: Path
) -> np.ndarray:
    """Rows as they come, unless the names spell these very positions and so tell the true order."""
    header = int(len(table) == len(names) + 1 and xy[0].tolist() == [0, 1])  # as pandas writes it
    numbering = [pd.to_numeric(table[name], errors="coerce").dropna() for name in ids]
    if len(table) - header != len(names) or not all(values.is_monotonic_increasing for values in numbering):
        raise InputError(
            f"{path} has {len(table)} positions for {len(names)} spots, and neither names nor order can pair them. "
            "Give both files a column of the same barcodes."
        )
    spelt, xy = _axes.xy_in_names(names), xy[header:]
    ours, theirs = (np.lexsort(points.round(3).T) for points in (spelt, xy))
    if np.allclose(spelt[ours], xy[theirs], atol=1e-3):
        return header + theirs[np.argsort(ours)]
    logger.warning("%s shares no spot names with the counts, so its rows are taken in order.", path)
    return header + np.arange(len(xy))


def join_positions(
    adata: AnnData,
    table: pd.DataFrame,
    axes: list[Any],
    path: Path,
    barcode_key: str | None = None,
    *,
    named: bool = True,
) -> AnnData:
    """Give spots their rows of a table of positions: by name, or in order if one side has none.

    Spots that are not `named` take the table's names. A join on `barcode_key` may leave any number out.
    """
    names, xy = adata.obs_names, _axes.xy_of(table, axes, path)
    if barcode_key:
        _access.lookup(table, barcode_key, str(path))
    rows, key = match_rows(names, table, path, barcode_key) if named else (np.full(len(names), -1), None)
    found = int(np.sum(rows >= 0))
    if found < len(names) and not (barcode_key and found):
        ids = [name for name in table if name not in axes and (name == key or _names_rows(table, name))]
        numbered = is_row_numbers(names)
        only_counted = all(is_row_numbers(table[name]) for name in ids)
        same_length = len(table) == len(names) and (numbered or (key == _ST_GRID and plain(axes[0]) == "x"))
        # Row numbers match by chance: 0, 1, 2 and 1, 2, 3 share most of theirs.
        shifted = numbered and (rows[0] < 0 or found < len(table))
        if not named or (only_counted and (not found or same_length)):
            rows = _rows_in_order(names, table, xy, ids, path)
            key = min(ids, key=lambda name: is_row_numbers(table[name]), default=None)
        elif (
            shifted
            or found < 0.9 * min(len(names), len(table))
            or (found < 0.7 * len(names) and key != _ST_GRID)
        ):
            raise _no_match(path, names, table.get(key, table.iloc[:, 0]), found)
    table = table.iloc[np.where(rows >= 0, rows, rows.max())]
    if not named and key is not None and table[key].is_unique:
        adata.obs_names = pd.Index(table[key].astype(str).to_numpy(object), dtype=object)
    table = table.rename(columns={"selected": "in_tissue"})  # ST's word for it
    annotate(adata, table.drop(columns=[*axes, key], errors="ignore"), path)
    return place(adata, np.where(rows[:, None] >= 0, xy[rows], np.nan), path, axes[0])


def annotate(adata: AnnData, table: pd.DataFrame, path: Path) -> None:
    """Put a table's columns in `obs`, as numbers or as categories."""
    for name, column in table.items():
        if plain(name) in ("", "barcode") or name in adata.obs or not isinstance(name, str):
            continue
        values: Any = column.mask(column.isin(MISSING)).astype("category").array
        if not is_name(name) and not re.match(r"0\d", str(column.iloc[0])):
            with suppress(InputError):
                values = numbers(column, path, table.attrs.get("separator"))
                values = pd.to_numeric(values, downcast="integer")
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
    found = int(np.sum(rows >= 0))
    if not found or (is_row_numbers(names) and rows[0] < 0 and found < len(table)):
        raise _no_match(path, names, table.get(key, table.iloc[:, 0]), found)
    others = [name for name in table if name not in (key, "")]
    named = [name for kind in _LABELS.split() if (name := heading(others, kind))]
    if not named and len(others) != 1:
        raise InputError(f"{path} has no clear column of labels among {others}. Name that column 'label'.")
    text = table[(named or others)[0]].astype("string").str.normalize("NFC").str.replace("\xa0", " ")
    labels = pd.Categorical(text.mask(text.isin(MISSING)).astype(object)).take(rows, allow_fill=True)
    if labels.isna().all():
        raise InputError(f"{path} gives no spot a label. Fill in its label column, or leave the file out.")
    if found < min(len(names), len(table)):
        unused, unlabelled = len(table) - found, len(names) - found
        logger.warning("%s: %d rows name no spot, and %d spots have no row.", path, unused, unlabelled)
    return labels.remove_unused_categories()
