"""To and from SpatialData, which is an optional extra."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys
from stkit.errors import InputError
from stkit.io._export import file_names
from stkit.io._images import tissue_image, warp_image

if TYPE_CHECKING:
    from stkit.registration.transform import Transform


def _package() -> Any:
    try:
        import spatialdata
    except ImportError as error:
        raise InputError("This needs spatialdata. Install stkit with its 'spatialdata' extra.") from error
    return spatialdata


def centroids(store: Path, obs: pd.DataFrame, link: Mapping[str, Any]) -> np.ndarray:
    """The centres of the shapes or labels that a table annotates, and NaN where there is none."""
    package, xy = _package(), np.full((len(obs), 2), np.nan)
    data = package.read_zarr(store, selection=("shapes", "labels", "points"))
    for region, rows in obs.groupby(link["region_key"], observed=True).indices.items():
        element = _access.lookup({name: item for _, name, item in data.gen_elements()}, region, str(store))
        systems = package.transformations.get_transformation(element, get_all=True)
        centres = package.get_centroids(element, "global" if "global" in systems else next(iter(systems)))
        xy[rows] = centres.compute()[["x", "y"]].reindex(obs[link["instance_key"]].iloc[rows])
    return xy


def to_spatialdata(
    adata: AnnData, transforms: Mapping[str, "Transform"], *, slice_key: str = keys.SLICE
) -> Any:
    """A SpatialData object with each slice's spots and image, and one table. Save it with its `write`.

    Each slice lies in a coordinate system of its own, and its transform from `stkit.tl.transforms` places it
    in `aligned` (`aligned_1` and so on for several stacks). SpatialData has no smooth warps, so a warped
    slice's rigid part leads to `rigid`, and a warped copy of its spots and image lies in `aligned`.
    """
    from stkit._core.points import spacing

    package = _package()
    models, moves = package.models, package.transformations
    slices, xy = _access.slice_rows(adata, slice_key), _access.positions(adata, slice_key=slice_key)
    stacks = pd.factorize(adata.obs[keys.STACK])[0] if keys.STACK in adata.obs else np.zeros(len(xy), int)
    warped = any(transform.warps for transform in transforms.values())
    shapes, images, regions = {}, {}, np.empty(len(xy), object)

    def add(name: str, spots: pd.DataFrame, radius: float, image: Any, frames: dict[str, np.ndarray]) -> None:
        def leading(first: np.ndarray) -> dict[str, Any]:
            return {to: moves.Affine(then @ first, ("x", "y"), ("x", "y")) for to, then in frames.items()}

        shapes[f"{name}_spots"] = models.ShapesModel.parse(
            spots.to_numpy(), geometry=0, radius=radius, index=spots.index, transformations=leading(np.eye(3))
        )
        if image:
            pixels, scale, origin = image
            left, top = origin - 0.5 / scale  # SpatialData counts from a pixel's corner
            to_spots = np.array([[1 / scale, 0, left], [0, 1 / scale, top], [0, 0, 1]])
            images[f"{name}_image"] = models.Image2DModel.parse(
                np.atleast_3d(pixels), dims=("y", "x", "c"), transformations=leading(to_spots)
            )

    for own, (name, rows) in zip(file_names(slices), slices.items(), strict=True):
        transform, image = _access.lookup(transforms, name, "`transforms`"), tissue_image(adata, name)
        stack = f"_{stacks[rows[0]] + 1}" if stacks.any() else ""
        radius = spacing(xy[rows]) / 3 or 1.0
        frames = {own: np.eye(3), ("rigid" if warped else "aligned") + stack: transform.matrix}
        add(own, pd.DataFrame(xy[rows], rows), radius, image and (*image, np.zeros(2)), frames)
        regions[rows] = f"{own}_spots"
        if warped:
            spots = pd.DataFrame(transform.apply(xy[rows]), rows)
            moved = image and warp_image(adata, name, transform)
            add(f"{own}_warped", spots, radius * transform.scale, moved, {f"aligned{stack}": np.eye(3)})
    table = adata.to_memory(copy=True)
    table.uns.pop("spatialdata_attrs", None)
    table.obs["element"], table.obs["instance"] = pd.Categorical(regions), np.arange(len(xy))
    package.sanitize_table(table)
    table = models.TableModel.parse(table, list(pd.unique(regions)), "element", "instance")
    return package.SpatialData(images=images, shapes=shapes, tables={"table": table})
