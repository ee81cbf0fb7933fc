"""One reader a format. Each returns counts with `obsm["spatial"]`, and units in `obs` where known."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import keys
from stkit.errors import InputError
from stkit.io import _join
from stkit.io._combine import unique_names
from stkit.io._limits import check_size
from stkit.io._locate import is_zarr
from stkit.io._spatialdata import centroids
from stkit.io._store import load
from stkit.io._text import NAME_COLUMN, logger, numbers, open_bytes, open_text, plain, read_matrix, reading

Files = dict[str, Path]
UNPLACED = "without_position"
_CONTROL = r"(?i)blank[-_ ]?\d|negprb|negative\d|negcontrol|systemcontrol|falsecode|\w+codeword_"


def _assemble(values: Any, spots: Any, var: pd.DataFrame, path: Path) -> AnnData:
    """Counts without control probes."""
    spots = pd.Index(np.asarray(spots), dtype=object)
    if spots.has_duplicates:
        raise InputError(
            f"{path} lists the spot {_join.examples(spots[spots.duplicated()])} twice. Keep one."
        )
    genes = ~var.index.str.match(_CONTROL)
    if "feature_types" in var and (expression := var["feature_types"] == "Gene Expression").any():
        genes &= expression.to_numpy()
    values, var = sparse.csr_matrix(values, dtype=np.float32), var[genes]
    var.index = unique_names(var.index)
    return AnnData(values if genes.all() else values[:, genes], obs=pd.DataFrame(index=spots), var=var)


def _place(adata: AnnData, xy: np.ndarray, path: Path, wanted: np.ndarray | bool = True) -> AnnData:
    """Give spots their positions. Those without one are left out, counted and reported."""
    placed = np.isfinite(xy).all(axis=1)
    if not (placed & wanted).any():
        raise InputError(f"{path} puts no spot on the tissue. Check that it belongs to this slice.")
    if not placed.all():
        logger.warning(
            "%s has no position for %d of %d spots, such as %s. They are left out.",
            *(path, np.sum(~placed), len(xy), _join.examples(adata.obs_names[~placed])),
        )
    adata.obsm[keys.SPATIAL] = xy
    adata.uns[UNPLACED] = int(np.sum(~placed))
    return adata if (placed & wanted).all() else adata[placed & wanted].copy()


def _place_by_table(adata: AnnData, table: pd.DataFrame, path: Path, *, on_tissue: bool = True) -> AnnData:
    """Join a table of positions, with what it says of the grid, the tissue and the units."""
    rows = _join.position_rows(adata.obs_names, table, path)
    table = table.iloc[np.where(rows >= 0, rows, rows.max())]
    for name in ("array_row", "array_col"):
        if plain(name) in table:
            adata.obs[name] = pd.to_numeric(numbers(table[plain(name)], path, None), downcast="integer")
    if unit := {"um": 1.0, "mm": 1000.0}.get(_join.axes(table)[0][-2:]):
        adata.obs[keys.UM_PER_UNIT] = unit
    flag = next((name for name in ("intissue", "selected") if name in table and on_tissue), None)
    wanted = ~table[flag].astype(str).str.lower().isin(["0", "0.0", "false"]).to_numpy() if flag else True
    return _place(adata, np.where(rows[:, None] >= 0, _join.xy_of(table, path), np.nan), path, wanted)


def visium_units(adata: AnnData, scales: Any) -> float:
    """Micrometres per pixel, from the grid's 100 µm pitch: the stated spot diameter is only for display."""
    if scales.get("microns_per_pixel"):
        return float(scales["microns_per_pixel"])
    if not {"array_row", "array_col"} <= set(adata.obs):
        return np.nan
    grid = adata.obs[["array_col", "array_row"]].to_numpy(float) * [50, 50 * np.sqrt(3)]
    xy = np.asarray(adata.obsm[keys.SPATIAL], float)[:, :2]
    grid, xy = grid - grid.mean(axis=0), xy - xy.mean(axis=0)
    if not (np.isfinite(grid).all() and np.isfinite(xy).all() and grid.any() and xy.any()):
        return np.nan
    stretch = np.linalg.svd(grid.T @ xy, compute_uv=False).sum() / np.sqrt((grid**2).sum() * (xy**2).sum())
    return float(np.sqrt((grid**2).sum() / (xy**2).sum())) if stretch > 0.999 else np.nan


