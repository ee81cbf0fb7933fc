"""Tissue images, kept in `uns["spatial"]` as scanpy and squidpy expect them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from anndata import AnnData

from stkit import keys
from stkit.errors import InputError

if TYPE_CHECKING:
    from stkit.registration.transform import Transform


def library_key(slice_name: str) -> str:
    """A slice's key in `uns["spatial"]`. HDF5 would read '/' and '.' as paths."""
    return "%2E" if slice_name == "." else slice_name.replace("%", "%25").replace("/", "%2F")


def library(adata: AnnData, slice_name: str | None = None) -> dict[str, Any]:
    """The entry of `uns["spatial"]` for the named slice, or for data that is a single slice."""
    stored = adata.uns["spatial"] if isinstance(adata.uns.get("spatial"), Mapping) else {}
    entries = {key: entry for key, entry in stored.items() if isinstance(entry, Mapping)}
    if keys.SLICE in adata.obs:
        name = str(adata.obs[keys.SLICE].iloc[0]) if slice_name is None else slice_name
        combined = "genes" in adata.uns.get(keys.UNS, {})  # then a lone image may be another slice's
        if library_key(name) in entries or combined or adata.obs[keys.SLICE].nunique() > 1:
            return dict(entries.get(library_key(name), {}))
    return dict(*entries.values()) if len(entries) == 1 else {}


def tissue_image(adata: AnnData, slice_name: str | None = None) -> tuple[np.ndarray, float] | None:
    """A slice's image and its pixels per coordinate unit, or None if it has none.

    The spot at (x, y) in `obsm["spatial"]` lies at column `x * scale` and row `y * scale`.
    """
    entry = library(adata, slice_name)
    for size in ("hires", "lowres"):
        scale = entry.get("scalefactors", {}).get(f"tissue_{size}_scalef")
        if scale and (image := entry.get("images", {}).get(size)) is not None:
            return np.asarray(image), float(scale)
    return None


class WarpedImage(NamedTuple):
    """An image in the aligned frame: the point (x, y) is at column and row `((x, y) - origin) * scale`."""

    pixels: np.ndarray
    scale: float
    origin: np.ndarray


def warp_image(adata: AnnData, slice_name: str, transform: "Transform") -> WarpedImage:
    """Move a slice's tissue image as `transform`, from `stkit.tl.transforms`, moves its spots.

    The result keeps the resolution and covers the whole image. Where there was no image it is zero.
    """
    from scipy.ndimage import map_coordinates

    if (found := tissue_image(adata, slice_name)) is None:
        raise InputError(f"Slice {slice_name!r} has no tissue image. Read it from a folder that has one.")
    image, old_scale = found
    lattice = np.meshgrid(*(np.linspace(0, side - 1, 50) for side in image.shape[1::-1]))
    moved = transform.apply(np.stack(lattice, axis=-1) / old_scale).reshape(-1, 2)
    scale, origin = old_scale / transform.scale, moved.min(axis=0)
    width, height = np.ceil((moved.max(axis=0) - origin) * scale - 1e-6).astype(int) + 1
    # A warp is smooth and slow to invert, so it is inverted on a lattice and interpolated.
    step = max(width, height) // 300 + 1
    lattice = np.meshgrid(np.arange(0, width + step, step), np.arange(0, height + step, step))
    source = transform.inverse().apply(np.stack(lattice, axis=-1) / scale + origin) * old_scale
    # scikit-image's warp takes 2.6 s for 2,000 × 2,000 pixels before any inverting, and all of this 1.5 s.
    channels = image.reshape(*image.shape[:2], -1)
    pixels = np.empty((height, width, channels.shape[2]), image.dtype)
    for top in range(0, height, 256):
        band = np.mgrid[top : min(top + 256, height), :width] / step
        at = [map_coordinates(source[..., axis], band, order=1) for axis in (1, 0)]
        for n in range(channels.shape[2]):
            pixels[top : top + 256, :, n] = map_coordinates(
                channels[..., n], at, order=1, mode="grid-constant"
            )
    return WarpedImage(pixels.reshape(height, width, *image.shape[2:]), scale, origin)
