"""One slice on disk: its files, their hash, and reading them."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby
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
from stkit.pp._sections import LABEL, section_key, section_labels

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
        for option in ("um_per_unit", "bin_size"):
            value = getattr(self, option)
            if value is not None and not (0 < value < np.inf and (option != "bin_size" or value % 1 == 0)):
                kind = "whole number" if option == "bin_size" else "number"
                raise InputError(f"{option} of slice {self.name!r} is {value}. Give a positive {kind}.")

    def files(self) -> dict[str, Path]:
        """The files that `read` opens, by their role."""
        files = self._locate().files | ({"labels": self.labels} if self.labels else {})
        for path in files.values():
            if not path.exists() or (path.is_dir() and path != files["counts"]):
                raise InputError(f"{path} does not exist, or is a folder. Check the path.")
        return files

    def digest(self) -> str:
        """SHA-256 of the content of `files`: for one file, what `sha256sum` prints. Each is hashed once."""
        digests = []
        for _, path in sorted(self.files().items()):
            for file in sorted(p for p in path.rglob("*") if p.is_file()) if path.is_dir() else [path]:
                try:
                    digests.append(input_hash(file))
                except OSError as error:
                    raise InputError(f"{file} cannot be read: {error.strerror}. Check the file.") from error
        return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()

    def read(self) -> AnnData:
        """This slice alone, with its name, units and sheet columns in `obs`."""
        return next(read_each([self]))

    def parts(self) -> list["Source"]:
        """One source for each section in the files. Counts are read only if nothing else can tell."""
        found = self._locate()
        if found.kind == "anndata":
            spots = _anndata.read_anndata(found, counts=False)
        elif self.slice_key or _is_annotated(found):
            spots = _READERS[found.kind](found)
        else:
            return [self]
        if (sections := self._sections(spots)) is None:
            return [self]
        if sections.name not in (self.slice_key, keys.SLICE):
            logger.warning(
                "%s: each value of %r is a slice. Set `slice_key` if that is wrong.", self.path, sections.name
            )
        return [replace(self, name=name, part=(sections.name, name)) for name in sections.cat.categories]

    def _sections(self, adata: AnnData) -> pd.Series | None:
        """Each spot's section, if there are several."""
        xy, key = adata.obsm[keys.SPATIAL], self.part[0] if self.part else self.slice_key
        if xy.ndim != 2 or xy.shape[1] not in (2, 3):
            raise InputError(f"The positions in {self.path} have the shape {xy.shape}. They must be x and y.")
        if key == keys.SLICE and key not in adata.obs:
            return None
        try:
            region = adata.uns.get("spatialdata_attrs", {}).get("region_key")
            key = key or section_key(adata.obs, xy, likely=[region])
            labels = section_labels(adata.obs, xy, key) if key else None
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from error
        return labels if labels is not None and (self.part or len(labels.cat.categories) > 1) else None

    def _locate(self) -> Located:
        bin_size = self.bin_size and int(self.bin_size)
        with reading(self.path, "a slice"):
            kind, files = locate(self.path, self.coordinates, bin_size)
        not_genes = [name.strip() for name in self.not_genes.split(",")] if self.not_genes else []
        slice_key = self.part[0] if self.part else self.slice_key
        return Located(kind, files, bin_size, slice_key, self.spatial_key, self.barcode_key, not_genes)

    def _describe(self, adata: AnnData, entry: dict, found: Located, digest: str) -> AnnData:
        """The slice, tidied, with its image `entry` and what this source says of it."""
        adata, left_out = tidy(adata, self.path, found.not_genes)
        obs, everywhere = adata.obs, np.zeros(adata.n_obs, int)
        obs[keys.SLICE] = pd.Categorical.from_codes(everywhere, [self.name], ordered=True)
        if self.labels:
            barcodes = pd.Index(obs.get("barcode", obs.index).astype(str))
            obs[keys.LABEL] = _join.read_labels(self.labels, barcodes)
        if keys.UM_PER_UNIT not in obs:
            obs[keys.UM_PER_UNIT] = _tenx.visium_units(adata, entry.get("scalefactors", {}))
        for key in (keys.SPECIMEN, keys.DONOR, keys.CONDITION):
            if (text := getattr(self, key)) is not None:
                obs[key] = pd.Categorical.from_codes(everywhere, [text])
        for key, number in ((keys.SLICE_Z, self.z), (keys.UM_PER_UNIT, self.um_per_unit)):
            if number is not None:
                obs[key] = float(number)
        adata.uns.pop("spatial", None)
        if entry:
            adata.uns["spatial"] = {library_key(self.name): entry}
        row = {"slice": self.name, "file": self.path.absolute().name, "sha256": digest}
        left_out = {_join.UNPLACED: adata.uns.pop(_join.UNPLACED, 0)} | left_out
        adata.uns[keys.UNS] = {"inputs": pd.DataFrame([row | left_out])}
        return adata


