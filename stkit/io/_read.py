"""Read slices from their paths."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from anndata import AnnData

from stkit.errors import InputError
from stkit.io._combine import combine
from stkit.io._limits import check_size
from stkit.io._locate import default_name
from stkit.io._source import Source, read_each
from stkit.io._text import PathLike


def read_slice(
    path: PathLike,
    *,
    coordinates: PathLike | None = None,
    labels: PathLike | None = None,
    um_per_unit: float | None = None,
    bin_size: int | None = None,
    slice_key: str | None = None,
    spatial_key: str | None = None,
    barcode_key: str | None = None,
    not_genes: str | Sequence[str] | None = None,
) -> AnnData:
    """Read one slice in any supported format, chosen from the path.

    Parameters
    ----------
    path
        A vendor's folder, a count file in it, a count table, an h5ad or loom file, or a Zarr store.
    coordinates
        A table of barcode, x and y, if it is not beside the counts.
    labels
        A table of barcode and label, which fills `obs["label"]`.
    um_per_unit
        Micrometres per coordinate unit. It replaces what the files say.
    bin_size
        Micrometres for Visium HD (default 8), and DNBs for Stereo-seq (default 50).
    slice_key
        The column that tells sections apart, or several joined by commas. By default it is found as in
        `stkit.pp.sections`. With "slice", a file without that column is one slice.
    spatial_key
        The columns of x and y, like "u,v", or their key in `obsm`.
    barcode_key
        The column of spot names. A join on it is accepted however many spots it leaves out.
    not_genes
        Columns or features to leave out of the genes, as a list or joined by commas.

    Returns
    -------
    Counts in `X`, positions in `obsm["spatial"]`, and the tissue image, if any, in `uns["spatial"]`.
    Unlike `read_slices`, it does not hash the files.
    """
    return next(read_each([_source(**locals())], hashed=False))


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
    spatial_key: str | None = None,
    barcode_key: str | None = None,
    not_genes: str | Sequence[str] | None = None,
    min_slices: int = 2,
    allow_disjoint: bool = False,
) -> AnnData:
    """Read slices, in section order, and `combine` them.

    Parameters
    ----------
    paths
        Paths as for `read_slice`, each of which may hold several slices. Or one dataset of `read_sheet`.
    names, z
        One name, and one depth in micrometres, for each slice. Names come from the paths by default.
    coordinates, labels
        One file or None for each path.
    um_per_unit, bin_size, slice_key, spatial_key, barcode_key, not_genes
        As for `read_slice`, for all paths.
    min_slices, allow_disjoint
        As for `combine`. By default a gene that only one of the slices measured is left out.

    Returns
    -------
    All slices. `uns["stkit"]["inputs"]` has each one's file and hash, and counts what was left out.
    """
    options = dict(locals())
    del options["paths"], options["min_slices"], options["allow_disjoint"]
    items: list[Any] = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not items or not isinstance(items[0], Source):
        items = sources(items, **options)
    elif given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"`{given[0]}` does not apply to a sheet's slices. Put it in the sheet.")
    check_names(items, "The slices")
    for source in items:
        source.files()  # a missing file should not wait for the slices before it
    slices = dict(zip([source.name for source in items], read_each(items), strict=True))
    return combine(slices, min_slices=min_slices, allow_disjoint=allow_disjoint)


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
    spatial_key: str | None = None,
    barcode_key: str | None = None,
    not_genes: str | Sequence[str] | None = None,
) -> list[Source]:
    """Describe the slices at `paths`, reading only what tells them apart. See `read_slices` for the options."""
    files = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    check_size("The dataset", slices=len(files))
    if not files:
        raise InputError("There are no slices to read. Give at least one path.")

    def each(option: str, values: Any, size: int, of: str) -> list[Any]:
        if values is not None and (isinstance(values, str | os.PathLike) or len(values) != size):
            raise InputError(f"`{option}` must be a list of {size}. Give one value for each {of}.")
        return [None] * size if values is None else list(values)

    options: dict[str, Any] = {"um_per_unit": um_per_unit, "bin_size": bin_size, "slice_key": slice_key}
    options |= {"spatial_key": spatial_key, "barcode_key": barcode_key, "not_genes": not_genes}
    sides = each("coordinates", coordinates, len(files), "path"), each("labels", labels, len(files), "path")
    found = [part for own in zip(files, *sides, strict=True) for part in _source(*own, **options).parts()]
    names = _distinct_names(found) if names is None else each("names", names, len(found), "slice")
    depths = each("z", z, len(found), "slice")
    found = [replace(source, name=str(names[n]), z=depths[n]) for n, source in enumerate(found)]
    check_names(found, "The slices")
    return found


def _source(path: Any, coordinates: Any, labels: Any, not_genes: Any, **options: Any) -> Source:
    path, coordinates, labels = (
        p and Path(p).expanduser().absolute() for p in (Path(path), coordinates, labels)
    )
    not_genes = not_genes if isinstance(not_genes, str | None) else ",".join(not_genes)
    return Source(default_name(path), path, coordinates, labels, not_genes=not_genes, **options)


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


def check_names(found: list[Source], where: str) -> None:
    check_size(where, slices=len(found))
    name, times = Counter(source.name for source in found).most_common(1)[0]
    if times > 1:
        raise InputError(f"{where}: the name {name!r} is used {times} times. Give each slice its own name.")
