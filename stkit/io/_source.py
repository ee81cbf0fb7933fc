"""Descriptions of slices on disk, from paths or a sample sheet, and reading them."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys, pp
from stkit.errors import InputError
from stkit.io import _formats
from stkit.io._combine import combine
from stkit.io._images import library, library_key
from stkit.io._join import read_labels
from stkit.io._limits import check_size
from stkit.io._locate import default_name, locate
from stkit.io._store import file_hash
from stkit.io._text import MISSING, PathLike, logger, numbers, plain, read_table, reading

_SLICE_COLUMNS = (keys.SLICE, "library_id", "slice_id", "section", "sample", "sample_id", "batch")
_SHEET_GROUPS = ("dataset", "specimen", "donor", "condition")
_SHEET_TEXT = ("name", "path", "coordinates", "labels", *_SHEET_GROUPS)
_SHEET_NUMBERS = ("z", "um_per_unit", "bin_size")


@dataclass(frozen=True)
class Source:
    """Where one slice is and what is known about it. It is cheap to make and to send to a worker.

    `part` is the slice's column and value in `obs`, for a file that holds several slices.
    """

    name: str
    path: Path
    coordinates: Path | None = None
    labels: Path | None = None
    specimen: str | None = None
    condition: str | None = None
    z: float | None = None
    um_per_unit: float | None = None
    bin_size: int | None = None
    part: tuple[str, str] | None = None
    donor: str | None = None

    def __post_init__(self) -> None:
        for option in ("um_per_unit", "bin_size"):
            value = getattr(self, option)
            if value is not None and not (0 < value < np.inf and (option != "bin_size" or value % 1 == 0)):
                kind = "whole number" if option == "bin_size" else "number"
                raise InputError(f"{option} of slice {self.name!r} is {value}. Give a positive {kind}.")

    def files(self) -> dict[str, Path]:
        """The files that `read` opens, by their role."""
        files = self._locate()[1] | ({"labels": self.labels} if self.labels else {})
        for path in files.values():
            if not path.exists() or (path.is_dir() and path != files["counts"]):
                raise InputError(f"{path} does not exist, or is a folder. Check the path.")
        return files

    def digest(self) -> str:
        """SHA-256 of the content of `files`: for one file, what `sha256sum` prints. Nothing is parsed."""
        digests = []
        for _, path in sorted(self.files().items()):
            for file in sorted(p for p in path.rglob("*") if p.is_file()) if path.is_dir() else [path]:
                try:
                    digests.append(file_hash(file))
                except OSError as error:
                    raise InputError(f"{file} cannot be read: {error.strerror}. Check the file.") from error
        return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()

    def read(self) -> AnnData:
        """This slice alone, with its name, units and sheet columns in `obs`."""
        return self._annotate(*self._read_and_hash())

    def _read_and_hash(self) -> tuple[AnnData, str]:
        with ThreadPoolExecutor(1) as beside:
            digest = beside.submit(self.digest)
            return self._read_file(), digest.result()

    def _locate(self) -> tuple[str, dict[str, Path]]:
        with reading(self.path, "a slice"):
            return locate(self.path, self.coordinates, self.bin_size)

    def _read_file(self) -> AnnData:
        kind, files = self._locate()
        return _formats.READERS[kind](files, self.bin_size and int(self.bin_size))

    def _annotate(self, adata: AnnData, digest: str) -> AnnData:
        entry = library(adata)
        if self.part:
            column, value = self.part
            stored = adata.uns.get("spatial", {})
            entry = stored.get(library_key(value), {}) if isinstance(stored, dict) else {}
            adata = adata[(adata.obs[column].astype(str) == value).to_numpy()].copy()
        adata = pp.find_counts(adata)
        if keys.MEASURED in adata.varm:
            adata = adata[:, _access.common_genes(adata)].copy()
            del adata.varm[keys.MEASURED], adata.obs[keys.PANEL]
        obs = adata.obs
        obs[keys.SLICE] = pd.Categorical.from_codes(np.zeros(len(obs), int), [self.name], ordered=True)
        if self.labels:
            obs[keys.LABEL] = read_labels(self.labels, pd.Index(obs.get("barcode", obs.index).astype(str)))
        if keys.UM_PER_UNIT not in obs:
            obs[keys.UM_PER_UNIT] = (
                _formats.visium_units(adata, entry.get("scalefactors", {})) if entry else np.nan
            )
        for key, text in (
            (keys.SPECIMEN, self.specimen),
            (keys.DONOR, self.donor),
            (keys.CONDITION, self.condition),
        ):
            if text is not None:
                obs[key] = pd.Categorical.from_codes(np.zeros(len(obs), int), [text])
        for key, number in ((keys.SLICE_Z, self.z), (keys.UM_PER_UNIT, self.um_per_unit)):
            if number is not None:
                obs[key] = float(number)
        adata.uns.pop("spatial", None)
        if entry:
            adata.uns["spatial"] = {library_key(self.name): entry}
        unplaced = adata.uns.pop(_formats.UNPLACED, 0)
        row = {
            "slice": self.name,
            "file": self.path.absolute().name,
            "sha256": digest,
            _formats.UNPLACED: unplaced,
        }
        adata.uns[keys.UNS] = {"inputs": pd.DataFrame([row])}
        return adata

    def _parts(self, slice_key: str | None = None) -> list["Source"]:
        """One source for each slice in the file. Only `obs` is read."""
        kind, files = self._locate()
        if kind != "anndata":
            return [self]
        with _formats.open_store(files["counts"], self.bin_size) as (store, _):
            region = store.get("uns/spatialdata_attrs/region_key")
            options = [*_SLICE_COLUMNS, *([] if region is None else [anndata.io.read_elem(region)])]
            if slice_key is None and all(store.get(f"obs/{option}") is None for option in options):
                return [self]
            obs = anndata.io.read_elem(store["obs"])
        if slice_key not in (None, keys.SLICE):
            _access.lookup(obs, slice_key, f"The obs of {self.path}")
        options = [slice_key] if slice_key else [keys.SLICE] if keys.SLICE in obs else options
        key = next((option for option in options if option in obs and obs[option].nunique() > 1), None)
        if key is None:
            return [self]
        if obs[key].isna().any():
            raise InputError(f"{self.path} has spots without a value in obs[{key!r}]. Fill it in.")
        if key not in (slice_key, keys.SLICE):
            logger.warning(
                "%s: each value of obs[%r] is a slice. Set `slice_key` if that is wrong.", self.path, key
            )
        values = obs[key].drop_duplicates()
        values = values.sort_values() if isinstance(values.dtype, pd.CategoricalDtype) else values
        return [replace(self, name=value, part=(key, value)) for value in values.astype(str)]


def _path(path: PathLike | None) -> Any:
    return None if path is None else Path(path).expanduser().absolute()


def sources(
    paths: PathLike | Iterable[PathLike],
    *,
    names: Sequence[str] | None = None,
    coordinates: Sequence[PathLike | None] | None = None,
    labels: Sequence[PathLike | None] | None = None,
    z: Sequence[float] | None = None,
    um_per_unit: float | None = None,
    bin_size: int | None = None,
    slice_key: str | None = None,
) -> list[Source]:
    """Describe the slices at `paths` without reading them. See `read_slices` for the options."""
    files = [_path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    check_size("The dataset", slices=len(files))
    if not files:
        raise InputError("There are no slices to read. Give at least one path.")

    def each(option: str, values: Any, size: int, of: str) -> list[Any]:
        if values is not None and (isinstance(values, str | os.PathLike) or len(values) != size):
            raise InputError(f"`{option}` must be a list of {size}. Give one value for each {of}.")
        return [None] * size if values is None else list(values)

    coordinates = each("coordinates", coordinates, len(files), "path")
    labels, found = each("labels", labels, len(files), "path"), []
    for path, xy, label in zip(files, coordinates, labels, strict=True):
        source = Source(default_name(path), path, _path(xy), _path(label))
        found += replace(source, um_per_unit=um_per_unit, bin_size=bin_size)._parts(slice_key)
    names = _distinct_names(found) if names is None else each("names", names, len(found), "slice")
    depths = each("z", z, len(found), "slice")
    found = [replace(source, name=str(names[n]), z=depths[n]) for n, source in enumerate(found)]
    _check_names(found, "The slices")
    return found


def _distinct_names(found: list[Source]) -> list[str]:
    """Default names; those that repeat take their folder's name, and then a number."""
    names = [source.name for source in found]
    times = Counter(names)
    for number, source in enumerate(found):
        if times[source.name] > 1:
            above = [source.path] * bool(source.part) + list(source.path.absolute().parents)
            folder = next((name for place in above if (name := default_name(place)) != source.name), "")
            names[number] = f"{folder}_{source.name}"
    times = Counter(names)
    return [name if times[name] == 1 else f"{found[n].name}_{n + 1}" for n, name in enumerate(names)]


