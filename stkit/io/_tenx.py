"""Counts in 10x's h5 and Matrix Market layouts: Visium, Visium HD, Xenium and others."""

import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import keys
from stkit.errors import InputError
from stkit.io import _join
from stkit.io._limits import check_size
from stkit.io._locate import Located
from stkit.io._text import first_rows, heading, logger, open_bytes, open_text, read_table, reading, unzipped
from stkit.io._tidy import assemble


def read_tenx(found: Located) -> AnnData:
    """Counts and positions. squidpy needs images and fixed names, and spatialdata-io a whole run."""
    files, path = found.files, found.files["coordinates"]
    adata = _read_mtx(files) if "barcodes" in files else _read_h5(files["counts"])
    if ".geojson" in path.suffixes:
        table, axes = _cell_centres(path), ["x", "y"]
    else:
        xenium = [name for name in first_rows(path)[0] if name in ("cell_id", "x_centroid", "y_centroid")]
        keep = xenium if len(xenium) == 3 and not found.spatial_key else ()
        table, axes = _join.read_positions(path, found.spatial_key, keep)
    visium = heading(table, "intissue")
    if visium and "filtered" in "/".join(files["counts"].parts[-2:]).lower():
        table = table.drop(columns=visium)
    key = found.barcode_key or (visium and heading(table, "barcode"))
    adata = _join.join_positions(adata, table, axes, path, barcode_key=key)
    if axes[0] == "x_centroid":
        adata.obs[keys.UM_PER_UNIT] = 1.0
    if "libraries" in files:  # spaceranger aggr ends each barcode with the number of its library's row
        names = read_table(files["libraries"], "an aggregation file").iloc[:, 0]
        with reading(files["libraries"], "the list of these barcodes' libraries"):
            numbers = adata.obs_names.str.split("-").str[-1].astype(int)
            adata.obs["library_id"] = pd.Categorical.from_codes(numbers - 1, names)
    return adata


def _read_h5(path: Path) -> AnnData:
    """Importing scanpy for its reader would take longer than reading a Visium slice."""
    with reading(path, "a 10x count matrix"), unzipped(path) as readable, h5py.File(readable) as file:
        group: Any = file.get("matrix") or next(iter(file.values()), {})
        if "indptr" not in group:
            raise ValueError(f"it holds {list(file)[:5]}, and no matrix")
        genes, spots = group["shape"][:]
        check_size(str(path), spots=spots, genes=genes, nonzeros=2 * len(group["data"]))
        arrays = group["data"].astype(np.float32)[:], group["indices"][:], group["indptr"][:]
        columns = {"name": "", "id": "gene_ids", "feature_type": "feature_types", "genome": "genome"}
        columns = {f"features/{old}": new for old, new in columns.items()} | {
            "gene_names": "",
            "genes": "gene_ids",
        }
        var = pd.DataFrame(
            {new: group[old].asstr("utf-8")[:] for old, new in columns.items() if old in group}
        )
        values = sparse.csr_matrix(arrays, (spots, genes))
        return assemble(values, group["barcodes"].asstr("utf-8")[:], var.set_index(""), path)


def _read_mtx(files: dict[str, Path]) -> AnnData:
    """scanpy's reader needs fixed names and compression, and turns the gene NA into a missing value."""
    from scipy.io import mminfo, mmread

    path, lists = files["counts"], []
    for role in ("barcodes", "features"):
        with reading(files[role], f"a list of {role}"), open_text(files[role]) as stream:
            separator = "," if ".csv" in files[role].suffixes else "\t"
            lists.append(pd.read_csv(stream, sep=separator, header=None, dtype=object, keep_default_na=False))
    with reading(path, "a Matrix Market file"):
        *shape, stored = mminfo(path)[:3]
        check_size(str(path), spots=max(shape), nonzeros=3 * stored)
        barcodes, features = (table.iloc[_has_header(table) :] for table in lists)
        if sorted(shape) != sorted([len(barcodes), len(features)]):
            raise InputError(
                f"{path} is {shape[0]} by {shape[1]}, but {files['barcodes'].name} lists {len(barcodes)} barcodes "
                f"and {files['features'].name} {len(features)} features. Check that they belong together."
            )
        values = mmread(path, spmatrix=False)
        values = values.T if shape == [len(features), len(barcodes)] else values
    barcodes, features = (table.iloc[:, int(_is_numbered(table)) :] for table in (barcodes, features))
    var = features.iloc[:, :3].set_axis(["gene_ids", "symbol", "feature_types"][: features.shape[1]], axis=1)
    return assemble(
        values, barcodes.iloc[:, 0], var.set_index("symbol" if "symbol" in var else "gene_ids"), path
    )


