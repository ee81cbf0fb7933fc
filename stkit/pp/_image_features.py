"""Features of each slice's tissue image."""

import numpy as np
from anndata import AnnData

from stkit import _access, keys
from stkit.errors import InputError


def image_features(
    adata: AnnData,
    *,
    slice_key: str = keys.SLICE,
    spatial_key: str = keys.SPATIAL,
    key_added: str = keys.IMAGE,
) -> None:
    """Describe the stain around each spot in `obsm["X_image"]`, for `tl.align(use_rep="X_image")`.

    The features are local optical density, hue contrast and each colour's texture, whitened within each slice to
    remove differences of stain and exposure. Images are read from `uns["spatial"]`. No expression is needed.
    """
    from stkit.io import tissue_image
    from stkit.registration.image import N_STAIN_FEATURES, stain_features

    xy = _access.positions(adata, spatial_key, slice_key)
    features = np.empty((adata.n_obs, N_STAIN_FEATURES), np.float32)
    for name, rows in _access.slice_rows(adata, slice_key).items():
        if (found := tissue_image(adata, name)) is None:
            raise InputError(f"Slice {name!r} has no tissue image. Read it from a folder that has one.")
        image, scale = found
        pixels = xy[rows] * scale
        inside = ((pixels >= -1) & (pixels <= image.shape[1::-1])).all(axis=1)
        if inside.mean() < 0.9:
            raise InputError(
                f"{1 - inside.mean():.0%} of the spots of slice {name!r} lie outside its image. "
                "Use the positions that came with the image, and check its scale factor."
            )
        features[rows] = stain_features(image, pixels)
    adata.obsm[key_added] = features
