import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, read_h5ad
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from stkit import InputError, io, pp


def simulated(seed, genes=60, depth=1.0, spots=200):
    rng = np.random.default_rng(seed)
    return rng.poisson(depth * rng.gamma(1, 1, genes) * rng.gamma(5, 0.2, (spots, 1))).astype(float), rng


def per_total(x, total=1e4):
    return x / np.maximum(x.sum(axis=1, keepdims=True), 1) * total


def spots(xy, values=None):
    return AnnData(
        np.ones((len(xy), 2)) if values is None else values, obsm={"spatial": np.asarray(xy, float)}
    )


ACCEPTED = {
    "counts": lambda x, rng: x,
    "per volume": lambda x, rng: x / rng.uniform(0.5, 3, (len(x), 1)),
    "per large volume": lambda x, rng: x / rng.uniform(500, 3000, (len(x), 1)),
    "proportions": lambda x, rng: per_total(x, 1),
    "averages": lambda x, rng: rng.dirichlet(np.full(len(x), 0.02), len(x)) @ x,
    "halves": lambda x, rng: (x + x[::-1]) / 2,
    "pseudocount": lambda x, rng: x + 0.01,
    "gamma": lambda x, rng: rng.gamma(2, size=x.shape),
    "uniform": lambda x, rng: rng.random(x.shape),
}
REFUSED = {
    "log1p": lambda x: np.log1p(x),
    "log2": lambda x: np.log2(1 + x),
    "log-normalised": lambda x: np.log1p(per_total(x)),
    "rounded": lambda x: np.log1p(per_total(x)).round(2),
    "some genes": lambda x: np.log1p(per_total(x, 100))[:, ::2],
    "log10": lambda x: np.log10(1 + per_total(x, 1e6)),
    "centred": lambda x: x - x.mean(axis=0),
    "unit variance": lambda x: x / np.maximum(x.std(axis=0, ddof=1), 1e-9),
}
SHAPES = [(60, 1.0), (2000, 0.1), (10, 3.0), (30, 40.0)]


@pytest.mark.parametrize(("genes", "depth"), SHAPES)
@pytest.mark.parametrize("kind", ACCEPTED)
def test_values_proportional_to_counts_pass(kind, genes, depth):
    for seed in range(3):
        values = ACCEPTED[kind](*simulated(seed, genes, depth)).astype(np.float32)
        assert_array_equal(pp.counts(AnnData(values)).toarray(), values)


@pytest.mark.parametrize(("genes", "depth"), SHAPES)
@pytest.mark.parametrize("kind", REFUSED)
def test_one_logged_or_scaled_slice_is_refused(kind, genes, depth):
    for seed in range(3):
        counts = simulated(seed, genes, depth)[0]
        changed = REFUSED[kind](counts)
        adata = AnnData(np.vstack([counts[:, : changed.shape[1]], changed]))
        adata.obs["slice"] = ["A"] * 200 + ["B"] * 200
        with pytest.raises(InputError, match=r"slice 'B'.*(log|scaled).*layer"):
            pp.counts(adata)


def test_scanpys_mark_counts_only_where_values_allow_it():
    counts, rng = simulated(0)
    pp.counts(AnnData(counts / 3, uns={"log1p": {}}))
    marked = AnnData(rng.random((30, 9)), uns={"log1p": {}}, obsm={"spatial": rng.random((30, 2))})
    for adata in (marked, io.combine({"A": marked})):
        with pytest.raises(InputError, match="log-transformed"):
            pp.counts(adata)


def test_real_volume_normalised_values(data_dir):
    adata = read_h5ad(data_dir / "merfish_hypothalamus/animal1_bregma+0.21.h5ad")
    assert (pp.counts(adata) != adata.X).nnz == 0
    with pytest.raises(InputError, match="log-transformed"):
        pp.counts(AnnData(adata.X.log1p()))


def test_log_normalize():
    counts = simulated(0)[0]
    counts[3] = 0
    stored = sparse.csr_matrix(counts, dtype=np.float32)
    assert_allclose(pp.log_normalize(stored).toarray(), np.log1p(per_total(counts)), rtol=1e-5)
    assert_array_equal(stored.toarray(), counts)


def test_quality_and_filters():
    adata = spots(np.eye(4, 2), np.array([[0.0, 0, 0], [5, 0, 0], [1, 1, 0], [2, 7, 0]]))
    adata.obs["slice"] = ["b", "b", "a", "b"]
    assert pp.quality(adata).to_numpy().tolist() == [["b", 3, 5, 1, 1, 1], ["a", 1, 2, 2, 0, 1]]
    assert list(pp.filter_spots(adata).obs_names) == ["1", "2", "3"]
    assert list(pp.filter_spots(adata, min_counts=3, min_genes=2).obs_names) == ["3"]
    assert list(pp.filter_genes(adata, min_spots=3).var_names) == ["0"]
    with pytest.raises(InputError, match="Lower"):
        pp.filter_spots(adata, min_counts=99)


