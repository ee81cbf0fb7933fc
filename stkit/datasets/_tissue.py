"""A fold of layered tissue, cut into sections."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import io, keys
from stkit.errors import InputError
from stkit.registration.transform import rotation

_LAYERS = ["L1", "L2", "L3", "L4", "L5", "WM"]
_LAYER_DEPTHS = [0.14, 0.29, 0.52, 0.66, 0.86]
_LESION = "lesion"
_PATCHES = 6  # gene programmes that vary along the layers
_CELL_TYPES = 5
_SECTION_UM = 10.0
_BLOCK = 20_000


def layered_tissue(
    *,
    n_slices: int = 4,
    n_spots: int = 1500,
    n_genes: int = 200,
    cells: bool = False,
    depth: float | None = None,
    crop: float = 0.0,
    tear: float = 0.0,
    bend: float = 0.0,
    batch: float = 0.1,
    lesion: Sequence[int] = (),
    posed: bool = True,
    rng: int = 0,
) -> AnnData:
    """Simulate consecutive sections through a fold of cortex.

    Parameters
    ----------
    n_spots
        About how many spots a whole section has.
    cells
        Scatter single cells of mixed types instead of spots on a hexagonal grid.
    depth
        Mean counts a spot: 600 by default, or 100 for cells.
    crop
        Share cut off each section, on opposite sides for neighbours.
    tear
        Width of a wedge torn out of each section, as a share of the tissue's radius.
    bend
        Typical smooth displacement of each section after the first, as a share of the tissue's radius.
    batch
        Standard deviation of each section's log gene efficiencies.
    lesion
        Numbers, from 0, of the sections that hold a region with its own genes.
    posed
        Turn and shift each section after the first at random, and mirror some.

    Returns
    -------
    Slices `s1`, `s2`, ... in micrometres, with each spot's layer in `obs["label"]`, its place in the first
    section's frame in `obsm["spatial_true"]`, and the layer that each gene marks in `var["marker_of"]`.
    """
    if min(n_slices, n_genes) < 1 or n_spots < 10 or not 0 <= crop < 1:
        raise InputError("A simulation needs a slice, a gene, 10 spots, and a crop from 0 to below 1.")
    random = np.random.default_rng(rng)
    tissue = _Tissue(n_genes, random)
    pitch = np.sqrt(tissue.area / n_spots / np.sqrt(0.75))
    radius_um = (15.0 if cells else 100.0) / pitch
    cut = rotation(random.uniform(0, 2 * np.pi))[0]
    genes = pd.DataFrame(index=[f"gene{number + 1}" for number in range(n_genes)])

    slices = {}
    for number, own in enumerate(random.spawn(n_slices)):
        on_slide = _scatter(pitch, cells, own)
        true = on_slide + (bend * _Waves(2, 2.0, own)(on_slide) if number else 0)
        kept = np.flatnonzero(tissue.contains(true) & ~_in_tear(true, tear, own))
        along = true[kept] @ cut * (-1) ** number
        kept = kept[along <= np.quantile(along, 1 - crop)]
        on_slide, true = on_slide[kept], true[kept]
        if posed and number:
            pose = rotation(own.uniform(0, 2 * np.pi), mirror=own.random() < 0.3)
            on_slide = on_slide @ pose.T + own.uniform(-0.5, 0.5, 2)
        region = tissue.regions(true, number in lesion)
        counts = tissue.counts(true, region, cells, depth or (100 if cells else 600), batch, own)
        obs = pd.DataFrame(
            {
                keys.LABEL: pd.Categorical.from_codes(region, [*_LAYERS, _LESION]).remove_unused_categories(),
                keys.UM_PER_UNIT: 1.0,
                keys.SLICE_Z: number * _SECTION_UM,
            },
            index=np.char.add("spot", np.arange(len(true)).astype(str)),
        )
        places = {keys.SPATIAL: (on_slide + 2) * radius_um, "spatial_true": (true + 2) * radius_um}
        slices[f"s{number + 1}"] = AnnData(counts, obs=obs, var=genes, obsm=places)
    adata = io.combine(slices)
    adata.var["marker_of"] = pd.Categorical.from_codes(tissue.marker_of, [*_LAYERS, _LESION])
    return adata


class _Waves:
    """Smooth random fields of unit variance."""

    def __init__(self, n_fields: int, frequency: float, random: np.random.Generator) -> None:
        self.vectors = random.normal(0, frequency, (2, 12 * n_fields))
        self.phases = random.uniform(0, 2 * np.pi, 12 * n_fields)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        waves = np.cos((points @ self.vectors + self.phases).astype(np.float32))
        return waves.reshape(len(points), -1, 12).sum(axis=2) / np.sqrt(6)


class _Tissue:
    """The anatomy and gene programmes that all sections share. Its radius is about 1."""

    def __init__(self, n_genes: int, random: np.random.Generator) -> None:
        self.ripples = _Waves(2, 2.0, random)
        self.patches = _Waves(_PATCHES, 4.5, random)
        self.base = random.normal(0, 0.8, n_genes)
        n_regions = len(_LAYERS) + 1
        numbers = np.arange(n_genes)
        self.marker_of = np.where(numbers < max(n_regions, 0.4 * n_genes), numbers % n_regions, -1)
        is_marker = self.marker_of == np.arange(n_regions)[:, None]
        self.by_region = is_marker * random.uniform(0.7, 1.6, n_genes) + random.normal(
            0, 0.1, is_marker.shape
        )
        self.by_patch = random.normal(0, 0.09, (_PATCHES, n_genes))
        self.by_type = random.normal(0, 0.5, (_CELL_TYPES, n_genes))
        self.area = 9 * self.contains(random.uniform(-1.5, 1.5, (20_000, 2))).mean()

    def _depth(self, points: np.ndarray) -> np.ndarray:
        x, y = points.T
        return 1.55 - np.hypot(1.25 * x + 0.25 * y * (1 + y), y - 0.7) + 0.04 * self.ripples(points)[:, 0]

    def contains(self, points: np.ndarray) -> np.ndarray:
        x, y = points.T
        return (self._depth(points) > 0) & (y < 0.62 + 0.22 * x + 0.04 * self.ripples(points)[:, 1])

    def regions(self, points: np.ndarray, lesion: bool) -> np.ndarray:
        region = np.searchsorted(_LAYER_DEPTHS, self._depth(points))
        if lesion:
            region[np.hypot(*(points - [-0.45, -0.15]).T) < 0.24] = len(_LAYERS)
        return region

    def counts(
        self,
        points: np.ndarray,
        region: np.ndarray,
        cells: bool,
        depth: float,
        batch: float,
        random: np.random.Generator,
    ) -> sparse.csr_matrix:
        efficiency = self.base + random.normal(0, batch, len(self.base))
        blocks = []
        for start in range(0, len(points), _BLOCK):
            here = slice(start, start + _BLOCK)
            log_rate = efficiency + self.by_region[region[here]] + self.patches(points[here]) @ self.by_patch
            if cells:
                log_rate += self.by_type[random.integers(_CELL_TYPES, size=len(log_rate))]
            rate = np.exp(log_rate)
            rate *= (depth * random.gamma(8, 1 / 8, len(rate)) / rate.sum(axis=1))[:, None]
            blocks.append(sparse.csr_matrix(random.poisson(rate).astype(np.float32)))
        return sparse.vstack(blocks, format="csr")


def _scatter(pitch: float, cells: bool, random: np.random.Generator) -> np.ndarray:
    """A hexagonal grid over the slide, at a random angle; cells stray from their grid points."""
    steps = np.arange(-2.0, 2.0, pitch)
    grid = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2) @ [[1, 0], [0.5, np.sqrt(0.75)]]
    grid = grid[np.hypot(*grid.T) < 1.6] + random.uniform(0, pitch, 2)
    if cells:
        grid += random.normal(0, 0.4 * pitch, grid.shape)
    return grid @ rotation(random.uniform(0, 2 * np.pi))


def _in_tear(points: np.ndarray, width: float, random: np.random.Generator) -> np.ndarray:
    along, across = (points @ rotation(random.uniform(0, 2 * np.pi))).T
    return np.abs(across + 0.04 * np.sin(9 * along)) < width * (along - 0.15) / 2
