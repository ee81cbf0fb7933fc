"""Count tables: legacy ST, Slide-seq, MERSCOPE, CosMx, or a lab's own."""

import re
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import keys
from stkit.errors import InputError
from stkit.io import _axes, _join, _text
from stkit.io._join import is_name, lists_names
from stkit.io._locate import Located
from stkit.io._text import examples, heading, is_number, logger
from stkit.io._tidy import assemble
from stkit.pp._genes import is_row_numbers

# Words in the headings of measurements that no gene has for a name
_NOT_A_GENE = re.compile(
    r"area|volume|size|perimeter|width|height|diameter|fov|field|tile|total|sum|n?counts?|nfeatures?|ngenes?|genes|n?umis?|"
    r"percent|pct|id|ident|clusters?|label|batch|sample|section|slice|slide|region|bregma"
)
_MOST_NOTES = 40  # columns that are not genes, at one side of a table


def read_count_table(found: Located) -> AnnData:
    """A table with spots in rows or in columns. Its columns that are not genes go to `obs`."""
    path, beside = found.files["counts"], found.files.get("coordinates")
    table = _join.read_positions(found) if beside else pd.DataFrame()
    values, columns, notes = _read_counts(found, table.columns)

    def like_spots(names: pd.Index) -> tuple[float, float, bool]:
        """The shares of names that the positions list and that are like 10x13, and whether their number fits."""
        listed = _join.match_rows(names, table, beside)[0] >= 0 if beside and not is_row_numbers(names) else 0
        spelt = np.isfinite(_axes.xy_in_names(names[:50]))
        return float(np.mean(listed)), spelt.mean(), len(table) == len(names)

    def merit(name: Any) -> tuple[Any, ...]:
        names = pd.Index(notes[name], object)
        return names.is_unique, like_spots(names), not is_number(names[0])

    options = [name for name in notes if any(notes[name]) and (is_name(name) or lists_names(notes[name]))]
    key = found.barcode_key if found.barcode_key in notes else max(options, key=merit, default=None)
    rows = pd.Index(np.arange(len(notes)).astype(str) if key is None else notes[key], dtype=object)
    axes = _axes.axes(notes, found.spatial_key)
    others = notes.drop(columns=[key, "", *axes], errors="ignore")
    by_gene, evidence = heading(notes, "(gene|symbol)(id|name|symbol)?s?"), like_spots(rows)
    if not axes and (by_gene or (evidence[0] < 1 and like_spots(columns) > evidence)):
        genes = ~rows.isin(_annotations(list(rows), found))
        values, var = values if genes.all() else values[genes], others.set_axis(rows.rename(None))[genes]
        adata, named = assemble(values.T, columns, var, path), True
    else:
        if (measured := _is_measurement(values)).any():
            logger.warning("%s: %s hold no counts, and are in obs.", path, examples(columns[measured], 20))
            others[columns[measured]] = values[:, measured].toarray()
            values, columns = values[:, ~measured], columns[~measured]
        adata, named = assemble(values, rows, pd.DataFrame(index=columns), path), key is not None
        _join.annotate(adata, others, path)
    if beside:
        return _join.join_positions(adata, table, found, named=named)
    xy = _axes.xy_of(notes, axes, path) if axes else _axes.xy_in_names(adata.obs_names)
    if not np.isfinite(xy).any():
        raise InputError(
            f"{path} has no positions: no coordinates file is beside it, and its spots ({examples(rows)}) are not "
            "named like 10x13. Name their table as `coordinates`, or their columns as `spatial_key`, like 'u,v'."
        )
    return _join.place(adata, xy, path, *axes[:1])


def text_columns(rows: list[list[str]], found: Located, shared: Container[str] = ()) -> tuple[Any, Any]:
    """Which columns hold no counts, by a table's first rows, and which few more they cut off from the genes.

    A leading column is no gene if the table of positions `shared` its heading.
    """
    head, *sample = rows
    named = {"", *_annotations(head, found), *(name for name in head[:3] if name in shared)}
    is_text = np.array([name in named for name in head])
    is_text[0] |= is_name(head[0])
    for n, cells in zip(range(len(head)), zip(*sample, strict=False), strict=False):
        if not cells[0].isdigit() and not any(map(is_number, cells)):
            is_text[n] |= not set(cells) <= set(_text.MISSING)
    run = np.cumsum(is_text)
    apart = ~is_text & (run != np.bincount(run, ~is_text).argmax())
    return is_text, apart & (apart.sum() <= min(_MOST_NOTES, 0.4 * np.sum(~is_text)))


