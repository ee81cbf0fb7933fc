"""Sections that share a file are told apart, and nothing else is."""

import json

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stkit import InputError, io, pp


def lattice(rng):
    return np.mgrid[:14, :14].reshape(2, -1).T * 100.0


def shifted(rng):
    return lattice(rng) + rng.uniform(0, 30, 2)


def cells(rng):
    return lattice(rng) + rng.uniform(-25, 25, (196, 2)) + rng.uniform(0, 100, 2)


def scattered(rng):
    return rng.uniform(0, 1400, (196, 2))


def stacked(layout, n=3, seed=0):
    """Sections in one AnnData that does not say so, and each spot's section."""
    rng = np.random.default_rng(seed)
    xy = np.vstack([layout(rng) for _ in range(n)])
    obs = pd.DataFrame({"kind": rng.choice(list("abc"), len(xy))}, [f"c{i}" for i in range(len(xy))])
    counts = rng.poisson(2, (len(xy), 6)).astype(np.float32)
    adata = ad.AnnData(counts, obs, pd.DataFrame(index=list("ABCDEF")), obsm={"spatial": xy})
    return adata, np.repeat(np.arange(n), 196)


def same_groups(found, truth):
    return len(set(zip(found, truth, strict=True))) == len(set(found)) == len(set(truth))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layout", [lattice, shifted, cells])
def test_any_column_whose_groups_are_superimposed(layout, seed):
    adata, truth = stacked(layout, seed=seed)
    adata.obs["w"], adata.obs["arm"] = truth * 0.5, truth > 0
    order = np.random.default_rng(seed).permutation(len(truth))
    assert same_groups(pp.sections(adata[order]), truth[order])


@pytest.mark.parametrize("place", ["suffix", "prefix", "third coordinate", "two columns", "within a sample"])
@pytest.mark.slow
def test_other_marks_of_a_section(tmp_path, place):
    adata, truth = stacked(shifted, 4)
    if place in ("suffix", "prefix"):
        form = "{name}-{n}" if place == "suffix" else "s{n}_{name}"
        adata.obs_names = [
            form.format(name=name, n=n) for name, n in zip(adata.obs_names, truth, strict=True)
        ]
    elif place == "third coordinate":
        adata.obsm["spatial"] = np.c_[adata.obsm["spatial"], truth * 10]
    else:
        adata.obs["Animal_ID" if place == "two columns" else "sample"] = truth // 2
        adata.obs["Bregma"] = truth % 2 * 0.05
    adata.write_h5ad(tmp_path / "a.h5ad")
    back = io.read_slices(tmp_path / "a.h5ad")[adata.obs_names]
    assert same_groups(back.obs["slice"], truth)
    assert_array_equal(back.X.toarray(), adata.X)


@pytest.mark.parametrize("layout", [lattice, cells, scattered])
def test_types_tiles_and_planes_are_one_section(layout):
    adata = stacked(layout, 1)[0]
    x, y = adata.obsm["spatial"].T
    adata.obs["w"], adata.obs["cluster"] = x // 500 * 9 + y // 500, np.arange(196) % 5
    adata.obs["library_size"] = np.random.default_rng(0).poisson(9, 196)
    assert pp.sections(adata) is None
    del adata.obs["library_size"]
    adata.obs["cell_type"] = adata.obs.pop("kind")
    for column in adata.obs:
        assert pp.sections(adata[np.argsort(adata.obs[column].to_numpy())]) is None
    planes, truth = stacked(layout, 2)
    planes.obs["z_plane"] = truth
    assert pp.sections(planes) is None
    planes.obs_names = [f"{name}_z{plane}" for name, plane in planes.obs.pop("z_plane").items()]
    assert pp.sections(planes) is None


def test_doubt_is_refused_and_slice_key_settles_it(tmp_path):
    unmarked, (marked, truth) = stacked(lattice)[0], stacked(scattered)
    marked.obs["w"] = truth
    for adata in (unmarked, marked):
        adata.write_h5ad(path := tmp_path / "a.h5ad")
        with pytest.raises(InputError, match=r"a\.h5ad.*on top of each other.*slice_key"):
            io.read_slices(path)
        assert io.read_slice(path, slice_key="slice").n_obs == len(truth)
    assert same_groups(io.read_slices(path, slice_key="w").obs["slice"], truth)
    marked.obs = marked.obs.rename(columns={"w": "Sample"})
    assert same_groups(pp.sections(marked), truth)


