"""Positions and labels, joined to spots on the column whose values name them."""

import json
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
from stkit.io import _axes, _text
from stkit.io._locate import Located
from stkit.io._text import MISSING, examples, heading, is_number, logger, plain
from stkit.pp._genes import is_row_numbers

UNPLACED = "without_position"
_NAME = r"unnamed0|index|rownames?|v1|(cell|spot|bead|entity|object|gene|feature)?(barcode|symbol)?(id|name|number)?s?"
_VISIUM = ["barcode", "in_tissue", "array_row", "array_col", "pxl_row_in_fullres", "pxl_col_in_fullres"]
_IN_MICROMETRES = {("merscope", "center_x"), ("tenx", "x_centroid")}
_LABELS = "labels? (manual)?annotations? groundtruth layers? regions? domains? celltypes? clusters?"
_ST_GRID = "x,y"  # ST spots are named by their place in the array
# R turns AAAC-1 into AAAC.1 and 10x13 into X10x13, and a spreadsheet may write 12 as 12.0.
_DECORATION = r"^X(?=\d)|(?<=\D)[-.]1$|\.0$"


def is_name(column: object) -> bool:
    """Whether a heading is a usual one for names."""
    return bool(re.fullmatch(_NAME, plain(column)))


def lists_names(column: pd.Series) -> bool:
    """Whether a column could name its rows: it holds words or whole numbers, and another in each row."""
    fractions = (is_number(cell) and not cell.isdigit() for cell in map(str, column))
    return column.is_unique and not _axes.is_axis(column.name) and not any(fractions)


def read_positions(found: Located) -> pd.DataFrame:
    """The coordinates file, which has columns of x and y."""
    path = found.files["coordinates"]
    if ".geojson" in path.suffixes:
        return _cell_centres(path)

    def keep(head: list[Any]) -> list[Any]:
        """An imager's table has dozens of measurements, which are not read."""
        axes = _axes.axes(head, found.spatial_key)
        if not axes or (found.kind != "cosmx" and (found.kind, axes[0]) not in _IN_MICROMETRES):
            return head
        cosmx = [name for name in head if found.kind == "cosmx" and plain(name) in ("fov", "area", "areaum2")]
        return [name for name in head if is_name(name) or name in (head[0], *axes, *cosmx, *found.not_genes)]

    table = _text.read_table(path, "a table of positions", keep=keep)
    if all(re.fullmatch(r"v?\d?", plain(name)) for name in table):
        layouts = {2: ["x", "y"], 3: ["x", "y", "z"]}
        if not is_number(str(table.iloc[-1, 0])) or lists_names(table.iloc[:, 0]):
            layouts |= {3: ["barcode", "x", "y"], 4: ["barcode", "x", "y", "z"], 6: _VISIUM}
        table.columns = layouts.get(table.shape[1], table.columns)
    if not (axes := _axes.axes(table, found.spatial_key)):
        raise InputError(
            f"{path} has no columns for x and y among {examples(table, 8)}. "
            "Head them x and y, or name them as `spatial_key`, like 'u,v'."
        )
    units = not any(is_number(cell) or cell in MISSING for cell in map(str, table[axes].iloc[0]))  # or types
    return table.iloc[int(units) :].rename(columns={"selected": "in_tissue"})  # ST's word for it


def _cell_centres(path: Path) -> pd.DataFrame:
    """The centroids of Space Ranger's cell outlines, in the image's pixels, under their barcodes."""
    from shapely import centroid, geometry, get_x, get_y

    with _text.reading(path, "cell outlines"), _text.open_text(path) as stream:
        cells = json.load(stream)["features"]
        centres = centroid([geometry.shape(cell["geometry"]) for cell in cells])
        names = [f"cellid_{int(cell['properties']['cell_id']):09d}-1" for cell in cells]
        return pd.DataFrame({"barcode": names, "x": get_x(centres), "y": get_y(centres)})


