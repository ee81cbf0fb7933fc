"""Count tables: legacy ST, Slide-seq, MERSCOPE, CosMx, or a lab's own."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import keys
from stkit.errors import InputError
from stkit.io import _axes, _join
from stkit.io._limits import check_size
from stkit.io._locate import Located
from stkit.io._text import examples, first_rows, heading, is_number, logger, numbers, plain, read_matrix
from stkit.io._tidy import assemble
from stkit.pp._genes import is_row_numbers

# Words in the headings of measurements that no gene has for a name
_NOT_A_GENE = re.compile(
    r"area|volume|size|perimeter|width|height|diameter|fov|field|tile|total|n?counts?|nfeatures?|genes|n?umis?|"
    r"percent|pct|id|ident|clusters?|label|batch|sample|section|slice|slide|region|bregma"
)
_MOST_NOTES = 40  # columns that are not genes, at one side of a table


def annotations(head: list[str], found: Located) -> list[str]:
    """The headings that are not those of genes, or of spots, which have digits."""
    axes = _axes.axes(head, found.spatial_key)

    def is_note(name: str) -> bool:
        words = re.split(r"[\W_]+", re.sub(r"(?<=[a-z])(?=ID)", " ", name).casefold())
        measurement = not re.search(r"\d(?<![mx^]\d)", name) and any(map(_NOT_A_GENE.fullmatch, words))
        return measurement or bool(axes and _axes.is_axis(name))

    edges = head if len(head) <= 2 * _MOST_NOTES else head[:_MOST_NOTES] + head[-_MOST_NOTES:]
    told = [*axes, *found.not_genes, *(found.slice_key or "").split(",")]
    notes = [name for name in edges if is_note(name)]
    # Genes are what a table is mostly made of, even if each is headed like "Actb count".
    return [name for name in told if name in head] + notes * (len(notes) < len(edges) - 1)


def read_count_table(found: Located) -> AnnData:
    """A table with spots in rows or in columns. Its columns that are not genes go to `obs`."""
    path, beside = found.files["counts"], found.files.get("coordinates")
    table, axes = _read_positions(found) if beside else (None, [])
    values, head, is_text, notes = read_matrix(path, lambda head: annotations(head, found))
    if not _is_first_a_note(notes, head, found):
        first = numbers(notes.pop(head[0]), path, notes.attrs["separator"], counts=True)
        values, is_text[0] = sparse.hstack([sparse.csr_matrix(first[:, None]), values], "csr"), False
    columns = pd.Index(head, dtype=object)[~is_text]
    if columns.empty or (columns.has_duplicates and all(map(is_number, columns))):
        raise InputError(f"{path} is not a count table. It needs one row of names, and numbers below it.")
    if (total := notes.isin(["Total", "total", "TOTAL"]).any(axis=1).to_numpy()).any():
        values, notes = values[~total], notes[~total]

    def like_spots(names: Any) -> tuple[Any, ...]:
        names = pd.Index(names, dtype=object)
        placed = np.mean(_join.match_rows(names[:2000], table, beside)[0] >= 0) if beside else 0.0
        spelt = np.isfinite(_axes.xy_in_names(names[:50])).mean()
        return placed * (not is_row_numbers(names)), spelt, table is not None and len(table) == len(names)

    own_axes = _axes.axes(notes, found.spatial_key)
    key = _name_column(notes, found.barcode_key, like_spots)
    rows = pd.Index(np.arange(len(notes)).astype(str) if key is None else notes[key], dtype=object)
    evidence, genes_in_rows = like_spots(rows), heading(notes, "(gene|symbol).*") is not None
    if not own_axes and (genes_in_rows or (evidence[0] < 1 and like_spots(columns) > evidence)):
        check_size(str(path), spots=len(columns), genes=len(rows))
        var = pd.DataFrame(index=rows)
        for name, pattern in (("gene_ids", "geneids?"), ("gene_symbols", "genenames?|(gene)?symbols?")):
            if column := heading(notes.columns.drop(key, errors="ignore"), pattern):
                var[name] = notes[column].to_numpy()
        adata = assemble(values.T, columns, var, path)
    else:
        check_size(str(path), spots=len(rows), genes=len(columns))
        measured = _measurements(values, is_text)
        adata = assemble(
            values[:, ~measured] if measured.any() else values,
            rows,
            pd.DataFrame(index=columns[~measured]),
            path,
        )
        _join.annotate(adata, notes.drop(columns=[key, *own_axes], errors="ignore"), path)
        for name, column in zip(columns[measured], values[:, measured].toarray().T, strict=True):
            adata.obs[name] = pd.to_numeric(column.astype(str))
        if measured.any():
            logger.warning("%s: %s hold no counts, and are in obs.", path, examples(columns[measured], 20))
    if beside:
        named = key is not None or adata.n_obs != len(rows) or not adata.obs_names.equals(rows)
        vendor = found.kind == "merscope"
        adata = _join.join_positions(
            adata, table, axes, beside, barcode_key=found.barcode_key, named=named, partial=vendor
        )
        if vendor and axes[0] == "center_x":
            adata.obs[keys.UM_PER_UNIT] = 1.0
        return adata
    xy = _axes.xy_of(notes, own_axes, path) if own_axes else _axes.xy_in_names(adata.obs_names)
    if not np.isfinite(xy).any():
        raise InputError(
            f"{path} has no positions: no coordinates file is beside it, and its spots ({examples(rows)}) are not "
            "named like 10x13. Name their table as `coordinates`, or their columns as `spatial_key`, like 'u,v'."
        )
    return _join.place(adata, xy, path, own_axes[0] if own_axes else "")


def _read_positions(found: Located) -> tuple[pd.DataFrame, list[Any]]:
    """The coordinates file. A vendor's has dozens of measurements, which are not read."""
    path, keep = found.files["coordinates"], []
    if found.kind != "table" and (axes := _axes.axes(head := first_rows(path)[0], found.spatial_key)):
        keep = [name for name in head if re.fullmatch(f"{_join.NAMES}|fov|area(um2)?", plain(name))]
        keep += [head[0], *axes, found.barcode_key, *(found.slice_key or "").split(",")]
    return _join.read_positions(path, found.spatial_key, keep)