@contextmanager
def unzipped(path: Path) -> Iterator[Path]:
    """A path that HDF5 can open: GEO gzips such files too."""
    if path.suffix.lower() != ".gz":
        yield path
        return
    with TemporaryDirectory() as folder:
        readable = Path(folder, path.stem)
        with reading(path, "a gzip file"), open_bytes(path) as source, readable.open("wb") as copy:
            shutil.copyfileobj(source, copy)
        yield readable


def _read_10x_counts(files: Files) -> AnnData:
    path = files["counts"]
    if "barcodes" not in files:
        with reading(path, "a 10x count matrix"), unzipped(path) as readable:
            with h5py.File(readable) as file:
                group: Any = file.get("matrix") or next(iter(file.values()), {})
                genes, spots = group["shape"][:]
                check_size(str(path), spots=spots, genes=genes, nonzeros=2 * len(group["data"]))
            from scanpy import read_10x_h5

            found = read_10x_h5(readable, gex_only=False)
        return _assemble(found.X, found.obs_names, found.var, path)
    from scipy.io import mminfo, mmread

    # scanpy's reader needs fixed names and compression, and turns the gene NA into a missing value.
    lists = {}
    for role in ("barcodes", "features"):
        with reading(files[role], f"a list of {role}"), open_text(files[role]) as stream:
            separator = "," if ".csv" in files[role].suffixes else "\t"
            lists[role] = pd.read_csv(stream, sep=separator, header=None, dtype=str, keep_default_na=False)
    features = lists["features"].iloc[:, :3]
    var = features.set_axis(["gene_ids", "symbol", "feature_types"][: features.shape[1]], axis=1)
    var = var.set_index("symbol" if "symbol" in var else "gene_ids")
    with reading(path, "a Matrix Market file"):
        genes, spots, stored = mminfo(path)[:3]
        check_size(str(path), spots=spots, genes=genes, nonzeros=3 * stored)
        for role, size in (("barcodes", spots), ("features", genes)):
            if len(lists[role]) != size:
                raise InputError(
                    f"{files[role]} lists {len(lists[role])} {role}, but {path.name} has {size}. One is "
                    "truncated or from another sample; download them again."
                )
        return _assemble(mmread(path).T, lists["barcodes"][0], var, path)


def read_tenx(files: Files, bin_size: int | None) -> AnnData:
    """Visium, Visium HD and Xenium. squidpy needs images and fixed names, and spatialdata-io a whole run."""
    table = _join.read_positions(files["coordinates"])
    filtered = "filtered" in "/".join(files["counts"].parts[-2:]).lower()
    adata = _place_by_table(_read_10x_counts(files), table, files["coordinates"], on_tissue=not filtered)
    scales: dict[str, float] = {}
    if "scales" in files:
        with reading(files["scales"], "scale factors"), open_text(files["scales"]) as stream:
            scales = {k: v for k, v in dict(json.load(stream)).items() if isinstance(v, int | float)}
    if bin_size and scales.get("bin_size_um", bin_size) != bin_size:
        raise InputError(f"{files['counts']} does not have {bin_size} µm bins. Name the run's own folder.")
    images: dict[str, np.ndarray] = {
        size: _read_image(files[size]) for size in ("hires", "lowres") if size in files
    }
    if "morphology" in files and not (find_spec("tifffile") and find_spec("imagecodecs")):
        logger.warning("%s is left out: reading it needs the 'spatialdata' extra.", files["morphology"])
    elif "morphology" in files:
        images, scales = _read_morphology(files["morphology"])
    if scales:
        adata.uns["spatial"] = {"slice": {"images": images, "scalefactors": scales}}
    if keys.UM_PER_UNIT not in adata.obs:
        adata.obs[keys.UM_PER_UNIT] = 1.0 if "xcentroid" in table else visium_units(adata, scales)
    return adata