def _check_names(found: list[Source], where: str) -> None:
    check_size(where, slices=len(found))
    name, times = Counter(source.name for source in found).most_common(1)[0]
    if times > 1:
        raise InputError(f"{where}: the name {name!r} is used {times} times. Give each slice its own name.")


def read_slice(
    path: PathLike,
    *,
    coordinates: PathLike | None = None,
    labels: PathLike | None = None,
    um_per_unit: float | None = None,
    bin_size: int | None = None,
) -> AnnData:
    """Read one slice in any supported format, chosen from the path.

    Parameters
    ----------
    path
        A vendor's folder, a count file in it, a count table, an h5ad file or a Zarr store.
    coordinates
        A table of barcode, x and y, if it is not beside the counts under a usual name.
    labels
        A table of barcode and label, which fills `obs["label"]`.
    um_per_unit
        Micrometres per coordinate unit. It replaces what the files say.
    bin_size
        Micrometres for Visium HD (default 8), and DNBs for Stereo-seq (default 50).

    Returns
    -------
    Counts in `X`, positions in `obsm["spatial"]`, and the tissue image, if any, in `uns["spatial"]`.
    Unlike `read_slices`, it does not hash the files.
    """
    found = sources(
        path, coordinates=[coordinates], labels=[labels], um_per_unit=um_per_unit, bin_size=bin_size
    )
    if len(found) > 1:
        raise InputError(f"{path} holds {len(found)} slices. Read it with read_slices.")
    return found[0]._annotate(found[0]._read_file(), digest="")