def match_rows(names: pd.Index, table: pd.DataFrame, path: Path, key: Any = None) -> tuple[np.ndarray, Any]:
    """Each name's row in `table`, or -1, and the column that names most spots, if any. `key` says which."""
    columns = [key] if key is not None else [name for name in table if not _axes.is_axis(name)]
    columns.sort(key=lambda name: (is_row_numbers(table[name]), not is_name(name)))
    if columns and np.array_equal(table[columns[0]], names):  # they may then repeat, as between sections
        return np.arange(len(names)), columns[0]
    # Names are text or whole numbers, so columns of other numbers are not worth comparing.
    options = {name: table[name] for name in columns if table[name].dtype.kind != "f" or is_name(name)}
    if all(grid := [heading(table, axis) for axis in "xy"]) and _axes.XY_IN_NAME.search(names[0]):
        options[_ST_GRID] = pd.Series([f"{x:.0f}x{y:.0f}" for x, y in _axes.xy_of(table, grid, path)])
    rows, key, twice = np.full(len(names), -1), None, pd.Index([])
    for loosely, name in product((False, True), options):
        ours, theirs = names, pd.Index(options[name].astype(str), dtype=object)
        if loosely:
            ours, theirs = (
                _text.composed(t).str.replace(_DECORATION, "", regex=True) for t in (ours, theirs)
            )
        repeats = theirs.duplicated()
        at = np.r_[np.flatnonzero(~repeats), -1][theirs[~repeats].get_indexer(ours)]
        if np.sum(at >= 0) > np.sum(rows >= 0) and not (loosely and ours.has_duplicates):
            rows, key = at, name
            twice = theirs[repeats & theirs.isin(ours) & ~table.duplicated()] if repeats.any() else theirs[:0]
        if np.sum(rows >= 0) >= min(len(names), len(table)):
            break
    if len(twice):
        raise InputError(
            f"{path} lists {examples(twice)} twice, differently. Keep one row a spot, "
            "or name the column of spot names as `barcode_key`."
        )
    return rows, key


def _no_match(path: Path, names: pd.Index, table: pd.DataFrame, key: Any, found: int) -> InputError:
    return InputError(
        f"{path} names {found or 'none'} of the slice's {len(names)} spots: it has "
        f"{examples(table.get(key, table.iloc[:, 0]))}, and the spots are {examples(names)}. Check that it belongs to "
        "this slice and names spots in the same way. If it does, name its column of spot names as `barcode_key`."
    )


def join_positions(adata: AnnData, table: pd.DataFrame, found: Located, *, named: bool = True) -> AnnData:
    """Give spots their rows of `read_positions`: by name, or in order if one side has none.

    Spots that are not `named` take the table's names. A join on `barcode_key`, or on Visium's barcodes, may
    leave any number out.
    """
    path, names, axes = found.files["coordinates"], adata.obs_names, _axes.axes(table, found.spatial_key)
    xy = _axes.xy_of(table, axes, path)
    if told := found.barcode_key or (heading(table, "intissue") and heading(table, "barcode")):
        _access.lookup(table, told, str(path))
    rows, key = match_rows(names, table, path, told) if named else (np.full(len(names), -1), None)
    n_found = int(np.sum(rows >= 0))
    if n_found < len(names) and not (told and n_found):
        naming = [
            name
            for name in table.drop(columns=axes)
            if is_name(name) or not is_number(str(table[name].iloc[0]))
        ]
        ids = [name for name in table if name == key or (name in naming and table[name].is_unique)]
        # Row numbers match by chance: 0, 1, 2 and 1, 2, 3 share most of theirs. So do rounded positions.
        numbered = is_row_numbers(names)
        by_chance = len(table) == len(names) and (numbered or (key == _ST_GRID and plain(axes[0]) == "x"))
        shifted = numbered and (rows[0] < 0 or n_found < len(table))
        few = n_found < 0.9 * min(len(names), len(table)) or (n_found < 0.7 * len(names) and key != _ST_GRID)
        if not named or (all(is_row_numbers(table[name]) for name in ids) and (by_chance or not n_found)):
            rows = _rows_in_order(names, table[ids], xy, path)
            key = min(ids, key=lambda name: is_row_numbers(table[name]), default=None)
        elif shifted or few:
            raise _no_match(path, names, table, key, n_found)
    table = table.iloc[np.where(rows >= 0, rows, rows.max())]
    if not named and key is not None and table[key].is_unique:
        adata.obs_names = pd.Index(table[key].astype(str).to_numpy(object), dtype=object)
    annotate(adata, table.drop(columns=[*axes, key], errors="ignore"), path)
    if (found.kind, axes[0]) in _IN_MICROMETRES:
        adata.obs[keys.UM_PER_UNIT] = 1.0
    return place(adata, np.where(rows[:, None] >= 0, xy[rows], np.nan), path, axes[0])


