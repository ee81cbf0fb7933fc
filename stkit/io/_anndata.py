"""AnnData that other programs wrote: h5ad, Zarr, SpatialData and loom."""

import html
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
import zarr
from anndata import AnnData
from scipy import sparse

from stkit import keys
from stkit.errors import InputError
from stkit.io import _axes, _join
from stkit.io._limits import check_size
from stkit.io._locate import Located, is_zarr
from stkit.io._spatialdata import centroids
from stkit.io._store import load
from stkit.io._text import heading, reading, unzipped
from stkit.pp._counts import COUNT_LAYERS

_POSITIONS = re.compile(r"(?i)spatial|coord|^(X_)?(xy|pos|loc)|^global$")  # keys of obsm
LINK = "spatialdata_attrs"  # the entry of uns that ties a SpatialData table to its shapes


def read_anndata(found: Located, *, counts: bool = True) -> AnnData:
    """A store's table, with positions. Without `counts`, it may have only what describes the spots."""
    path, read = found.files["counts"], anndata.io.read_elem
    path = _zarr_table(path, found.bin_size) if path.is_dir() else path
    with reading(path, "AnnData"), ExitStack() as files:
        store: Any = (
            zarr.open_group(path, mode="r")
            if path.is_dir()
            else files.enter_context(h5py.File(unzipped(path)))
        )
        if "obs" not in store:
            raise ValueError("it has no obs")
        if (values := store.get("X")) is not None:
            dense = hasattr(values, "shape")
            spots, genes = values.shape if dense else values.attrs.get("shape", (0, 0))
            stored = values.size // 2 if dense else values["data"].size
            check_size(str(path), spots=spots, genes=genes, nonzeros=stored)
        if counts or store["obs"].attrs.get("encoding-version") != "0.2.0":
            adata = anndata.read_zarr(path) if path.is_dir() else load(path)
        else:
            wanted = [
                key for key in store.get("obsm", ()) if _POSITIONS.search(key) or key == found.spatial_key
            ]
            adata = AnnData(obs=read(store["obs"]), obsm={key: read(store[f"obsm/{key}"]) for key in wanted})
            adata.uns = {LINK: read(link)} if (link := store.get(f"uns/{LINK}")) else {}
        placed = keys.SPATIAL in adata.obsm or found.spatial_key or "coordinates" in found.files
        if LINK in adata.uns and path.is_dir() and not placed:
            return _join.place(adata, centroids(path.parent.parent, adata.obs, adata.uns[LINK]), path)
    return _with_positions(adata, found)


def _zarr_table(path: Path, bin_size: int | None) -> Path:
    """The AnnData in a Zarr store: the store itself, or a table of a SpatialData store."""
    if (path / "obs").exists():
        return path
    tables = {t.name: t for t in sorted(path.glob("table*/*")) if is_zarr(t)}
    for name in (f"square_{bin_size or 8:03.0f}um", "table", *(tables if len(tables) == 1 else ())):
        if name in tables:
            return tables[name]
    raise InputError(f"{path} has the tables {list(tables)}. Name one table's folder, under 'tables'.")


def read_loom(found: Located) -> AnnData:
    """Genes × cells, with the attributes of each, and any layer of counts. anndata's reader needs loompy."""

    def matrix(stored: h5py.Dataset) -> sparse.csr_matrix:
        step = 20_000_000 // stored.shape[0]
        blocks = (stored[:, n : n + step].astype(np.float32).T for n in range(0, stored.shape[1], step))
        return sparse.vstack(list(map(sparse.csr_matrix, blocks)), "csr")

    def attributes(group: h5py.Group, names: str) -> pd.DataFrame:
        table = pd.DataFrame({name: stored[:] for name, stored in group.items() if stored.ndim == 1})
        # Text is bytes, with XML entities for other characters than ASCII.
        table = table.map(lambda value: html.unescape(value.decode()) if isinstance(value, bytes) else value)
        key = heading(table, names) or heading(table, "name")
        return table.rename(index=str) if key is None else table.set_axis(list(map(str, table.pop(key))))

    path = found.files["counts"]
    with reading(path, "a loom file"), h5py.File(unzipped(path)) as file:
        check_size(str(path), genes=file["matrix"].shape[0], spots=file["matrix"].shape[1])
        obs = attributes(file["col_attrs"], "cellid|obsnames")
        var = attributes(file["row_attrs"], "gene|varnames")
        obsm = {name: stored[:] for name, stored in file["col_attrs"].items() if stored.ndim == 2}
        layers = {
            name: matrix(own) for name, own in file.get("layers", {}).items() if name.lower() in COUNT_LAYERS
        }
        return _with_positions(AnnData(matrix(file["matrix"]), obs, var, obsm=obsm, layers=layers), found)


def _with_positions(adata: AnnData, found: Located) -> AnnData:
    """Positions from the coordinates file, `obsm`, `obs`, or else a file beside the counts."""
    path, key = found.files["counts"], found.spatial_key
    if "coordinates" not in found.files:
        if (stored := key or _positions_key(adata)) in adata.obsm:
            values = adata.obsm[stored]
            if isinstance(values, pd.DataFrame):
                values = values[_axes.axes(values) or values.columns]
            if stored != keys.SPATIAL and keys.SPATIAL in adata.obsm:
                adata.obsm["spatial_local"] = adata.obsm[keys.SPATIAL]
            with reading(path, f"positions in obsm[{stored!r}]"):
                adata.obsm[keys.SPATIAL] = np.asarray(values, float)
            return adata
        if axes := _axes.axes(adata.obs, key):
            return _join.place(adata, _axes.xy_of(adata.obs, axes, path), path, axes[0])
    if not (beside := found.files.get("coordinates") or found.files.get("beside")):
        raise InputError(
            f"{path} has no positions{f' under {key!r}' * bool(key)}. Name a key of its obsm or two columns of its "
            "obs, like 'u,v', as `spatial_key`, or a table of barcode,x,y as `coordinates`."
        )
    found = found._replace(files={"coordinates": beside})
    return _join.join_positions(adata, _join.read_positions(found), found)


def _positions_key(adata: AnnData) -> str:
    """The key of `obsm` that holds positions on the slide, if one does.

    The CosMx readers of squidpy and spatialdata-io keep those within a field of view in `spatial`.
    """
    obsm = adata.obsm
    if "global" in obsm and keys.SPATIAL in obsm and (fov := heading(adata.obs, "fov")):
        shift = np.asarray(obsm["global"], float)[:, 0] - np.asarray(obsm[keys.SPATIAL], float)[:, 0]
        if pd.Series(shift).groupby(adata.obs[fov].to_numpy()).std().fillna(0).max() < 2:
            return "global"
    usual = [key for key in ("spatial_fov", keys.SPATIAL, "X_spatial") if key in obsm]
    others = [key for key in obsm if _POSITIONS.search(key) and obsm[key].shape[1:] in ((2,), (3,))]
    return next(iter(usual or others * (len(others) == 1)), "")