def read_slices(
    paths: PathLike | Iterable[PathLike] | Iterable[Source],
    *,
    names: Sequence[str] | None = None,
    coordinates: Sequence[PathLike | None] | None = None,
    labels: Sequence[PathLike | None] | None = None,
    z: Sequence[float] | None = None,
    um_per_unit: float | None = None,
    bin_size: int | None = None,
    slice_key: str | None = None,
) -> AnnData:
    """Read slices, in section order, and `combine` them.

    Parameters
    ----------
    paths
        Paths as for `read_slice`, where an h5ad file or Zarr store may hold several slices. Or one dataset of
        `read_sheet`, which needs no other option.
    names, z
        One name, and one depth in micrometres, for each slice. Names come from the paths by default.
    coordinates, labels
        One file or None for each path.
    um_per_unit, bin_size
        As for `read_slice`, for all slices.
    slice_key
        The `obs` column that tells the slices of one file apart. By default it is `slice`, or else the first
        of `library_id`, `slice_id`, `section`, `sample`, `sample_id` and `batch` that has several values.
        With "slice", a file without that column is one slice.

    Returns
    -------
    All slices. `uns["stkit"]["inputs"]` has each one's file, hash and number of spots without a position.
    """
    items: list[Any] = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    options: dict[str, Any] = {"names": names, "coordinates": coordinates, "labels": labels, "z": z}
    options |= {"um_per_unit": um_per_unit, "bin_size": bin_size, "slice_key": slice_key}
    if not items or not isinstance(items[0], Source):
        items = sources(items, **options)
    elif given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"`{given[0]}` does not apply to a sheet's slices. Put it in the sheet.")
    _check_names(items, "The slices")
    for source in items:
        source.files()  # a missing file should not wait for the slices before it
    slices, last = {}, None
    for source in items:
        if not source.part or last != (source.path, source.coordinates, source.labels):
            whole, digest = source._read_and_hash()
        last = (source.path, source.coordinates, source.labels) if source.part else None
        slices[source.name] = source._annotate(whole, digest)
    return combine(slices)