def _is_first_a_note(notes: pd.DataFrame, head: list[str], found: Located) -> bool:
    """Whether the first column holds anything but a gene's counts, which are numbers that soon repeat."""
    if head[0] in annotations(head, found) or re.fullmatch(_join.NAMES, plain(head[0])):
        return True
    column = notes[head[0]]
    all_differ = len(column) >= 20 and column.is_unique and column.str.isdigit().all()
    return all_differ or not all(map(is_number, column[:8]))


def _name_column(notes: pd.DataFrame, barcode_key: str | None, like_spots: Any) -> Any:
    """The column that names the rows: the one most like the spots, or else the first that can."""
    if barcode_key in notes:
        return barcode_key
    options = []
    for name, column in notes.items():
        headed = bool(re.fullmatch(_join.NAMES, plain(name)))
        words = not all(map(is_number, column[:8]))
        first = name == notes.columns[0] and (words or column.str.isdigit().all())
        if not _axes.is_axis(name) and (headed or ((words or first) and column.is_unique)):
            options.append(name)
    if len(options) < 2:
        return next(iter(options), None)
    return max(
        options,
        key=lambda name: (like_spots(notes[name]), notes[name].is_unique, not is_row_numbers(notes[name])),
    )


def _measurements(values: sparse.csr_matrix, is_text: np.ndarray) -> np.ndarray:
    """Which columns of numbers are not genes, by their values and their place."""
    sample = values[:: 1 + values.shape[0] // 2000]

    def times(marked: np.ndarray) -> np.ndarray:
        return np.bincount(sample.indices[marked], minlength=values.shape[1])

    # Fractions or negative values, in a few columns of a table that otherwise has none
    measured = np.zeros(values.shape[1], bool)
    for odd in (times(sample.data % 1 != 0) > max(sample.shape[0] / 2, 2), times(sample.data < 0) > 0):
        if (
            (odd.mean() < 0.4
            and not (sample[:, ~odd].data % 1).any())
            or (odd & (times(sample.data < 0) > 0)).sum() == odd.sum() < 0.1 * len(odd)
        ):
            measured |= odd
    # Genes stand together, so a few columns that annotations cut off from them are annotations too.
    run = np.cumsum(is_text)[~is_text]
    apart = run != np.bincount(run).argmax()
    return measured | (apart & (apart.sum() <= min(_MOST_NOTES, 0.4 * len(apart))))


def read_cosmx(found: Located) -> AnnData:
    """CosMx flat files. Cell numbers restart in each field, so cells are named `cell_fov`, as in squidpy."""
    path, beside = found.files["counts"], found.files["coordinates"]
    table, axes = _read_positions(found)
    values, head, is_text, notes = read_matrix(path, lambda head: annotations(head, found))
    names, barcodes = _cell_names(notes, path), _cell_names(table, beside)
    cells = ~names.str.startswith("0_").to_numpy()  # cell 0 holds what lies outside every cell
    adata = assemble(values[cells], names[cells], pd.DataFrame(index=pd.Index(head)[~is_text]), path)
    adata = _join.join_positions(adata, table[axes].assign(barcode=barcodes), axes, beside, partial=True)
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
