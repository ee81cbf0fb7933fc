"""Inputs that tests and benchmarks share."""

import numpy as np
import pandas as pd

import stkit
from stkit.registration.transform import Transform, rotation

PASTE = {"overlap": 1.0, "warp": False, "scale": 1.0}


def moved(adata, seed, *, mirror=None, scale=1.0, shift=3.0):
    """A copy at a random pose, and the transform that was applied."""
    random, copy = np.random.default_rng(seed), adata.copy()
    xy = np.asarray(adata.obsm["spatial"], dtype=float)
    linear = rotation(
        random.uniform(0, 2 * np.pi), mirror=random.random() < 0.5 if mirror is None else mirror
    )
    pose = Transform.similarity(scale * linear, random.normal(0, shift, 2) * np.ptp(xy))
    copy.obsm["spatial"] = pose.apply(xy)
    return copy, pose


def shuffled(adata, seed=0):
    """A copy whose expression has nothing to do with its positions."""
    copy = adata.copy()
    copy.obsm["spatial"] = copy.obsm["spatial"][np.random.default_rng(seed).permutation(adata.n_obs)]
    return copy


def split(adata):
    return [adata[adata.obs["slice"] == name].copy() for name in adata.obs["slice"].cat.categories]


def simulated(**options):
    return split(stkit.datasets.layered_tissue(**{"n_slices": 2, "n_spots": 400, "n_genes": 80} | options))


def dlpfc(data_dir):
    slices = [stkit.io.read_slice(data_dir / f"dlpfc/{name}.h5ad") for name in range(151673, 151677)]
    return [side[side.obs["label"].notna()].copy() for side in slices]


def stahl(data_dir):
    return [stkit.io.read_slice(data_dir / f"stahl_breast/slice{number}.csv") for number in range(1, 5)]


def her2(data_dir, patient):
    return [stkit.io.read_slice(path) for path in sorted(data_dir.glob(f"her2/{patient}?.tsv.gz"))]


def tumours(data_dir):
    return {"Ståhl": stahl(data_dir), "HER2 A": her2(data_dir, "A"), "HER2 G": her2(data_dir, "G")}


def joined(slices):
    return stkit.io.combine({side.obs["slice"].iloc[0]: side for side in slices})


def sections(data_dir, pattern):
    """The files that match, as one object with all their spots."""
    return stkit.io.read_slices(sorted(data_dir.glob(pattern)))


def baristaseq(data_dir):
    return [stkit.io.read_slice(data_dir / f"visual_cortex/baristaseq_{number}.h5ad") for number in (1, 2, 3)]


def semi_synthetic(data_dir, seed=0):
    """The layer maps of 151508 and 151509, with counts drawn from same-layer spots of 151673 and 151675."""
    random, slices = np.random.default_rng(seed), []
    for name, donor in zip((151508, 151509), dlpfc(data_dir)[::2], strict=True):
        layers = pd.read_csv(data_dir / f"dlpfc_published/layers_{name}.csv").dropna(subset="label")
        pools = donor.obs.groupby("label", observed=True).indices
        rows = [random.choice(pools[label]) for label in layers["label"]]
        xy = layers[["pxl_col_in_fullres", "pxl_row_in_fullres"]].to_numpy(float)
        slices.append(
            type(donor)(donor.X[rows], obs=layers.set_index("barcode"), var=donor.var, obsm={"spatial": xy})
        )
    return slices


def opposite_crops(a, moved_b, degrees, share=0.75):
    """Masks that keep `share` of each slice, from opposite sides along one direction of the shared frame."""
    along_a, along_b = (xy @ rotation(np.radians(degrees))[0] for xy in (a.obsm["spatial"], moved_b))
    return along_a <= np.quantile(along_a, share), along_b >= np.quantile(along_b, 1 - share)


def simulation_accuracy(source, copy, plan):
    return float(np.asarray(plan[copy.obs["source_row"].to_numpy(), np.arange(copy.n_obs)]).sum())