def read_sheet(path: PathLike, *, defer: bool = False) -> dict[str, list[Source]]:
    """Check a sample sheet, and describe the slices of each dataset in the sheet's order.

    The columns are `name` and `path`, and optionally `dataset`, `specimen`, `condition`, `coordinates`,
    `labels`, `z`, `um_per_unit` and `bin_size`. Paths are relative to the sheet. Dataset names are safe as
    folder names. Without a `dataset` column there is one dataset, whose name is empty. With `defer`,
    a missing or damaged file in a named dataset is an error only once that slice is read.
    """
    path = Path(path).expanduser()
    table = read_table(path, "a sample sheet", ragged=True)
    known = {plain(column): column for column in _SHEET_TEXT + _SHEET_NUMBERS}
    for column in (str(column) for column in table if column not in known):
        for close in get_close_matches(column, set(known) - set(table), n=1, cutoff=0.8):
            raise InputError(f"{path} has the unknown column {column!r}. Did you mean {known[close]!r}?")
    if not {"name", "path"} <= set(table):
        raise InputError(
            f"{path} lacks the column 'name' or 'path'. Start it with a header row that has both."
        )
    if ignored := [column for column in table if column and column not in known]:
        logger.warning("%s: the columns %s are not used.", path, ignored)
    separator, table = table.attrs.get("separator"), table.rename(columns=known)
    measures = {c: numbers(table[c], path, separator) for c in _SHEET_NUMBERS if c in table}
    for column in table.columns.intersection(["name", *_SHEET_GROUPS]):
        table[column] = table[column].str.replace("\xa0", " ")
    datasets: dict[str, list[Source]] = {}
    spellings: dict[tuple[str, str], str] = {}
    for number, (line, row) in enumerate(table.iterrows()):
        try:
            for column in ("name", "path", "dataset", "specimen"):
                if (
                    column in table
                    and not row[column]
                    and (column in ("name", "path") or table[column].any())
                ):
                    raise InputError(f"{column} is empty. Fill it in.")
            dataset = row.get("dataset", "")
            if re.search(r'[\\/:*?"<>|\x00-\x1f]|^\.|\.$', dataset) or len(dataset.encode()) > 200:
                raise InputError(
                    f"the dataset {dataset!r} cannot name a folder. Use letters, digits, - and _."
                )
            for column in table.columns.intersection(_SHEET_GROUPS):
                if (usual := spellings.setdefault((column, row[column].casefold()), row[column])) != row[
                    column
                ]:
                    raise InputError(
                        f"the {column} {row[column]!r} is also spelt {usual!r}. Spell them alike."
                    )
            fields: dict[str, Any] = {
                c: row.get(c) or None for c in ("name", "specimen", "donor", "condition")
            }
            fields |= {
                c: float(values[number]) for c, values in measures.items() if np.isfinite(values[number])
            }
            for column in ("path", "coordinates", "labels"):
                if row.get(column, "") not in MISSING or column == "path":
                    fields[column] = (
                        path.absolute().parent / Path(row[column].replace("\\", "/")).expanduser()
                    )
            source = Source(**fields)
            parts = [source]
            with suppress(*([InputError] if defer and dataset else [])):
                source.files()
                parts = source._parts()
            datasets.setdefault(dataset, []).extend(
                [part for part in parts if part.name == source.name] or parts
            )
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from error
    for found in datasets.values():
        _check_names(found, str(path))
    return datasets