def read_alone(source: Source) -> AnnData:
    """A file that must hold one slice, in one pass and without its hash."""
    source.files()
    whole = _read_files(found := source._locate())
    _require_one_section(whole, source, found)
    return source._describe(whole, library(whole), found, "")


def read_each(sources: Iterable[Source]) -> Iterator[AnnData]:
    """`Source.read` for each source in turn. A file is read once for its slices that follow each other."""
    for found, group in groupby(sources, Source._locate):
        whole = None
        for source in group:
            with ThreadPoolExecutor(1) as beside:
                digest = beside.submit(source.digest)
                if whole is None:
                    whole = _read_files(found)
            if source.part:
                yield source._describe(*_select(whole, source, source.part[1]), found, digest.result())
                continue
            if found.kind != "anndata":  # which `Source.parts` always examines
                _require_one_section(whole, source, found)
            yield source._describe(whole, library(whole), found, digest.result())
            whole = None


def _read_files(found: Located) -> AnnData:
    adata = _READERS[found.kind](found)
    if libraries := _tenx.read_libraries(found):
        adata.uns["spatial"] = libraries
    return adata


def _require_one_section(adata: AnnData, source: Source, found: Located) -> None:
    one_frame = found.kind in ("merscope", "cosmx", "gem", "gef") and not source.slice_key
    if not one_frame and (sections := source._sections(adata)) is not None:
        raise InputError(
            f"{source.path} holds {sections.nunique()} slices. Read it with read_slices or `stkit run`, and "
            f"`slice_key` set to {sections.name!r}. If it is one slice, set `slice_key` to 'slice'."
        )


def _select(whole: AnnData, source: Source, name: str) -> tuple[AnnData, dict]:
    """The spots of one section of a file, and its entry of `uns["spatial"]`."""
    sections = source._sections(whole)
    if sections is None or name not in sections.cat.categories:
        raise InputError(f"{source.path} no longer holds the slice {name!r}. List its slices again.")
    adata = whole[(sections == name).to_numpy()].copy()
    if keys.CONDITION in whole.obs:  # a subset forgets the other categories, and so the reference
        adata.obs[keys.CONDITION] = whole.obs[keys.CONDITION].array[(sections == name).to_numpy()]
    stored = whole.uns.get("spatial")
    return adata, stored.get(library_key(name), {}) if isinstance(stored, dict) else {}


def _is_annotated(found: Located) -> bool:
    """Whether the tables' first rows repeat a value in a column that could tell sections apart."""
    path = found.files.get("coordinates", Path())
    if found.kind == "loom" or "libraries" in found.files or "aggr_" in path.name:
        return True
    columns = []
    if found.kind == "table":
        head, *rows = first_rows(found.files["counts"])
        notes = _tables.annotations(head, found)
        last = max((n for n, name in enumerate(head[:40]) if name in notes), default=0)
        for n, (name, *cells) in enumerate(zip(head, *rows, strict=False)):
            if n <= last or name in notes or "".join(cells[:1])[:1].isalpha():
                columns.append((name, *cells))
    if found.kind in ("table", "tenx") and re.search(r"^(?!cells|.*tissue_pos).*\.(csv|t|xlsx)", path.name):
        columns += zip(*first_rows(path), strict=False)
    repeating = [name for name, *cells in columns if len(set(cells)) < len(cells) - 1]
    others = [
        name for name in repeating if not (_axes.is_axis(name) or LABEL.search(name) or is_number(name))
    ]
    return "z" in map(plain, repeating) or bool(set(others) - {"selected"})