@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize("slice_key", [None, "level"])
@pytest.mark.slow
def test_tables_of_several_sections(tmp_path, beside, slice_key):
    adata, truth = stacked(cells)
    adata.obs_names = [f"c{n}" for n in range(196)] * 3
    spots = pd.DataFrame({"level": truth * 50, "x": adata.obsm["spatial"][:, 0]}, adata.obs_names)
    spots["y"] = adata.obsm["spatial"][:, 1]
    (adata.to_df() if beside else pd.concat([spots, adata.to_df()], axis=1)).to_csv(tmp_path / "counts.csv")
    if beside:
        spots.to_csv(tmp_path / "metadata.csv")
    back = io.read_slices(tmp_path, slice_key=slice_key)
    assert list(back.obs["slice"].cat.categories) == ["0", "50", "100"]
    assert_array_equal(back.X.toarray(), adata.X)
    assert_allclose(
        io.sources(tmp_path, slice_key=slice_key)[1].read().obsm["spatial"], adata.obsm["spatial"][truth == 1]
    )


@pytest.mark.slow
def test_long_tables_whose_names_repeat_between_sections(tmp_path):
    adata, truth = stacked(lattice, 12)
    names = [f"c{n}" for n in range(196)] * 12
    adata.to_df().set_axis(names).to_csv(tmp_path / "counts.csv")
    pd.DataFrame(adata.obsm["spatial"], names, ["x", "y"]).assign(w=truth).to_csv(tmp_path / "metadata.csv")
    assert same_groups(io.read_slices(tmp_path).obs["slice"], truth)


def test_an_h5ad_of_the_old_layout(tmp_path):
    adata, truth = stacked(lattice)
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        file["X"], file["uns/batch_categories"] = adata.X, np.array(list("pqr"), "S")
        file["obs"] = np.rec.fromarrays([adata.obs_names.to_numpy("S"), truth], names="index,batch")
        file["var"] = np.rec.fromarrays([adata.var_names.to_numpy("S")], names="index")
        file["obsm"] = np.array([(xy,) for xy in adata.obsm["spatial"]], [("spatial", float, 2)])
    assert same_groups(io.read_slices(tmp_path / "a.h5ad").obs["slice"], truth)


def test_a_cosmx_store_is_one_slice(tmp_path):
    adata = stacked(cells, 1)[0]
    xy = adata.obsm["global"] = adata.obsm["spatial"]
    adata.obsm["spatial"], fov = xy % 500, (xy // 500) @ [1, 10]
    adata.obs["fov"], adata.obs["fov_labels"] = fov, pd.Categorical(fov.astype(str))
    adata.uns["spatialdata_attrs"] = {"region_key": "fov_labels", "instance_key": "cell"}
    adata.write_h5ad(tmp_path / "a.h5ad")
    assert_allclose(io.read_slice(tmp_path / "a.h5ad").obsm["spatial"], xy)


def test_spaceranger_aggr(tmp_path, write):
    codes = [f"AC{n}-{library}" for library in (1, 2) for n in range(3)]
    write("filtered_feature_bc_matrix/barcodes.tsv", "\n".join(codes))
    write("filtered_feature_bc_matrix/features.tsv", "E1\tA\tGene Expression\n")
    write(
        "filtered_feature_bc_matrix/matrix.mtx",
        "%%MatrixMarket matrix coordinate integer general\n1 6 1\n1 5 7\n",
    )
    write("aggr_tissue_positions.csv", "".join(f"{code},1,0,{n},5,{n}\n" for n, code in enumerate(codes)))
    write("aggregation.csv", "library_id,molecule_h5\nright,r.h5\nleft,l.h5\n")
    for name, size in (("right", 2), ("left", 3)):
        write(f"spatial/{name}/scalefactors_json.json", json.dumps({"microns_per_pixel": size}))
    adata = io.read_slices(tmp_path)
    assert adata.obs[["slice", "um_per_unit"]].to_numpy().tolist() == [["right", 2]] * 3 + [["left", 3]] * 3
    assert adata.X[4, 0] == 7


def test_real_sections_alone_and_together(data_dir):
    for folder in ("dlpfc", "heart", "hypothalamus_series", "seqfish_embryo", "synovium", "visual_cortex"):
        files = [ad.read_h5ad(path, backed="r") for path in sorted((data_dir / folder).glob("*.h5ad"))[:3]]
        parts = [ad.AnnData(obs=file.obs, obsm={"spatial": file.obsm["spatial"]}) for file in files]
        assert [pp.sections(part) for part in parts] == [None] * 3
        together = ad.concat(parts, label="w", index_unique=":")
        assert same_groups(pp.sections(together), together.obs["w"]), folder
