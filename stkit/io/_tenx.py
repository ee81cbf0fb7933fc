"""Counts and images in 10x's layouts: Visium, Visium HD, Xenium, and any h5 or Matrix Market file."""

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
from stkit.io._text import logger, open_text, read_table, reading, unzipped
from stkit.io._tidy import assemble
from stkit.pp._genes import is_row_numbers

_FEATURES = {"name": "symbol", "id": "gene_ids", "feature_type": "feature_types", "genome": "genome"}


def read_tenx(found: Located) -> AnnData:
    """Counts and positions. squidpy needs images and fixed names, and spatialdata-io a whole run."""
    files = found.files
    adata = _read_mtx(files) if "barcodes" in files else _read_h5(files["counts"])
    adata = _join.join_positions(adata, _join.read_positions(found), found)
    if "filtered" in "/".join(files["counts"].parts[-2:]).lower() and "in_tissue" in adata.obs:
        del adata.obs["in_tissue"]
    if "libraries" in files:  # spaceranger aggr ends each barcode with the number of its library's row
        names = read_table(files["libraries"], "an aggregation file").iloc[:, 0]
        with reading(files["libraries"], "the list of these barcodes' libraries"):
            numbers = adata.obs_names.str.split("-").str[-1].astype(int)
            adata.obs["library_id"] = pd.Categorical.from_codes(numbers - 1, names)
    return adata


def _read_h5(path: Path) -> AnnData:
    """Importing scanpy for its reader would take longer than reading a Visium slice."""
    with reading(path, "a 10x count matrix"), h5py.File(unzipped(path)) as file:
        group: Any = file.get("matrix") or next(iter(file.values()), {})
        if "indptr" not in group:
            raise ValueError(f"it holds {list(file)[:5]}, and no matrix")
        genes, spots = group["shape"][:]
        check_size(str(path), spots=spots, genes=genes, nonzeros=2 * len(group["data"]))
        arrays = group["data"].astype(np.float32)[:], group["indices"][:], group["indptr"][:]
        features = group.get("features") or {"name": group["gene_names"], "id": group["genes"]}
        var = {new: features[old].asstr("utf-8")[:] for old, new in _FEATURES.items() if old in features}
        values, barcodes = sparse.csr_matrix(arrays, (spots, genes)), group["barcodes"].asstr("utf-8")[:]
        return assemble(values, barcodes, pd.DataFrame(var).set_index("symbol"), path)


def _read_mtx(files: dict[str, Path]) -> AnnData:
    """scanpy's reader needs fixed names and compression, and turns the gene NA into a missing value."""
    from scipy.io import mminfo, mmread

    path, barcodes, features = files["counts"], _read_list(files["barcodes"]), _read_list(files["features"])
    with reading(path, "a Matrix Market file"):
        *shape, stored = mminfo(path)[:3]
        check_size(str(path), spots=max(shape), nonzeros=3 * stored)
        if sorted(shape) != sorted([len(barcodes), len(features)]):
            raise InputError(
                f"{path} is {shape[0]} by {shape[1]}, but {files['barcodes'].name} lists {len(barcodes)} barcodes "
                f"and {files['features'].name} {len(features)} features. Check that they belong together."
            )
        values = mmread(path, spmatrix=False)
    var = features.iloc[:, :3].set_axis(["gene_ids", "symbol", "feature_types"][: features.shape[1]], axis=1)
    var = var.set_index("symbol" if "symbol" in var else "gene_ids")
    return assemble(values.T if shape[0] == len(var) else values, barcodes.iloc[:, 0], var, path)


def _read_list(path: Path) -> pd.DataFrame:
    """Barcodes or features, without the header and row numbers that R or pandas may have added."""
    with reading(path, "a list of names"), open_text(path) as stream:
        separator = "," if ".csv" in path.suffixes else "\t"
        table = pd.read_csv(stream, sep=separator, header=None, dtype=object, keep_default_na=False)
    table = table.iloc[int(len(table) > 1 and _join.is_name(table.iloc[0, 0])) :]
    return table.iloc[:, int(table.shape[1] > 1 and is_row_numbers(table[0])) :]


def read_libraries(found: Located) -> dict[str, Any]:
    """The images and scale factors beside the counts, as `uns["spatial"]`. A role's folder names its library."""
    libraries: dict[str, Any] = {}
    for role, path in found.files.items():
        name, _, kind = role.rpartition("/")
        entry = libraries.setdefault(name or "slice", {"images": {}, "scalefactors": {}})
        if kind == "scales":
            with reading(path, "scale factors"), open_text(path) as stream:
                entry["scalefactors"] = {
                    k: v for k, v in json.load(stream).items() if isinstance(v, int | float)
                }
            if found.bin_size and entry["scalefactors"].get("bin_size_um", found.bin_size) != found.bin_size:
                raise InputError(f"{path} is not for {found.bin_size} µm bins. Name the run's own folder.")
        elif kind == "image":
            entry["images"][re.findall("hires|lowres", path.name.lower())[-1]] = _read_image(path)
        elif kind == "morphology" and find_spec("tifffile") and find_spec("imagecodecs"):
            entry.update(_read_morphology(path))
        elif kind == "morphology":
            logger.warning("%s is left out: reading it needs the 'spatialdata' extra.", path)
    return {name: entry for name, entry in libraries.items() if entry["scalefactors"]}


def _read_image(path: Path) -> np.ndarray:
    from PIL import Image

    with reading(path, "an image"), Image.open(unzipped(path)) as image:
        return np.array(image if image.mode.startswith(("I", "F")) else image.convert("RGB"))


def _read_morphology(path: Path) -> dict[str, Any]:
    """Xenium's DAPI image, from the first level of its pyramid that is at most 4,000 pixels a side."""
    from tifffile import TiffFile

    with reading(path, "an OME-TIFF image"), TiffFile(unzipped(path), is_ome=False) as file:
        levels = [level.keyframe for level in file.series[0].levels]
        level = next((level for level in levels if max(level.shape) <= 4000), levels[-1])
        um_per_pixel = re.search(r'PhysicalSizeX="([\d.]+)"', levels[0].description)
        scale = level.shape[1] / levels[0].shape[1] / float(um_per_pixel[1] if um_per_pixel else 0.2125)
        scales = {"tissue_hires_scalef": scale, "spot_diameter_fullres": 10.0}
        return {"images": {"hires": level.asarray()}, "scalefactors": scales}


def visium_units(adata: AnnData, library: dict[str, Any]) -> float:
    """Micrometres per pixel, from the grid's 100 µm pitch: the stated spot diameter is only for display."""
    stated = library.get("scalefactors", {}).get("microns_per_pixel")
    if stated or not {"array_row", "array_col"} <= set(adata.obs):
        return stated or np.nan
    grid = adata.obs[["array_col", "array_row"]].to_numpy(float) * [50, 50 * np.sqrt(3)]
    grid, xy = (points - points.mean(axis=0) for points in (grid, adata.obsm[keys.SPATIAL][:, :2]))
    micrometres, pixels = np.linalg.norm(grid), np.linalg.norm(xy)
    if not micrometres * pixels > 0:
        return np.nan
    fit = np.linalg.norm(grid.T @ xy, "nuc") / (micrometres * pixels)  # 1 for a turned and scaled grid
    return float(micrometres / pixels) if fit > 0.999 else np.nan