def _annotations(head: list[str], found: Located) -> list[str]:
    """The headings that are not those of genes, or of spots, which have digits."""
    edges = head if len(head) <= 2 * _MOST_NOTES else head[:_MOST_NOTES] + head[-_MOST_NOTES:]
    axes = _axes.axes(edges, found.spatial_key)

    def is_note(name: str) -> bool:
        words = re.split(r"[\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).casefold())
        measurement = not re.search(r"\d(?<![m^]\d)", name) and any(map(_NOT_A_GENE.fullmatch, words))
        depth = name in ("z", "Z") and len(head) < 2000  # in a whole transcriptome, z is a gene of flies
        return measurement or depth or (bool(axes) and _axes.is_axis(name))

    notes = list(filter(is_note, edges))
    # Genes are what a table is mostly made of, even if each is headed like "Actb count".
    return [*axes, *found.not_genes, *(notes if len(notes) < len(edges) - 1 else [])]


def _read_counts(found: Located, shared: Container[str] = ()) -> tuple[Any, pd.Index, pd.DataFrame]:
    """A table's numbers, their headings, and its other columns."""
    path = found.files["counts"]
    rows = _text.first_rows(path)
    head, (is_text, apart) = pd.Index(rows[0], dtype=object), text_columns(rows, found, shared)
    if apart.any():
        logger.warning("%s: %s stand apart from the genes, and are in obs.", path, examples(head[apart], 20))
    is_text |= apart
    values, notes = _text.read_matrix(path, np.r_[True, is_text[1:]])
    is_text[0] = is_text[0] or (len(notes) >= 20 and lists_names(notes[head[0]]))
    if not is_text[0]:  # the first column is a gene after all
        counts = _text.numbers(notes.pop(head[0]), path, counts=True)
        values = sparse.hstack([sparse.csr_matrix(counts[:, None]), values], "csr")
    columns = head[~is_text]
    if columns.empty or (columns.has_duplicates and all(map(is_number, columns))):
        raise InputError(f"{path} is not a count table. It needs one row of names, and numbers below it.")
    total = notes.isin(["Total", "total", "TOTAL"]).any(axis=1).to_numpy()
    return values[~total] if total.any() else values, columns, notes[~total].copy()


def _is_measurement(values: sparse.csr_matrix) -> np.ndarray:
    """The few columns that hold negative values, or mostly fractions where all others are whole."""
    sample = values[:: 1 + values.shape[0] // 500]
    negative = np.bincount(sample.indices, sample.data < 0, values.shape[1])
    fractions = np.bincount(sample.indices, sample.data % 1 != 0, values.shape[1])
    mostly = fractions > max(sample.shape[0] / 2, 2)
    odd = (negative > 0) | (mostly & (fractions[~mostly].sum() == 0))
    return odd & (odd.mean() < 0.4)


def read_cosmx(found: Located) -> AnnData:
    """CosMx flat files. Cell numbers restart in each field, so cells are named `cell_fov`, as in squidpy."""
    path, beside, table = found.files["counts"], found.files["coordinates"], _join.read_positions(found)
    values, genes, notes = _read_counts(found)
    names = _cell_names(notes, path)
    cells = ~names.str.startswith("0_").to_numpy()  # cell 0 holds what lies outside every cell
    adata = assemble(values[cells], names[cells], pd.DataFrame(index=genes), path)
    positions = table[_axes.axes(table, found.spatial_key)].assign(barcode=_cell_names(table, beside))
    adata = _join.join_positions(adata, positions, found._replace(barcode_key="barcode"))
    adata.obsm[keys.SPATIAL][:, 1] *= -1  # the slide's y points up, and an image's down
    adata.obs["fov"] = pd.Categorical(adata.obs_names.str.split("_").str[-1])
    if (
        all(areas := [heading(table, "areaum2"), heading(table, "area")])
        and keys.UM_PER_UNIT not in adata.obs
    ):
        square_um, pixels = np.nansum(_axes.xy_of(table, areas, beside), axis=0)
        adata.obs[keys.UM_PER_UNIT] = np.sqrt(square_um / pixels)
    return adata


def _cell_names(table: pd.DataFrame, path: Path) -> pd.Series:
    cell, fov = heading(table, "cellid"), heading(table, "fov")
    if not (cell and fov):
        raise InputError(f"{path} has no columns fov and cell_ID. Export the CosMx flat files again.")
    return table[cell].str.replace(r".*_", "", regex=True) + "_" + table[fov]
