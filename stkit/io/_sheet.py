"""Sample sheets."""

import re
import unicodedata
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stkit.errors import InputError
from stkit.io._axes import is_axis, um_per_unit
from stkit.io._read import check_names
from stkit.io._source import Source
from stkit.io._text import MISSING, PathLike, composed, logger, numbers, plain, read_table

_GROUPS = ("dataset", "specimen", "donor", "condition")
_FILES = ("path", "coordinates", "labels")
_NUMBERS = ("z", "um_per_unit", "bin_size")
_OPTIONS = ("slice_key", "spatial_key", "barcode_key", "not_genes")


def read_sheet(path: PathLike, *, defer: bool = False) -> dict[str, list[Source]]:
    """Check a sample sheet, and describe the slices of each dataset in the sheet's order.

    The columns are `name` and `path`, and optionally `dataset`, `specimen`, `donor`, `condition`, `z` and
    the options of `read_slice`. Paths are relative to the sheet. Dataset names are safe as folder names.
    Without a `dataset` column there is one dataset, whose name is empty. With `defer`, a missing or damaged
    file in a named dataset is an error only once that slice is read.
    """
    path = Path(path).expanduser()
    table = _read_columns(path)
    datasets: dict[str, list[Source]] = {}
    for line, row in table.iterrows():
        try:
            _check_row(row, table)
            source, dataset = _source(row, path.absolute().parent), row.get("dataset", "")
            parts = [source]
            with suppress(*([InputError] if defer and dataset else [])):
                parts = source.parts()
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from error
        datasets.setdefault(dataset, []).extend([part for part in parts if part.name == source.name] or parts)
    for found in datasets.values():
        check_names(found, str(path))
    return datasets


def _read_columns(path: Path) -> pd.DataFrame:
    """The known columns under their own names, with numbers as numbers."""
    table = read_table(path, "a sample sheet", ragged=True)
    known = {plain(name): name for name in ("name", *_FILES, *_GROUPS, *_NUMBERS)}
    options = {plain(name): name for name in _OPTIONS}
    columns: dict[str, Any] = {}
    for given, column in table.items():
        unit = um_per_unit(given) if plain(given).startswith("z") and is_axis(given) else np.nan
        name = "z" if unit > 0 else (known | options).get(plain(re.sub(r"\(.*\)", "", str(given))))
        if name in columns:
            raise InputError(f"{path} has two columns for {name!r}. Rename or remove one.")
        if name in _NUMBERS:
            columns[name] = numbers(column, path) * (unit if unit > 0 else 1)
        elif name:
            columns[name] = column if name in _FILES else composed(column)
        elif close := get_close_matches(plain(given), set(known) - set(map(plain, table)), n=1, cutoff=0.8):
            raise InputError(f"{path} has the unknown column {given!r}. Did you mean {known[close[0]]!r}?")
        elif given:
            logger.warning("%s: the column %r is not used.", path, given)
    if not {"name", "path"} <= set(columns):
        raise InputError(f"{path} lacks the column 'name' or 'path'. Start it with a header that has both.")
    return pd.DataFrame(columns, table.index)


def _check_row(row: pd.Series, table: pd.DataFrame) -> None:
    for name in table.columns.intersection(["name", "path", "dataset", "specimen"]):
        if not row[name] and (name in ("name", "path") or (table[name] != "").any()):
            raise InputError(f"{name} is empty. Fill it in.")
    dataset = row.get("dataset", "")
    if re.search(r'[\\/:*?"<>|\x00-\x1f]|^\.|\.$', dataset) or len(dataset.encode()) > 200:
        raise InputError(f"the dataset {dataset!r} cannot name a folder. Use letters, digits, - and _.")
    for name in table.columns.intersection(_GROUPS):
        usual = next(text for text in table[name] if _spelling(text) == _spelling(row[name]))
        if usual != row[name]:
            raise InputError(f"the {name} {row[name]!r} is also spelt {usual!r}. Spell them alike.")


def _spelling(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def _source(row: pd.Series, folder: Path) -> Source:
    fields: dict[str, Any] = {}
    for name, value in row.drop("dataset", errors="ignore").items():
        if name in _NUMBERS:
            fields[name] = float(value) if np.isfinite(value) else None
        elif name not in _FILES:
            fields[name] = value or None
        elif value not in MISSING or name == "path":
            fields[name] = folder / Path(value.replace("\\", "/")).expanduser()
    return Source(**fields)
