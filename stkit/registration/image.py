"""Features of a stained section's image at its spots."""

import numpy as np
from scipy import ndimage

from stkit._core import points
from stkit.registration import constants as const
from stkit.registration.features import whitener

N_STAIN_FEATURES = 5


def stain_features(image: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Local optical density, hue contrast and each colour's texture, whitened over the spots.

    `pixels` holds each spot's column and row. Texture is the log standard deviation of optical density. Hue is
    red less green density, against its surroundings, since scanners and stains shift it from place to place.
    """
    colours = image.reshape(*image.shape[:2], -1)
    colours = colours[..., :3] if colours.shape[2] >= 3 else colours[..., :1].repeat(3, axis=2)
    brightest = np.float32(colours.max()) + 1e-12
    density = -np.log(colours.astype(np.float32).clip(min=0) / brightest + const.DARKEST)
    pitch = max(points.pitch(pixels), 2.0)
    step = max(int(pitch / const.PIXELS_PER_SPOT), 1)
    at = (pixels.T[::-1] - step // 2) / step

    def local_mean(values: np.ndarray) -> np.ndarray:
        coarse = ndimage.uniform_filter(values, step)[step // 2 :: step, step // 2 :: step]
        smooth = ndimage.gaussian_filter(coarse, pitch / 2 / step)
        return ndimage.map_coordinates(smooth, at, order=1, mode="nearest").astype(np.float64)

    channels = np.moveaxis(density, 2, 0)
    means, squares = (np.column_stack([local_mean(one**power) for one in channels]) for power in (1, 2))
    texture = np.log(np.sqrt(np.maximum(squares - means**2, 0)) + const.RIDGE)
    hue = means[:, 0] - means[:, 1]
    some = points.thinned(np.arange(len(pixels)), const.MAX_SITES)
    hue -= points.kernel(pixels[some], pixels, np.inf, const.SURROUNDINGS) @ hue[some]
    features = np.column_stack([means.mean(axis=1), hue, texture])
    features = (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-6)
    return (features @ whitener(features, const.RIDGE)).astype(np.float32)