def _read_image(path: Path) -> np.ndarray:
    from PIL import Image

    with reading(path, "an image"), open_bytes(path) as stream, Image.open(stream) as image:
        return np.array(image if image.mode.startswith(("I", "F")) else image.convert("RGB"))


def _read_morphology(path: Path) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """Xenium's DAPI image, from the first level of its pyramid that is at most 4,000 pixels a side."""
    from tifffile import TiffFile

    with reading(path, "an OME-TIFF image"), TiffFile(path, is_ome=False) as file:
        levels = [level.keyframe for level in file.series[0].levels]
        level = next((level for level in levels if max(level.shape) <= 4000), levels[-1])
        um_per_pixel = re.search(r'PhysicalSizeX="([\d.]+)"', levels[0].description)
        scale = level.shape[1] / levels[0].shape[1] / float(um_per_pixel[1] if um_per_pixel else 0.2125)
        return {"hires": level.asarray()}, {"tissue_hires_scalef": scale, "spot_diameter_fullres": 10.0}


def read_table(files: Files, bin_size: int | None) -> AnnData:
    """A count table with spots in rows or in columns: legacy ST, Slide-seq, MERSCOPE, or a lab's own."""
    path, beside = files["counts"], files.get("coordinates")
    with reading(path, "a count table"), open_text(path) as stream:
        if re.search(r"(?im)^geneID\t.*\t(MID|UMI)Counts?\b", stream.read(4096)):
            return read_gem(files, bin_size)
    table = _join.read_positions(beside) if beside else None
    values, columns, notes = read_matrix(path, _join.axes)
    texts = [name for name in notes if name not in _join.axes(notes) and notes[name].any()]
    texts.sort(key=lambda name: not NAME_COLUMN.fullmatch(name))
    if ignored := [name for name in texts[1:] if not NAME_COLUMN.fullmatch(name)]:
        logger.warning("%s: the columns %s hold no counts and are left out.", path, ignored)
    rows = pd.Index(notes[texts[0]] if texts else np.arange(len(notes)).astype(str), dtype=object)
    if (total := rows.str.lower() == "total").any():
        values, rows, notes = values[~total], rows[~total], notes[~total]
    if (total := columns.str.lower() == "total").any():
        values, columns = values[:, ~total], columns[~total]

    def like_spots(names: pd.Index) -> tuple[Any, ...]:
        placed = np.mean(_join.match_rows(names[:2000], table, beside)[0] >= 0) if beside else 0.0
        spelt = np.isfinite(_join.xy_in_names(names[:50])).mean()
        return placed, spelt, table is not None and len(table) == len(names)

    var, evidence = pd.DataFrame(index=columns), like_spots(rows)
    gene_columns = [name for name in texts if name.startswith(("gene", "symbol"))]
    if gene_columns or (evidence[0] < 1 and like_spots(columns) > evidence):
        values, rows, var = values.T, columns, pd.DataFrame(index=rows)
        for name in gene_columns[1:]:
            var["gene_ids" if name.endswith(("id", "ids")) else "gene_symbols"] = notes[name].to_numpy()
    check_size(str(path), spots=len(rows), genes=len(var))
    adata = _assemble(values, rows, var, path)
    if beside:
        return _place_by_table(adata, table, beside)
    xy = _join.xy_of(notes, path) if _join.axes(notes) else _join.xy_in_names(rows)
    if not np.isfinite(xy).any():
        raise InputError(
            f"{path} has no positions: no coordinates file is beside it, and its spots "
            f"({_join.examples(rows)}) are not named like 10x13. Name their table as `coordinates`."
        )
    return _place(adata, xy, path)


def read_merscope(files: Files, bin_size: int | None) -> AnnData:
    adata = read_table(files, bin_size)
    if "cell_metadata" in files["coordinates"].name.lower():
        adata.obs[keys.UM_PER_UNIT] = 1.0
    return adata


