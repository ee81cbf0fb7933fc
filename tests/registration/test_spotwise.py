import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

import stkit
from stkit.registration.frame import Framed, Slice
from stkit.registration.spotwise import confirms
from stkit.registration.transform import Transform
from tests import cases

GRID = np.indices((18, 18), dtype=float).reshape(2, -1).T


def framed(rates, rng):
    counts = sparse.csr_matrix(rng.poisson(rates), dtype=np.float32)
    return Framed.of(Slice(GRID, counts, True, np.ones(len(GRID))))


@pytest.mark.parametrize("seed", range(3))
def test_only_the_quirks_of_single_spots_confirm_a_pose(seed):
    rng = np.random.default_rng(seed)
    pattern = np.exp(-cdist(GRID, GRID, "sqeuclidean") / 12) @ rng.normal(size=(len(GRID), 6))
    smooth = 30 * np.exp(0.25 * pattern / pattern.std() @ rng.normal(size=(6, 150)))
    quirky = smooth * rng.lognormal(0, 0.2, smooth.shape)
    for rates, shift, expected in ((quirky, 0, True), (quirky, 2, False), (smooth, 0, False)):
        a, b = framed(rates, rng), framed(rates, rng)
        pose = a.frame @ Transform.similarity(np.eye(2), np.array([shift, 0])) @ b.frame.inverse()
        assert confirms(a, b, pose) == expected


def test_a_very_noisy_copy_is_still_matched(data_dir):
    source = cases.stahl(data_dir)[3]
    copy = stkit.datasets.replicate(source, angle=120, pseudocount=5, rng=122)
    pair = stkit.tl.align_pair(source, copy)
    errors = pair.transform.apply(copy.obsm["spatial"]) - source.obsm["spatial"][copy.obs["source_row"]]
    assert (pair.verdict, pair.reason[:12]) == ("doubtful", "Single spots")
    assert np.linalg.norm(errors, axis=1).mean() < 0.6  # snapping to the grid alone gives 0.38
