"""Small data made by hand, for which the right picture is known."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse

import stkit


@pytest.fixture(scope="session")
def tiny():
    """Spots at `xy`, where gene A counts 0 to 4 in turn and gene B is 1."""

    def build(xy, **obs):
        counts = sparse.csr_matrix(np.c_[np.arange(len(xy)) % 5, np.ones(len(xy))], dtype=np.float32)
        table = pd.DataFrame(obs, index=np.arange(len(xy)).astype(str))
        return AnnData(
            counts, obs=table, var=pd.DataFrame(index=["A", "B"]), obsm={"spatial": np.asarray(xy, float)}
        )

    return build


@pytest.fixture
def block(tiny):
    """Four stacked slices of 20 × 20 spots, 10 µm apart and 50 µm deep. Domain 2 is a pillar of 10 × 10 spots.

    The last slice did not measure gene A.
    """
    z, y, x = np.indices((4, 20, 20)).reshape(3, -1)
    pillar = (abs(x - 9.5) < 5) & (abs(y - 9.5) < 5)
    adata = tiny(
        10 * np.c_[x, y],
        slice=pd.Categorical.from_codes(z, list("abcd")),
        domain=pd.Categorical.from_codes(pillar * 1, ["1", "2"]),
        label=pd.Categorical.from_codes((y > 4) * 1, ["$x^2$ <b>", "_deep"]),
        stack=pd.Categorical(["a"] * len(z)),
        panel=(z == 3) * 1,
        um_per_unit=1.0,
    )
    adata.X = sparse.csr_matrix(adata.X.toarray() * np.c_[z < 3, np.ones(len(z))], dtype=np.float32)
    adata.varm["measured"] = np.array([[True, False], [True, True]])
    adata.obsm["spatial_3d"] = np.c_[10.0 * x, 10 * y, 50 * z]
    adata.obsm["X_umap"] = np.random.default_rng(0).normal(size=(len(z), 2))
    adata.uns["stkit"] = {"stack": {"to_scale": True, "has_z": True, "has_units": True, "warped": False}}
    return adata


@pytest.fixture
def cohort(tiny):
    """Six donors of 100 spots. Domain 2 holds 10, 12 and 14 spots of the healthy, and 40, 44 and 48 of the ill."""
    donor, spot = np.indices((6, 100)).reshape(2, -1)
    inside = spot < np.array([10, 12, 14, 40, 44, 48])[donor]
    names = pd.Categorical.from_codes(donor, list("pqrstu"))
    return tiny(
        np.c_[spot // 10, spot % 10],
        slice=names,
        specimen=names,
        condition=pd.Categorical.from_codes(donor // 3, ["healthy", "ill"]),
        domain=pd.Categorical.from_codes(inside * 1, ["1", "2"]),
        distance=spot // 10 + 0.1 * (spot % 5),
    )


@pytest.fixture(scope="session")
def series():
    """Three aligned slices that overlap in part. The first has a pink image."""
    adata = stkit.datasets.layered_tissue(n_slices=3, n_spots=300, n_genes=60, crop=0.1, bend=0.03)
    pink = np.full((60, 60, 3), [240, 200, 220], np.uint8)
    adata.obsm["spatial"] -= adata.obsm["spatial"][adata.obs["slice"] == "s1"].min(axis=0)
    adata.uns["spatial"] = {"s1": {"images": {"hires": pink}, "scalefactors": {"tissue_hires_scalef": 0.01}}}
    stkit.tl.align(adata)
    return adata
