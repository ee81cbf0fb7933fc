"""Regions as GeoJSON, from and to QuPath, in a slice's own coordinates."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys
from stkit.errors import InputError
from stkit.io._atomic import atomic
from stkit.io._text import PathLike, logger, reading


def read_regions(
    adata: AnnData,
    path: PathLike,
    *,
    slice: str | None = None,
    scale: float = 1.0,
    slice_key: str = keys.SLICE,
    spatial_key: str = keys.SPATIAL,
    key_added: str = "region",
) -> None:
    """Label one slice's spots in `obs["region"]` by the GeoJSON polygons that cover them.

    A polygon's label is its QuPath class, else its name, else "Unclassified". Where polygons overlap, the
    smallest wins. Other spots of the slice become unlabelled, and other slices keep their labels.

    Parameters
    ----------
    slice
        The slice that the regions were drawn on, if there are several.
    scale
        The file's units, which for QuPath are image pixels, in one unit of `obsm["spatial"]`.
    """
    import shapely

    rows, xy = _slice_positions(adata, slice, scale, slice_key, spatial_key)
    names, areas = _read_polygons(Path(path))
    area, spot = shapely.STRtree(shapely.points(xy)).query(areas, "intersects")
    if not len(spot):
        raise InputError(
            f"No region of {path} covers a spot: they lie within {shapely.total_bounds(areas).round(1)}, and "
            f"the spots within {np.r_[xy.min(axis=0), xy.max(axis=0)].round(1)}. Check `slice` and `scale`."
        )
    smallest = pd.Series(shapely.area(areas)[area], area).groupby(spot).idxmin()

    before = pd.Categorical(adata.obs.get(key_added, [None] * adata.n_obs))
    categories = pd.Index([*map(str, before.categories), *names]).unique()
    codes = before.codes.astype(int)
    codes[rows] = -1
    codes[rows[smallest.index]] = categories.get_indexer(names)[smallest.to_numpy()]
    adata.obs[key_added] = pd.Categorical.from_codes(codes, categories).remove_unused_categories()
    adata.uns.pop(f"{key_added}_colors", None)


def write_regions(
    adata: AnnData,
    groupby: str,
    path: PathLike,
    *,
    slice: str | None = None,
    scale: float = 1.0,
    slice_key: str = keys.SLICE,
    spatial_key: str = keys.SPATIAL,
) -> None:
    """Write the area of each group of `obs[groupby]` in one slice as a QuPath annotation of that class.

    `slice` and `scale` are as in `read_regions`.
    """
    from stkit.metrics.regions import outlines

    rows, xy = _slice_positions(adata, slice, scale, slice_key, spatial_key)
    labels = pd.Categorical(_access.lookup(adata.obs, groupby, "obs"))
    features = []
    for code, area in outlines(xy, labels.codes[rows]).items():
        properties = {"objectType": "annotation", "classification": {"name": str(labels.categories[code])}}
        features.append({"type": "Feature", "geometry": area.__geo_interface__, "properties": properties})
    if not features:
        raise InputError(f"No spot of this slice has a value in obs[{groupby!r}], so there is no region.")
    with atomic(path) as temporary:
        temporary.write_text(json.dumps({"type": "FeatureCollection", "features": features}), "utf-8")


def _slice_positions(
    adata: AnnData, name: str | None, scale: float, slice_key: str, spatial_key: str
) -> tuple[np.ndarray, np.ndarray]:
    """One slice's rows, and their positions in the file's units."""
    slices = _access.slice_rows(adata, slice_key)
    if name is None and len(slices) > 1:
        raise InputError(f"Regions belong to one slice. Name it with `slice`: {', '.join(slices)}.")
    if not 0 < scale < np.inf:
        raise InputError(f"scale is {scale}. It must be a positive number.")
    rows = _access.lookup(slices, next(iter(slices)) if name is None else str(name), f"obs[{slice_key!r}]")
    return rows, scale * _access.positions(adata, spatial_key, slice_key)[rows]


def _read_polygons(path: Path) -> tuple[list[str], np.ndarray]:
    """The label and area of each feature. QuPath writes a collection, a list of features, or a single one."""
    import shapely

    with reading(path, "uncompressed GeoJSON, as QuPath exports it"):
        content = json.loads(path.read_bytes())
        features = content if isinstance(content, list) else content.get("features", [content])
        names = np.array([_label(feature.get("properties") or {}) for feature in features], object)
        outlines = [feature.get("geometry", feature) for feature in features]
        shapes = [shapely.geometry.shape(outline) if outline else None for outline in outlines]
        areas = shapely.make_valid(shapes, method="structure")
    has_area = shapely.area(areas) > 0
    if not has_area.any():
        raise InputError(f"{path} holds no polygon. Points and lines enclose no spots.")
    if not has_area.all():
        logger.warning("%d features of %s enclose no area and are left out.", (~has_area).sum(), path)
    return names[has_area].tolist(), areas[has_area]


def _label(properties: dict[str, Any]) -> str:
    """QuPath gives a class as `name`, or as `names` if it derives from others."""
    found = properties.get("classification") or {}
    if isinstance(found, dict):
        found = found.get("name") or ": ".join(found.get("names", []))
    return str(found or properties.get("name") or "Unclassified")