def _rows_in_order(names: pd.Index, ids: pd.DataFrame, xy: np.ndarray, path: Path) -> np.ndarray:
    """Rows as they come, unless the names spell these very positions and so tell the true order."""
    header = int(len(xy) == len(names) + 1 and xy[0].tolist() == [0, 1])  # as pandas writes it
    numbering = [pd.to_numeric(ids[name], errors="coerce").dropna() for name in ids]
    if len(xy) - header != len(names) or not all(values.is_monotonic_increasing for values in numbering):
        raise InputError(
            f"{path} has {len(xy)} positions for {len(names)} spots, and neither names nor order can pair them. "
            "Give both files a column of the same barcodes."
        )
    spelt, xy = _axes.xy_in_names(names), xy[header:]
    ours, theirs = (np.lexsort(points.round(3).T) for points in (spelt, xy))
    if np.allclose(spelt[ours], xy[theirs], atol=1e-3):
        return header + theirs[np.argsort(ours)]
    logger.warning("%s shares no spot names with the counts, so its rows are taken in order.", path)
    return header + np.arange(len(xy))


def annotate(adata: AnnData, table: pd.DataFrame, path: Path) -> None:
    """Put a table's columns in `obs`, as numbers or as categories."""
    for name, column in table.items():
        if isinstance(name, str) and plain(name) not in ("", "barcode") and name not in adata.obs:
            values = None
            if not is_name(name) and not re.match(r"0\d", str(column.iloc[0])):
                with suppress(InputError):
                    values = pd.to_numeric(_text.numbers(column, path), downcast="integer")
            adata.obs[name] = pd.Categorical(column.mask(column.isin(MISSING))) if values is None else values


def place(adata: AnnData, xy: np.ndarray, path: Path, x_heading: object = "") -> AnnData:
    """Give spots their positions, in the heading's unit. Those without one are left out and reported."""
    lost = ~np.isfinite(xy).all(axis=1)
    if lost.all():
        raise InputError(f"{path} gives no spot a position. Check that it belongs to this slice.")
    if np.isfinite(unit := _axes.um_per_unit(x_heading)):
        adata.obs[keys.UM_PER_UNIT] = unit
    adata.obsm[keys.SPATIAL], adata.uns[UNPLACED] = xy, int(lost.sum())
    if not lost.any():
        return adata
    message = "%s has no position for %d of %d spots, such as %s. They are left out."
    logger.warning(message, path, lost.sum(), len(xy), examples(adata.obs_names[lost]))
    return adata[~lost].copy()


def read_labels(path: Path, names: pd.Index) -> pd.Categorical:
    """Each spot's label, missing where the file gives none."""
    table = _text.read_table(path, "a table of labels", known=names, ragged=True)
    rows, key = match_rows(names, table, path)
    found = int(np.sum(rows >= 0))
    if not found or (is_row_numbers(names) and rows[0] < 0 and found < len(table)):
        raise _no_match(path, names, table, key, found)
    others = [name for name in table if name not in (key, "")]
    named = [name for kind in _LABELS.split() if (name := heading(others, kind))]
    if not named and len(others) != 1:
        raise InputError(f"{path} has no clear column of labels among {others}. Name that column 'label'.")
    text = _text.composed(table[(named or others)[0]].astype("string"))
    labels = pd.Categorical(text.mask(text.isin(MISSING)).astype(object)).take(rows, allow_fill=True)
    if labels.isna().all():
        raise InputError(f"{path} gives no spot a label. Fill in its label column, or leave the file out.")
    if found < min(len(names), len(table)):
        unused, unlabelled = len(table) - found, len(names) - found
        logger.warning("%s: %d rows name no spot, and %d spots have no row.", path, unused, unlabelled)
    return labels.remove_unused_categories()
