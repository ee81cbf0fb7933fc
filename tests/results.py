"""Compare what two runs wrote."""

import numpy as np
import pandas as pd

from stkit import io


def assert_same_run(one, other):
    names = sorted(path.name for path in one.glob("[!.]*") if path.stem != "report")
    assert names == sorted(path.name for path in other.glob("[!.]*") if path.stem != "report")
    for name in names:
        if name.endswith(".csv"):
            pd.testing.assert_frame_equal(pd.read_csv(one / name), pd.read_csv(other / name), rtol=1e-6)
            continue
        assert_same_data(io.load(one / name), io.load(other / name))


def assert_same_data(a, b):
    pd.testing.assert_frame_equal(a.obs, b.obs, check_like=True)
    assert (a.X != b.X).nnz == 0
    assert (set(a.obsm), set(a.obsp)) == (set(b.obsm), set(b.obsp))
    for key in a.obsm:
        np.testing.assert_array_equal(a.obsm[key], b.obsm[key])
    for key in a.obsp:
        assert (a.obsp[key] != b.obsp[key]).nnz == 0
