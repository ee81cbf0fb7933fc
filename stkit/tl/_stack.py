"""Stack aligned slices in 3D."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
from anndata import AnnData

from stkit import _access, keys
from stkit.errors import InputError
from stkit.tl._align import ensure_aligned, transforms
from stkit.tl._align_output import output_key

logger = logging.getLogger(__name__)


def stack(
    adata: AnnData,
    *,
    z: Sequence[float] | Mapping[str, float] | None = None,
    um_per_unit: float | None = None,
    warp: bool = False,
    slice_key: str = keys.SLICE,
    key: str = keys.ALIGNMENT,
    key_added: str = keys.SPATIAL_3D,
) -> None:
    """Write x, y and z to `obsm["spatial_3d"]`, aligning first if need be.

    Other specimens, and slices that did not match, stand beside the main stack, never on it. Heights and units that
    are given here are kept in `obs`, for the verbs that measure.

    Parameters
    ----------
    z
        Each slice's height in micrometres, in section order or by name. By default `obs["slice_z"]`.
    um_per_unit
        Micrometres in one unit of the first slice's coordinates, in place of `obs["um_per_unit"]`. It also serves
        for the first slice of any other stack whose units are unknown.
    warp
        Use the warped coordinates, which press every section into the first one's shape. The rigid ones keep sizes.
    key
        The `key_added` of the alignment to use.

    Notes
    -----
    Without both heights and units, or with `warp`, `uns["stkit"]["stack"]["to_scale"]` is false: do not
    measure the stack then.
    """
    rows = _access.slice_rows(adata, slice_key)
    heights = _heights(adata, rows, z)
    if um_per_unit is not None and not 0 < um_per_unit < np.inf:
        raise InputError(f"um_per_unit is {um_per_unit}. It must be a positive number.")
    ensure_aligned(adata, slice_key=slice_key, key=key)
    moves = transforms(adata, key=key)
    xy = _access.positions(adata, output_key(keys.ALIGNED if warp else keys.RIGID, key))
    places = np.column_stack([xy, np.zeros(adata.n_obs)])
    has_heights = bool(np.isfinite(heights).all())
    for spots, height in zip(rows.values(), heights if has_heights else range(len(rows)), strict=True):
        places[spots, 2] = height

    frames = adata.obs[output_key(keys.STACK, key)]
    stacks = sorted(_access.slice_rows(adata, frames.name).items(), key=lambda item: -len(item[1]))
    factors = []
    for root, _ in stacks:
        members = [name for name, spots in rows.items() if frames.iloc[spots[0]] == root]
        known = [_access.um_per_unit(adata, rows[name][0]) / moves[name].scale for name in members]
        given = (um_per_unit or np.nan) / moves[members[0]].scale
        in_order = [given, *known] if members[0] == next(iter(rows)) else [*known, given]
        factors.append(next(filter(np.isfinite, in_order), np.nan))
    has_units = bool(np.isfinite(factors).all())
    edge = None
    for (_, spots), factor in zip(stacks, factors, strict=True):
        places[spots, :2] *= factor if has_units else 1
        low, size = places[spots, :2].min(axis=0), np.ptp(places[spots, :2], axis=0)
        if edge is not None:
            places[spots, :2] += edge - low
        edge = (low if edge is None else edge) + np.array([1.5 * size.max(), 0])

    if z is not None:
        adata.obs[keys.SLICE_Z] = places[:, 2]
    if um_per_unit is not None:
        by_stack = {root: factor for (root, _), factor in zip(stacks, factors, strict=True)}
        units = np.empty(adata.n_obs)
        for name, spots in rows.items():
            units[spots] = by_stack[frames.iloc[spots[0]]] * moves[name].scale
        adata.obs[keys.UM_PER_UNIT] = units
    adata.obsm[key_added] = places
    _access.record(adata)["stack"] = {
        "to_scale": has_heights and has_units and not (warp and any(move.warped for move in moves.values())),
        "warped": bool(warp),
        "alignment": key,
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
