"""AnnData that other programs wrote: h5ad, Zarr, SpatialData and loom."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import keys
from stkit._core.threads import blocks
from stkit.errors import InputError
from stkit.io import _axes, _join
from stkit.io._limits import check_size
from stkit.io._locate import Located, is_zarr
from stkit.io._spatialdata import centroids
from stkit.io._store import load
from stkit.io._text import heading, reading, unzipped

_POSITIONS = re.compile(r"(?i)spatial|coord|^(X_)?(xy|pos|loc)|^global$")  # keys of obsm


def read_anndata(found: Located, *, counts: bool = True) -> AnnData:
    """A store's table, with positions. Without `counts`, it may have only what describes the spots."""
    with _open_store(found.files["counts"], found.bin_size) as (store, path):
        if counts or store["obs"].attrs.get("encoding-version") != "0.2.0":
            adata = anndata.read_zarr(path) if path.is_dir() else load(path)
        else:
            read = anndata.io.read_elem
            wanted = [
                key for key in store.get("obsm", ()) if _POSITIONS.search(key) or key == found.spatial_key
            ]
            adata = AnnData(obs=read(store["obs"]), obsm={key: read(store[f"obsm/{key}"]) for key in wanted})
            if link := store.get("uns/spatialdata_attrs"):
                adata.uns["spatialdata_attrs"] = read(link)
        link = adata.uns.get("spatialdata_attrs")
        if (
            link
            and path.is_dir()
            and not (keys.SPATIAL in adata.obsm or found.spatial_key or "coordinates" in found.files)
        ):
            return _join.place(adata, centroids(path.parent.parent, adata.obs, link), path)
    return _with_positions(adata, found)


def read_loom(found: Located) -> AnnData:
    """Genes × cells, with the attributes of each. anndata's reader needs loompy."""
    path = found.files["counts"]
    with reading(path, "a loom file"), unzipped(path) as readable, h5py.File(readable) as file:
        matrix = file["matrix"]
        check_size(str(path), genes=matrix.shape[0], spots=matrix.shape[1])
        parts = blocks(matrix.shape[1], 20_000_000 // matrix.shape[0])
        values = sparse.vstack(
            [sparse.csr_matrix(matrix[:, part].T, dtype=np.float32) for part in parts], "csr"
        )
        obs, var = (
            _attributes(file["col_attrs"], "cellid|obsnames"),
            _attributes(file["row_attrs"], "gene|varnames"),
        )
        obsm = {name: stored[:] for name, stored in file["col_attrs"].items() if stored.ndim == 2}
        return _with_positions(AnnData(values, obs, var, obsm=obsm), found)


def _attributes(group: h5py.Group, names: str) -> pd.DataFrame:
    columns = {name: stored for name, stored in group.items() if stored.ndim == 1}
    table = pd.DataFrame(
        {n: s.asstr("utf-8")[:] if s.dtype.kind in "SO" else s[:] for n, s in columns.items()}
    )
    table = table.set_index(key) if (key := heading(table, names)) else table
    return table.set_axis(table.index.astype(str).rename(None))


def _with_positions(adata: AnnData, found: Located) -> AnnData:
    """Positions from the coordinates file, `obsm`, `obs`, or else a file beside the counts."""
    path, key = found.files["counts"], found.spatial_key
    if "coordinates" not in found.files:
        if stored := key if key in adata.obsm else None if key else _positions_key(adata):
            values = adata.obsm[stored]
            values = (
                values[_axes.axes(values) or values.columns] if isinstance(values, pd.DataFrame) else values
            )
            if stored != keys.SPATIAL and keys.SPATIAL in adata.obsm:
                adata.obsm["spatial_local"] = adata.obsm[keys.SPATIAL]
            with reading(path, f"positions in obsm[{stored!r}]"):
                adata.obsm[keys.SPATIAL] = np.asarray(values, float)
            return adata
        if axes := _axes.axes(adata.obs, key):
            return _join.place(adata, _axes.xy_of(adata.obs, axes, path), path, axes[0])
    if beside := found.files.get("coordinates") or found.files.get("beside"):
        return _join.join_positions(
            adata, *_join.read_positions(beside, key), beside, barcode_key=found.barcode_key
        )
    raise InputError(
        f"{path} has no positions{f' under {key!r}' * bool(key)}. Name a key of its obsm or two columns of its obs, "
        "like 'u,v', as `spatial_key`, or a table of barcode,x,y as `coordinates`."
    )


def _positions_key(adata: AnnData) -> str | None:
    """The key of `obsm` that holds positions on the slide.

    The CosMx readers of squidpy and spatialdata-io keep those within a field of view in `spatial`.
    """
    obsm: Mapping[str, Any] = adata.obsm
    if "spatial_fov" in obsm:
        return "spatial_fov"
    if "global" in obsm and keys.SPATIAL in obsm and (fov := heading(adata.obs, "fov")):
        shift = pd.Series(
            np.asarray(obsm["global"], float)[:, 0] - np.asarray(obsm[keys.SPATIAL], float)[:, 0]
        )
        if shift.groupby(adata.obs[fov].to_numpy()).std().fillna(0).max() < 2:
            return "global"
    usual = [key for key in (keys.SPATIAL, "X_spatial") if key in obsm]
    others = [key for key in obsm if _POSITIONS.search(key) and obsm[key].shape[1:] in ((2,), (3,))]
    return next(iter(usual or others * (len(others) == 1)), None)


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
def _open_store(path: Path, bin_size: int | None) -> Iterator[tuple[Any, Path]]:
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
