"""One slice on disk: its files, their hash, and reading them."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import compress, groupby
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import keys
from stkit.errors import InputError
from stkit.io import _anndata, _axes, _join, _stereo, _tables, _tenx
from stkit.io._images import library, library_key
from stkit.io._locate import Located, locate
from stkit.io._store import input_hash
from stkit.io._text import first_rows, is_number, logger, plain, reading
from stkit.io._tidy import tidy
from stkit.pp._sections import LABEL, find_sections

_READERS = {
    "tenx": _tenx.read_tenx,
    "table": _tables.read_count_table,
    "merscope": _tables.read_count_table,
    "cosmx": _tables.read_cosmx,
    "gem": _stereo.read_gem,
    "gef": _stereo.read_gef,
    "anndata": _anndata.read_anndata,
    "loom": _anndata.read_loom,
}


@dataclass(frozen=True)
class Source:
    """Where one slice is and what is known about it. It is cheap to make and to send to a worker.

    `part` is the slice's column and value, in a file that holds several. See `read_slice` for the options.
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
    slice_key: str | None = None
    spatial_key: str | None = None
    barcode_key: str | None = None
    not_genes: str | None = None

    def __post_init__(self) -> None:
        for option, kind in (("um_per_unit", "number"), ("bin_size", "whole number")):
            value = getattr(self, option)
            if value is not None and not (0 < value < np.inf and (kind == "number" or value % 1 == 0)):
                raise InputError(f"{option} of slice {self.name!r} is {value}. Give a positive {kind}.")

    def files(self) -> dict[str, Path]:
        """The files that `read` opens, by their role."""
        return self._locate().files | ({"labels": self.labels} if self.labels else {})

    def digest(self) -> str:
        """SHA-256 of the content of `files`: for one file, what `sha256sum` prints. Each is hashed once."""
        paths = [path for _, path in sorted(self.files().items())]
        digests = [input_hash(file) for p in paths for file in (p, *sorted(p.rglob("*"))) if file.is_file()]
        return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()

    def read(self) -> AnnData:
        """This slice alone, with its name, units and sheet columns in `obs`."""
        return next(read_each([self]))

    def parts(self) -> list["Source"]:
        """One source for each section in the files. Counts are read only if nothing else can tell."""
        found, sections = self._locate(), None
        if found.kind == "anndata":
            sections = self._sections(_anndata.read_anndata(found, counts=False), found)
        elif self.slice_key or _may_hold_sections(found):
            sections = self._sections(_READERS[found.kind](found), found)
        if sections is None:
            return [self]
        if (key := sections.name) not in (self.slice_key, keys.SLICE):
            logger.warning(
                "%s: each value of %r is a slice. Set `slice_key` if that is wrong.", self.path, key
            )
        return [replace(self, name=name, part=(key, name), slice_key=key) for name in sections.cat.categories]

    def _locate(self) -> Located:
        for path in filter(None, [self.coordinates, self.labels]):
            if not path.is_file():
                raise InputError(f"{path} does not exist, or is a folder. Check the path.")
        bin_size = self.bin_size and int(self.bin_size)
        with reading(self.path, "a slice"):
            kind, files = locate(self.path, self.coordinates, bin_size)
        named = _listed(self.not_genes) + _listed(self.slice_key) + _listed(self.barcode_key)
        return Located(kind, files, bin_size, self.spatial_key, self.barcode_key, named)

    def _sections(self, adata: AnnData, found: Located) -> pd.Series | None:
        """Each spot's section, if there are several."""
        xy, key = adata.obsm[keys.SPATIAL], self.slice_key
        if xy.ndim != 2 or xy.shape[1] not in (2, 3):
            raise InputError(f"The positions in {self.path} have the shape {xy.shape}. They must be x and y.")
        if not key and found.kind in ("merscope", "cosmx", "gem", "gef"):  # one slide, in one frame
            return None
        try:
            return find_sections(adata.obs, xy, key, adata.uns.get(_anndata.LINK, {}).get("region_key"))
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from error

    def _select(self, whole: AnnData, sections: pd.Series | None) -> tuple[AnnData, dict]:
        """This slice's spots among those of its files, and its entry of `uns["spatial"]`."""
        if not self.part:
            if sections is None:
                return whole, library(whole)
            raise InputError(
                f"{self.path} holds {sections.nunique()} slices. Read it with read_slices or `stkit run`, and "
                f"`slice_key` set to {sections.name!r}. If it is one slice, set `slice_key` to 'slice'."
            )
        name, stored = self.part[1], whole.uns.get("spatial")
        if sections is None or not (rows := np.asarray(sections == name)).any():
            raise InputError(f"{self.path} no longer holds the slice {name!r}. List its slices again.")
        adata = whole[rows].copy()
        if keys.CONDITION in whole.obs:  # a subset forgets the other categories, and so the reference
            adata.obs[keys.CONDITION] = whole.obs[keys.CONDITION].array[rows]
        return adata, stored.get(library_key(name), {}) if isinstance(stored, dict) else {}

    def _describe(self, adata: AnnData, entry: dict, digest: str) -> AnnData:
        """The slice, tidied, with its image `entry` and what this source says of it."""
        adata, left_out = tidy(adata, self.path, _listed(self.not_genes))
        obs, everywhere = adata.obs, np.zeros(adata.n_obs, int)
        obs[keys.SLICE] = pd.Categorical.from_codes(everywhere, [self.name], ordered=True)
        if self.labels:
            obs[keys.LABEL] = _join.read_labels(
                self.labels, pd.Index(obs.get("barcode", obs.index).astype(str))
            )
        if self.um_per_unit or keys.UM_PER_UNIT not in obs:
            obs[keys.UM_PER_UNIT] = float(self.um_per_unit or _tenx.visium_units(adata, entry))
        for key in (keys.SPECIMEN, keys.DONOR, keys.CONDITION):
            if (text := getattr(self, key)) is not None:
                obs[key] = pd.Categorical.from_codes(everywhere, [text])
        if self.z is not None:
            obs[keys.SLICE_Z] = float(self.z)
        adata.uns.pop("spatial", None)
        if entry:
            adata.uns["spatial"] = {library_key(self.name): entry}
        row = {"slice": self.name, "file": self.path.absolute().name, "sha256": digest}
        adata.uns[keys.UNS] = {"inputs": pd.DataFrame([row | left_out])}
        return adata