def read_cosmx(files: Files, bin_size: int | None) -> AnnData:
    """CosMx flat files. Cell numbers restart in each field, so cells are named `cell_fov`, as in squidpy."""
    path, table = files["counts"], _join.read_positions(files["coordinates"])
    values, genes, notes = read_matrix(path, lambda _: ["fov", "cellid", "cell"])
    for file, frame in ((path, notes), (files["coordinates"], table)):
        if not {"fov", "cellid"} <= set(frame):
            raise InputError(f"{file} has no columns fov and cell_ID. Export the CosMx flat files again.")
        frame["barcode"] = frame["cellid"].str.replace(r".*_", "", regex=True) + "_" + frame["fov"]
    cells = ~notes["barcode"].str.startswith("0_").to_numpy()  # cell 0 holds what lies outside every cell
    adata = _assemble(values[cells], notes["barcode"][cells], pd.DataFrame(index=genes), path)
    adata = _place_by_table(adata, table[["barcode", *_join.axes(table)]], files["coordinates"])
    adata.obs["fov"] = pd.Categorical(adata.obs_names.str.split("_").str[-1])
    if {"area", "areaum2"} <= set(table) and keys.UM_PER_UNIT not in adata.obs:
        square_um, pixels = (
            np.nansum(numbers(table[c], files["coordinates"], None)) for c in ("areaum2", "area")
        )
        adata.obs[keys.UM_PER_UNIT] = np.sqrt(square_um / pixels)
    return adata


