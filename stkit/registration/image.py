"""Features of a stained section's image at its spots."""

import numpy as np
from scipy import ndimage

from stkit._core import points
from stkit.registration.features import whitener

_PIXELS_PER_SPOT = 8  # along one side; finer detail is summed before it is smoothed


def stain_features(image: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """The local mean and standard deviation of each colour's optical density, whitened over the spots.

    `pixels` holds each spot's column and row. Whitening removes differences of stain and exposure between slides.
    """
    colours = image.reshape(*image.shape[:2], -1)[..., :3]
    colours = colours if colours.shape[2] == 3 else colours[..., :1].repeat(3, axis=2)
    density = -np.log(colours.astype(np.float32).clip(min=0) / (np.float32(colours.max()) + 1e-12) + 0.02)
    pitch = max(points.pitch(pixels), 2.0)
    step = max(int(pitch / _PIXELS_PER_SPOT), 1)
    at = (pixels.T[::-1] - (step - 1) / 2) / step

    def local_mean(values: np.ndarray) -> np.ndarray:
        coarse = ndimage.uniform_filter(values, step)[step // 2 :: step, step // 2 :: step]
        return ndimage.map_coordinates(
            ndimage.gaussian_filter(coarse, 0.5 * pitch / step), at, order=1, mode="nearest"
        )

    channels = np.moveaxis(density, 2, 0)
    means, squares = (
        np.column_stack([local_mean(channel**power) for channel in channels]) for power in (1, 2)
    )
    features = np.hstack([means, np.sqrt(np.maximum(squares - means**2, 0))]).astype(np.float64)
    features = (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-6)
    return (features @ whitener(features)).astype(np.float32)
