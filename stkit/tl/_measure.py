"""Areas, volumes and distances in true units."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys
from stkit._core.progress import tracked
from stkit.errors import InputError
from stkit.metrics import regions
from stkit.tl._groups import groups_of, members

logger = logging.getLogger(__name__)


def sizes(
    adata: AnnData,
    groupby: str = keys.DOMAIN,
    *,
    um_per_unit: float | None = None,
    slice_key: str = keys.SLICE,
    spatial_key: str = keys.SPATIAL,
) -> pd.DataFrame:
    """The area of each group of `obs[groupby]` in each slice, and its volume in that slice's slab.

    A group's area is the tissue that lies nearest to its spots. A slab reaches halfway to the specimen's
    neighbouring slices, at their heights in `obs["slice_z"]`, so a group's volumes add up to its whole.

    Parameters
    ----------
    um_per_unit
        Micrometres in one coordinate unit. By default `obs["um_per_unit"]`.

    Returns
    -------
    One row for each `slice` and `group`: `specimen`, `area_mm2` and `volume_mm3`. The volume is NaN unless
    the specimen has slices at two known heights.
    """
    labels, rows = groups_of(adata, groupby), _access.slice_rows(adata, slice_key)
    xy = _micrometres(adata, um_per_unit, slice_key, spatial_key)
    heights = np.asarray(adata.obs.get(keys.SLICE_Z, np.full(adata.n_obs, np.nan)), float)
    found = tracked("Measuring", lambda own: regions.outlines(xy[own], labels.codes[own]), [*rows.values()])
    areas = dict(zip(rows, found, strict=True))

    table = []
    for specimen, names in _access.specimens(adata, slice_key).items():
        slabs = regions.slab_thickness(heights[[rows[name][0] for name in names]])
        for name, thickness in zip(names, slabs, strict=True):
            for code, group in enumerate(labels.categories):
                area = areas[name][code].area if code in areas[name] else 0.0
                table.append((specimen, name, str(group), area / 1e6, area * thickness / 1e9))
    return pd.DataFrame(table, columns=["specimen", "slice", "group", "area_mm2", "volume_mm3"])


def distance(
    adata: AnnData,
    groupby: str = keys.DOMAIN,
    *,
    to: Any | Sequence[Any],
    um_per_unit: float | None = None,
    slice_key: str = keys.SLICE,
    spatial_key: str = keys.SPATIAL,
    key_added: str = "distance",
) -> None:
    """Write each spot's distance from a group's border to `obs["distance"]`: in µm, and negative inside.

    Distances lie within a slice. The edge of the tissue is no border, so a slice that lacks the group, or
    holds nothing else, gets NaN. Unlabelled spots are outside.

    Parameters
    ----------
    to
        A group of `obs[groupby]`, or several that count as one.
    um_per_unit
        Micrometres in one coordinate unit. By default `obs["um_per_unit"]`.
    """
    labels, rows = groups_of(adata, groupby), _access.slice_rows(adata, slice_key)
    inside = np.isin(labels.codes, members(labels, to, groupby))
    xy = _micrometres(adata, um_per_unit, slice_key, spatial_key)
    found = tracked("Measuring", lambda own: regions.border_distance(xy[own], inside[own]), [*rows.values()])
    distances = np.empty(adata.n_obs)
    distances[np.concatenate([*rows.values()])] = np.concatenate(found)

    borderless = [name for name, spots in rows.items() if np.isnan(distances[spots[0]])]
    if len(borderless) == len(rows):
        raise InputError(f"No slice has a border between {to!r} and other tissue. Name another group.")
    if borderless:
        logger.warning("%r has no border in %s, so distances there are missing.", to, ", ".join(borderless))
    adata.obs[key_added] = distances


def _micrometres(adata: AnnData, um_per_unit: float | None, slice_key: str, spatial_key: str) -> np.ndarray:
    """Each spot's x and y in micrometres."""
    xy = _access.positions(adata, spatial_key, slice_key).copy()
    for name, rows in _access.slice_rows(adata, slice_key).items():
        unit = _access.um_per_unit(adata, rows[0]) if um_per_unit is None else um_per_unit
        if not 0 < unit < np.inf:
            raise InputError(
                f"The units of slice {name!r} are unknown, so it cannot be measured. Give the micrometres in "
                "one coordinate unit as a positive `um_per_unit`, here or in obs['um_per_unit']."
            )
        xy[rows] *= unit
    return xy
