"""Count tables: legacy ST, Slide-seq, MERSCOPE, CosMx, or a lab's own."""

import re
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import keys
from stkit.errors import InputError
from stkit.io import _axes, _join
from stkit.io._locate import Located
from stkit.io._stereo import read_gem
from stkit.io._text import (
    examples,
    first_rows,
    heading,
    is_number,
    logger,
    numbers,
    open_text,
    plain,
    read_matrix,
    reading,
)
from stkit.io._tidy import assemble
from stkit.pp._genes import is_row_numbers

# Words in the headings of measurements that no gene has for a name
_NOT_A_GENE = re.compile(
    r"area|volume|size|perimeter|width|height|diameter|fov|field|tile|total|sum|n?counts?|nfeatures?|ngenes?|genes|n?umis?|"
    r"percent|pct|id|ident|clusters?|label|batch|sample|section|slice|slide|region|bregma"
)
_MOST_NOTES = 40  # columns that are not genes, at one side of a table


def annotations(head: list[str], found: Located) -> list[str]:
    """The headings that are not those of genes, or of spots, which have digits."""
    edges = head if len(head) <= 2 * _MOST_NOTES else head[:_MOST_NOTES] + head[-_MOST_NOTES:]
    axes = _axes.axes(edges, found.spatial_key)

    def is_note(name: str) -> bool:
        words = re.split(r"[\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).casefold())
        measurement = not re.search(r"\d(?<![m^]\d)", name) and any(map(_NOT_A_GENE.fullmatch, words))
        # Flies have genes named y and z, but only in a whole transcriptome.
        return measurement or (
            bool(axes or (name in ("z", "Z") and len(head) < 2000)) and _axes.is_axis(name)
        )

    told = [*axes, *found.not_genes, found.barcode_key, *(found.slice_key or "").split(",")]
    notes = [name for name in edges if is_note(name)]
    # Genes are what a table is mostly made of, even if each is headed like "Actb count".
    return [name for name in told if name and name in head] + (notes if len(notes) < len(edges) - 1 else [])


def read_count_table(found: Located) -> AnnData:
    """A table with spots in rows or in columns. Its columns that are not genes go to `obs`."""
    path, beside = found.files["counts"], found.files.get("coordinates")
    with reading(path, "a count table"), open_text(path) as stream:
        if re.search(r"(?im)^geneID\t.*\t(MID|UMI)Counts?\b", stream.read(4096)):
            return read_gem(found)
    table, axes = _read_positions(found) if beside else (pd.DataFrame(), [])
    values, columns, apart, notes = _read_counts(found, table.columns)

    def like_spots(names: Any) -> tuple[Any, ...]:
        names = pd.Index(names, dtype=object)
        placed = (
            beside
            and not is_row_numbers(names)
            and np.mean(_join.match_rows(names[:2000], table, beside)[0] >= 0)
        )
        return placed or 0, np.isfinite(_axes.xy_in_names(names[:50])).mean(), len(table) == len(names)

    own_axes = _axes.axes(notes, found.spatial_key)
    key = found.barcode_key if found.barcode_key in notes else _name_column(notes, like_spots)
    rows = pd.Index(np.arange(len(notes)).astype(str) if key is None else notes[key], dtype=object)
    evidence = like_spots(rows)
    headed_by_gene = heading(notes, "(gene|symbol)(id|name|symbol)?s?") is not None
    if not own_axes and (headed_by_gene or (evidence[0] < 1 and like_spots(columns) > evidence)):
        var = pd.DataFrame(index=rows)
        for name, pattern in (("gene_ids", "geneids?"), ("gene_symbols", "genenames?|(gene)?symbols?")):
            if column := heading(notes.columns.drop(key, errors="ignore"), pattern):
                var[name] = notes[column].to_numpy()
        if notes_in_rows := annotations(list(rows), found):
            values, var = values[~rows.isin(notes_in_rows)], var.drop(notes_in_rows)
        adata, named = assemble(values.T, columns, var, path), True
    else:
        measured = apart | _is_measurement(values)
        notes[columns[measured]] = values[:, measured].toarray().astype(str)
        if measured.any():
            logger.warning("%s: %s hold no counts, and are in obs.", path, examples(columns[measured], 20))
            values, columns = values[:, ~measured], columns[~measured]
        adata, named = assemble(values, rows, pd.DataFrame(index=columns), path), key is not None
        _join.annotate(adata, notes.drop(columns=[key, *own_axes], errors="ignore"), path)
    if beside:
        if found.kind == "merscope" and axes[0] == "center_x":
            adata.obs[keys.UM_PER_UNIT] = 1.0
        return _join.join_positions(adata, table, axes, beside, found.barcode_key, named=named)
    xy = _axes.xy_of(notes, own_axes, path) if own_axes else _axes.xy_in_names(adata.obs_names)
    if not np.isfinite(xy).any():
        raise InputError(
            f"{path} has no positions: no coordinates file is beside it, and its spots ({examples(rows)}) are not "
            "named like 10x13. Name their table as `coordinates`, or their columns as `spatial_key`, like 'u,v'."
        )
    return _join.place(adata, xy, path, own_axes[0] if own_axes else "")


def _read_positions(found: Located) -> tuple[pd.DataFrame, list[Any]]:
    """The coordinates file. A vendor's has dozens of measurements, which are not read."""
    path = found.files["coordinates"]
    keep: list[Any] = []
    if found.kind != "table" and (axes := _axes.axes(head := first_rows(path)[0], found.spatial_key)):
        needed = ("fov", "area", "areaum2") if found.kind == "cosmx" else ()
        keep = [name for name in head if _join.is_name(name) or plain(name) in needed]
        keep += [head[0], *axes, found.barcode_key, *(found.slice_key or "").split(",")]
    return _join.read_positions(path, found.spatial_key, keep)


def _read_counts(
    found: Located, shared: Container[str] = ()
) -> tuple[Any, pd.Index, np.ndarray, pd.DataFrame]:
    """A table's numbers, their headings, which of those stand apart from the rest, and its other columns.

    A leading column is no gene if the table of positions `shared` its heading, or if it lists unique numbers.
    """
    path = found.files["counts"]

    def pick(head: list[str]) -> list[str]:
        return annotations(head, found) + [name for name in head[:3] if name in shared]

    values, head, is_text, notes = read_matrix(path, pick)
    first = notes.iloc[:, 0] if head[0] in notes else pd.Series([""])
    lists_ids = len(first) >= 20 and first.is_unique and first.str.isdigit().all()
    if all(map(is_number, first[:8])) and not (lists_ids or _join.is_name(head[0]) or head[0] in pick(head)):
        counts = numbers(notes.pop(head[0]), path, notes.attrs["separator"], counts=True)
        values, is_text[0] = sparse.hstack([sparse.csr_matrix(counts[:, None]), values], "csr"), False
    columns = pd.Index(head, dtype=object)[~is_text]
    if columns.empty or (columns.has_duplicates and all(map(is_number, columns))):
        raise InputError(f"{path} is not a count table. It needs one row of names, and numbers below it.")
    if (total := notes.isin(["Total", "total", "TOTAL"]).any(axis=1).to_numpy()).any():
        values, notes = values[~total], notes[~total].copy()
    # Genes stand together, so a few columns that annotations cut off from them are annotations too.
    run = np.cumsum(is_text)[~is_text]
    apart = run != np.bincount(run).argmax()
    return values, columns, apart & (apart.sum() <= min(_MOST_NOTES, 0.4 * len(apart))), notes


def _name_column(notes: pd.DataFrame, like_spots: Callable[[Any], Any]) -> Any:
    """The column that names the rows: the one most like the spots, or else the first that can."""
    options = []
    for name, column in notes.items():
        whole_or_words = not any(is_number(cell) and not cell.isdigit() for cell in column[:8])
        if (
            any(column)
            and not _axes.is_axis(name)
            and (_join.is_name(name) or (whole_or_words and column.is_unique))
        ):
            options.append(name)
    if len(options) < 2:
        return next(iter(options), None)

    def merit(name: str) -> tuple[Any, ...]:
        return notes[name].is_unique, like_spots(notes[name]), not is_number(notes[name].iloc[0])

    return max(options, key=merit)


def _is_measurement(values: sparse.csr_matrix) -> np.ndarray:
    """The few columns that hold negative values, or mostly fractions where all others are whole."""
    sample = values[:: 1 + values.shape[0] // 500]
    negative, fractions = (
        np.bincount(sample.indices[odd], minlength=values.shape[1])
        for odd in (sample.data < 0, sample.data % 1 != 0)
    )
    mostly = fractions > max(sample.shape[0] / 2, 2)
    odd = (negative > 0) | (mostly & (fractions[~mostly].sum() == 0))
    return odd & (odd.mean() < 0.4)


def read_cosmx(found: Located) -> AnnData:
    """CosMx flat files. Cell numbers restart in each field, so cells are named `cell_fov`, as in squidpy."""
    path, beside = found.files["counts"], found.files["coordinates"]
    table, axes = _read_positions(found)
    values, genes, _, notes = _read_counts(found)
    names, barcodes = _cell_names(notes, path), _cell_names(table, beside)
    cells = ~names.str.startswith("0_").to_numpy()  # cell 0 holds what lies outside every cell
    adata = assemble(values[cells], names[cells], pd.DataFrame(index=genes), path)
    adata = _join.join_positions(adata, table[axes].assign(barcode=barcodes), axes, beside, "barcode")
    adata.obsm[keys.SPATIAL][:, 1] *= -1  # the slide's y points up, and an image's down
    adata.obs["fov"] = pd.Categorical(adata.obs_names.str.split("_").str[-1])
    areas = [heading(table, name) for name in ("areaum2", "area")]
    if all(areas) and keys.UM_PER_UNIT not in adata.obs:
        square_um, pixels = np.nansum(_axes.xy_of(table, areas, beside), axis=0)
        adata.obs[keys.UM_PER_UNIT] = np.sqrt(square_um / pixels)
    return adata


def _cell_names(table: pd.DataFrame, path: Path) -> pd.Series:
    cell, fov = heading(table, "cellid"), heading(table, "fov")
    if not (cell and fov):
        raise InputError(f"{path} has no columns fov and cell_ID. Export the CosMx flat files again.")
    return table[cell].str.replace(r".*_", "", regex=True) + "_" + table[fov]
