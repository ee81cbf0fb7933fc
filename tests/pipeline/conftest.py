import pytest

import stkit
from tests import cases


@pytest.fixture(scope="session")
def slice_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slices")
    for number, side in enumerate(cases.simulated(n_slices=4, n_spots=250, n_genes=40), 1):
        stkit.io.save(side, folder / f"s{number}.h5ad")
    return sorted(folder.glob("*.h5ad"))