def genes(names, **columns):
    return AnnData(
        np.ones((1, len(names))), var=pd.DataFrame(columns, index=names), obsm={"spatial": np.ones((1, 2))}
    )


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (genes(["MBP", "NA", "X"]), genes(["Na", "Mbp"]), [[0, 1], [1, 0]]),
        (genes(["dl", "Dl", "W"]), genes(["Dl", "w", "dl"]), [[0, 1, 2], [2, 0, 1]]),
        (genes(["ab", "Ab", "c"]), genes(["AB", "c"]), [[2], [1]]),
        (genes(["A", "B"], gene_ids=["ENSG1", "ENSG2"]), genes(["ENSG2.7", "ENSG3"]), [[1], [0]]),
        (genes(["ENSG1", "ENSG2"], feature_name=["A", "B"]), genes(["b"]), [[1], [0]]),
        (
            genes(["MARCH1", "T"], gene_ids=["1", "2"]),
            genes(["T", "MARCHF1"], gene_ids=["2", "1"]),
            [[0, 1], [1, 0]],
        ),
        (
            genes(["MBP"], gene_ids=["ENSG1"]),
            genes(["X", "Mbp"], gene_ids=["ENSMUSG1", "ENSMUSG2"]),
            [[0], [1]],
        ),
    ],
)
def test_shared_genes(a, b, expected):
    assert_array_equal(pp.shared_genes(a, b), expected)


def test_symbols_against_ids_need_a_link():
    symbols, ids = genes(["MBP", "GFAP"]), genes(["ENSG2", "ENSG1"])
    ids.X[:] = [2, 1]
    with pytest.raises(InputError, match=r"'A' has MBP, GFAP.*'B' has ENSG2, ENSG1"):
        io.combine({"A": symbols, "B": ids})
    linked = io.combine({"A": symbols, "B": ids, "C": genes(["GFAP", "MBP"], gene_ids=["ENSG2", "ENSG1"])})
    assert linked.to_df().iloc[1].to_dict() == {"MBP": 1, "GFAP": 2}


def grid(width, height, left=0):
    return np.mgrid[left : left + width, :height].reshape(2, -1).T


@pytest.mark.parametrize("seed", range(4))
def test_two_pieces_are_noticed_despite_strays(seed):
    rng = np.random.default_rng(seed)
    lattices = grid(30, 30), grid(12, 20, left=33)
    cells = rng.uniform(0, 40, (3000, 2)), rng.uniform(0, 40, (500, 2)) + np.array([48, 0])
    for large, small in (lattices, cells):
        strays = np.vstack(
            [rng.uniform(-60, 140, (12, 2)), [(large[:, 0].max() + small[:, 0].min()) / 2, 10]]
        )
        found = pp.pieces(spots(np.vstack([small, large, strays])))
        assert_array_equal(found[:-13], [2] * len(small) + [1] * len(large))
        assert found.max() == 2


@pytest.mark.parametrize("seed", range(4))
def test_sparse_layers_and_odd_layouts_are_one_piece(seed):
    rng = np.random.default_rng(seed)
    layers = [
        rng.uniform((0, 10 * n), (60, 10 * n + 10), (size, 2)) for n, size in enumerate([3000, 120, 3000])
    ]
    ring = grid(40, 40)[np.hypot(*(grid(40, 40) - 20).T) > 14]
    for xy in (
        np.vstack(layers),
        ring,
        grid(200, 1),
        np.zeros((50, 2)),
        grid(1, 1),
        np.tile(grid(9, 9), (20, 1)),
    ):
        assert pp.pieces(spots(xy)).max() == 1


def test_split_pieces():
    two, one = spots(np.vstack([grid(6, 6), grid(9, 9, left=20)])), spots(grid(7, 7))
    two.uns["spatial"] = {
        "x": {"images": {"hires": np.ones((2, 2))}, "scalefactors": {"tissue_hires_scalef": 3}}
    }
    adata = io.combine({"a/b": two, "c": one})
    assert list(pp.quality(adata)["pieces"]) == [2, 1]
    split = pp.split_pieces(adata)
    assert split.obs["slice"].value_counts(sort=False).to_dict() == {"a/b_1": 81, "a/b_2": 36, "c": 49}
    assert io.tissue_image(split, "a/b_2")[1] == io.tissue_image(adata, "a/b")[1] == 3
    assert adata.obs["slice"].nunique() == 2


def test_real_slices_are_one_piece(data_dir):
    for pattern in ("dlpfc/*3.h5ad", "visual_cortex/*.h5ad", "merfish_hypothalamus/*.h5ad"):
        for path in data_dir.glob(pattern):
            assert pp.pieces(read_h5ad(path)).max() == 1, path