def read_gem(files: Files, bin_size: int | None) -> AnnData:
    """Stereo-seq records, summed in square bins of `bin_size` DNBs, or by cell if the file has cells."""
    import pyarrow
    from pyarrow import csv

    path = files["counts"]
    with reading(path, "a GEM file"):
        with open_text(path) as stream:
            comments = []
            while (line := stream.readline()).startswith("#"):
                comments.append(line)
        header = {plain(name): name for name in line.rstrip("\n").split("\t")}
        count = next(
            (header[n] for n in ("midcount", "midcounts", "umicount", "umicounts") if n in header), None
        )
        if not count or not {"geneid", "x", "y"} <= set(header):
            raise InputError(f"{path} has no columns geneID, x, y and MIDCount. Export it again as GEM.")
        cell = (
            None if bin_size else next((header[n] for n in ("cellid", "label", "cell") if n in header), None)
        )
        text = [header[name] for name in ("geneid", "genename") if name in header] + ([cell] if cell else [])
        types = dict.fromkeys(text, pyarrow.dictionary(pyarrow.int32(), pyarrow.string()))
        types |= dict.fromkeys([header["x"], header["y"], count], pyarrow.int32())
        check_size(str(path), nonzeros=path.stat().st_size // (1 if path.suffix == ".gz" else 4))
        records = csv.read_csv(
            path,
            csv.ReadOptions(skip_rows=len(comments)),
            csv.ParseOptions(delimiter="\t"),
            csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[]),
        ).to_pandas(self_destruct=True)
    records = records[records[cell] != "0"] if cell else records
    if records.empty:
        raise InputError(f"{path} has a header but no rows. Export it again.")
    x, y = (records[header[axis]].to_numpy() for axis in "xy")
    if cell:
        spot, cells = pd.factorize(records[cell])
        names, xy = (
            cells.astype(str),
            np.column_stack([np.bincount(spot, a) / np.bincount(spot) for a in (x, y)]),
        )
    else:
        given = int(found[1]) if (found := re.search(r"#BinSize=(\d+)", "".join(comments))) else 1
        if given > 1 and np.gcd.reduce(x - x[0]) % given:  # binned already, and numbered by bin
            x, y = x * given, y * given
        size = max(bin_size or (50 if given == 1 else given), given)
        spot, codes = pd.factorize(((x // size).astype(np.int64) << 32) + y // size + 2**31, sort=True)
        check_size(f"{path} at bin size {size}", spots=len(codes))
        corners = np.column_stack([codes >> 32, (codes & 0xFFFFFFFF) - 2**31]) * size
        names, xy = [f"{left}_{top}" for left, top in corners.tolist()], corners + (size - 1) / 2
    ids = records[header["geneid"]].cat
    var = pd.DataFrame(index=ids.categories)
    if "genename" in header:
        symbols = records[header["genename"]].groupby(records[header["geneid"]], observed=False).first()
        var = pd.DataFrame({"gene_ids": ids.categories}, index=symbols.astype(str).to_numpy())
    values = sparse.csr_matrix((records[count].to_numpy(np.float32), (spot, ids.codes)), (len(xy), len(var)))
    adata = _place(_assemble(values, names, var, path), xy, path)
    adata.obs[keys.UM_PER_UNIT] = (
        0.715 if "DP84" in "".join([path.name, *comments]) else 0.5
    )  # the chip's pitch
    return adata


def _with_positions(adata: AnnData, files: Files) -> AnnData:
    """Find the positions of an AnnData that another program wrote."""
    if "coordinates" in files:
        return _place_by_table(adata, _join.read_positions(files["coordinates"]), files["coordinates"])
    stored = next(
        (key for key in ("spatial_fov", "global", keys.SPATIAL, "X_spatial") if key in adata.obsm), None
    )
    table = adata.obs.rename(columns=plain)
    if stored != keys.SPATIAL and keys.SPATIAL in adata.obsm:
        # The CosMx readers of squidpy and spatialdata-io put positions within a field of view here.
        adata.obsm["spatial_local"] = adata.obsm[keys.SPATIAL]
    if not stored and not _join.axes(table):
        raise InputError(
            f"{files['counts']} has no positions. Put them in obsm['spatial'], or name a table of "
            "barcode,x,y as `coordinates`."
        )
    adata.obsm[keys.SPATIAL] = (
        np.asarray(adata.obsm[stored]) if stored else _join.xy_of(table, files["counts"])
    )
    return adata


def _zarr_table(path: Path, bin_size: int | None) -> Path:
    """The AnnData in a Zarr store: the store itself, or a table of a SpatialData store."""
    if (path / "obs").exists():
        return path
    tables = {t.name: t for t in sorted(path.glob("table*/*")) if is_zarr(t)}
    for name in (f"square_{bin_size or 8:03.0f}um", "table", *(tables if len(tables) == 1 else ())):
        if name in tables:
            return tables[name]
    raise InputError(f"{path} has the tables {list(tables)}. Name one table's folder, under 'tables'.")


@contextmanager
def open_store(path: Path, bin_size: int | None) -> Iterator[tuple[Any, Path]]:
    """The root of an h5ad file or Zarr table, and its path. One too large is refused by its shapes."""
    with reading(path, "AnnData"), ExitStack() as stack:
        if path.is_dir():
            import zarr

            store: Any = zarr.open_group(readable := _zarr_table(path, bin_size), mode="r")
        else:
            store = stack.enter_context(h5py.File(readable := stack.enter_context(unzipped(path))))
        if "obs" not in store:
            raise ValueError("it has no obs")
        if (values := store.get("X")) is not None:
            dense = hasattr(values, "shape")
            spots, genes = values.shape if dense else values.attrs.get("shape", (0, 0))
            stored = values.size // 2 if dense else values["data"].size
            check_size(str(path), spots=spots, genes=genes, nonzeros=stored)
        yield store, readable


def read_anndata(files: Files, bin_size: int | None) -> AnnData:
    """h5ad, Zarr or SpatialData. Only a table without its own positions needs the spatialdata package."""
    with open_store(files["counts"], bin_size) as (_, path):
        adata = anndata.read_zarr(path) if path.is_dir() else load(path)
        link = adata.uns.get("spatialdata_attrs")
        if link and path.is_dir() and keys.SPATIAL not in adata.obsm and "coordinates" not in files:
            return _place(adata, centroids(path.parent.parent, adata.obs, link), path)
    return _with_positions(adata, files)


READERS = {
    "tenx": read_tenx,
    "table": read_table,
    "merscope": read_merscope,
    "cosmx": read_cosmx,
    "gem": read_gem,
    "anndata": read_anndata,
}