def _has_header(table: pd.DataFrame) -> int:
    return int(len(table) > 1 and _join.is_name(table.iloc[0, 0]))


def _is_numbered(table: pd.DataFrame) -> bool:
    return table.shape[1] > 1 and _join.is_row_numbers(table[0])


def _cell_centres(path: Path) -> pd.DataFrame:
    """The centroids of Space Ranger's cell outlines, in the image's pixels, under their barcodes."""
    from shapely import centroid, get_x, get_y
    from shapely.geometry import shape

    with reading(path, "cell outlines"), open_text(path) as stream:
        cells = json.load(stream)["features"]
        centres = centroid([shape(cell["geometry"]) for cell in cells])
        names = [f"cellid_{int(cell['properties']['cell_id']):09d}-1" for cell in cells]
        return pd.DataFrame({"barcode": names, "x": get_x(centres), "y": get_y(centres)})


def read_libraries(found: Located) -> dict[str, Any]:
    """The images and scale factors beside the counts, as `uns["spatial"]`. A role's folder names its library."""
    libraries: dict[str, Any] = {}
    for role, path in found.files.items():
        name, _, kind = role.rpartition("/")
        entry = libraries.setdefault(name or "slice", {"images": {}, "scalefactors": {}})
        if kind == "scales":
            with reading(path, "scale factors"), open_text(path) as stream:
                scales = {k: v for k, v in dict(json.load(stream)).items() if isinstance(v, int | float)}
            if found.bin_size and scales.get("bin_size_um", found.bin_size) != found.bin_size:
                raise InputError(f"{path} is not for {found.bin_size} µm bins. Name the run's own folder.")
            entry["scalefactors"] = scales
        elif kind in ("hires", "lowres"):
            entry["images"][kind] = _read_image(path)
        elif kind == "morphology" and find_spec("tifffile") and find_spec("imagecodecs"):
            entry.update(_read_morphology(path))
        elif kind == "morphology":
            logger.warning("%s is left out: reading it needs the 'spatialdata' extra.", path)
    return {name: entry for name, entry in libraries.items() if entry["scalefactors"]}


def _read_image(path: Path) -> np.ndarray:
    from PIL import Image

    with reading(path, "an image"), open_bytes(path) as stream, Image.open(stream) as image:
        return np.array(image if image.mode.startswith(("I", "F")) else image.convert("RGB"))


def _read_morphology(path: Path) -> dict[str, Any]:
    """Xenium's DAPI image, from the first level of its pyramid that is at most 4,000 pixels a side."""
    from tifffile import TiffFile

    with reading(path, "an OME-TIFF image"), TiffFile(path, is_ome=False) as file:
        levels = [level.keyframe for level in file.series[0].levels]
        level = next((level for level in levels if max(level.shape) <= 4000), levels[-1])
        um_per_pixel = re.search(r'PhysicalSizeX="([\d.]+)"', levels[0].description)
        scale = level.shape[1] / levels[0].shape[1] / float(um_per_pixel[1] if um_per_pixel else 0.2125)
        scales = {"tissue_hires_scalef": scale, "spot_diameter_fullres": 10.0}
        return {"images": {"hires": level.asarray()}, "scalefactors": scales}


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
