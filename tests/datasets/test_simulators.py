import numpy as np
import pytest

from stkit import datasets
from stkit._core import points
from stkit.registration.transform import procrustes


def test_sections_are_rigid_copies_unless_bent():
    for bend, (low, high) in {0: (0, 1e-6), 0.05: (10, 200)}.items():
        adata = datasets.layered_tissue(n_slices=2, n_spots=500, n_genes=20, bend=bend)
        given, true = (adata.obsm[key][adata.obs["slice"] == "s2"] for key in ("spatial", "spatial_true"))
        assert low <= np.abs(procrustes(given, true).apply(given) - true).mean() < high
        assert points.spacing(given) == pytest.approx(100)
        assert len(given) == pytest.approx(500, rel=0.15)


def test_markers_mark_their_region_and_the_lesion_is_where_it_was_put():
    adata = datasets.layered_tissue(n_slices=2, n_spots=600, n_genes=40, lesion=[1])
    assert set(adata.obs["slice"][adata.obs["label"] == "lesion"]) == {"s2"}
    means = adata.to_df().groupby(adata.obs["label"], observed=True).mean()
    marked = adata.var["marker_of"].dropna()
    assert list(means.idxmax()[marked.index]) == list(marked)


def test_a_replicate_without_noise_or_turn_resembles_its_source():
    source = datasets.layered_tissue(n_slices=1, n_spots=200, n_genes=60)
    source.obsm["spatial"] = np.column_stack(np.divmod(np.arange(source.n_obs), 20)).astype(float)
    copy = datasets.replicate(source, angle=0, pseudocount=0.01)
    np.testing.assert_array_equal(copy.obsm["spatial"], source.obsm["spatial"])
    assert (
        np.mean([np.corrcoef(*rows)[0, 1] for rows in zip(copy.X.toarray(), source.X.toarray(), strict=True)])
        > 0.9
    )