def read_each(sources: Iterable[Source], *, hashed: bool = True) -> Iterator[AnnData]:
    """`Source.read` for each source in turn. A file is read once for its slices that follow each other."""
    for found, group in groupby(sources, Source._locate):
        for number, source in enumerate(group):
            with ThreadPoolExecutor(1) as beside:
                digest = beside.submit(source.digest if hashed else str)
                if not (number and source.part):
                    whole = _READERS[found.kind](found)
                    if libraries := _tenx.read_libraries(found):
                        whole.uns["spatial"] = libraries
                    sections = source._sections(whole, found)
            yield source._describe(*source._select(whole, sections), digest.result())


def _listed(names: str | None) -> list[str]:
    return [name.strip() for name in names.split(",")] if names else []


def _may_hold_sections(found: Located) -> bool:
    """Whether the tables' first rows repeat a value in a column that could tell sections apart."""
    path = found.files.get("coordinates", Path())
    columns: list[tuple[str, ...]] = []
    if found.kind == "table":
        rows = first_rows(found.files["counts"])
        columns += compress(zip(*rows, strict=False), np.logical_or(*_tables.text_columns(rows, found)))
    if found.kind in ("table", "tenx") and re.search(r"^(?!cells|.*tissue_pos).*\.(csv|t|xlsx)", path.name):
        columns += zip(*first_rows(path), strict=False)
    repeating = [name for name, *cells in columns if len(set(cells)) < len(cells) - 1 and name != "selected"]
    marks = (plain(n) == "z" or not (_axes.is_axis(n) or LABEL.search(n) or is_number(n)) for n in repeating)
    return any(marks) or found.kind == "loom" or "libraries" in found.files or "aggr_" in path.name
