"""Stack aligned slices in 3D."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
from anndata import AnnData

from stkit import _access, keys
from stkit.errors import InputError
from stkit.tl._align import ensure_aligned, transforms

logger = logging.getLogger(__name__)


def stack(
    adata: AnnData,
    *,
    z: Sequence[float] | Mapping[str, float] | None = None,
    um_per_unit: float | None = None,
    warp: bool = True,
    slice_key: str = keys.SLICE,
    key_added: str = keys.SPATIAL_3D,
) -> None:
    """Write x, y and z to `obsm["spatial_3d"]`, aligning first if need be.

    Other specimens, and slices that did not match, stand beside the main stack, never on it.

    Parameters
    ----------
    z
        Each slice's height in micrometres, in section order or by name. By default `obs["slice_z"]`.
    um_per_unit
        Micrometres in one unit of the first slice's coordinates. By default `obs["um_per_unit"]`.
    warp
        Use the warped coordinates rather than the rigid ones.

    Notes
    -----
    Without both heights and units, `uns["stkit"]["stack"]["to_scale"]` is false: distances that cross slices
    then mean nothing.
    """
    rows = _access.slice_rows(adata, slice_key)
    heights = _heights(adata, rows, z)
    if um_per_unit is not None and not 0 < um_per_unit < np.inf:
        raise InputError(f"um_per_unit is {um_per_unit}. It must be a positive number.")
    ensure_aligned(adata, slice_key=slice_key)
    moves = transforms(adata)
    places = np.column_stack(
        [_access.positions(adata, keys.ALIGNED if warp else keys.RIGID), np.zeros(adata.n_obs)]
    )
    has_heights = bool(np.isfinite(heights).all())
    for spots, height in zip(rows.values(), heights if has_heights else range(len(rows)), strict=True):
        places[spots, 2] = height

    stacks = sorted(_access.slice_rows(adata, keys.STACK).items(), key=lambda item: -len(item[1]))
    factors = []
    for root, _ in stacks:
        members = [name for name, spots in rows.items() if adata.obs[keys.STACK].iloc[spots[0]] == root]
        known = [_access.um_per_unit(adata, rows[name][0]) / moves[name].scale for name in members]
        factors.append(um_per_unit or next(filter(np.isfinite, known), np.nan))
    has_units = bool(np.isfinite(factors).all())
    edge = None
    for (_, spots), factor in zip(stacks, factors, strict=True):
        places[spots, :2] *= factor if has_units else 1
        low, size = places[spots, :2].min(axis=0), np.ptp(places[spots, :2], axis=0)
        if edge is not None:
            places[spots, :2] += edge - low
        edge = (low if edge is None else edge) + np.array([1.5 * size.max(), 0])

    adata.obsm[key_added] = places
    _access.record(adata)["stack"] = {
        "to_scale": has_heights and has_units,
        "key": key_added,
        "has_z": has_heights,
        "has_units": has_units,
    }
    if not (has_heights and has_units):
        logger.info("The stack is not to scale: give %s.", "z" if has_units else "um_per_unit and z")


def _heights(
    adata: AnnData, rows: dict[str, np.ndarray], z: Sequence[float] | Mapping[str, float] | None
) -> np.ndarray:
    if z is None:
        if keys.SLICE_Z not in adata.obs:
            return np.full(len(rows), np.nan)
        return adata.obs[keys.SLICE_Z].to_numpy(float)[[spots[0] for spots in rows.values()]]
    heights = np.array(
        [_access.lookup(z, name, "z") for name in rows] if isinstance(z, Mapping) else z, dtype=float
    )
    if heights.shape != (len(rows),) or not np.isfinite(heights).all():
        raise InputError(
            f"z must hold one finite height for each of the {len(rows)} slices, but is {heights.tolist()}."
        )
    return heights
