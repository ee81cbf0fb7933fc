"""Readers against the libraries' own, on simulated files of realistic size."""

import gzip
import json
import resource
import time
from functools import partial

import anndata
import h5py
import numpy as np
import pandas as pd
from PIL import Image
from scipy import sparse
from scipy.io import mmwrite

from stkit import InputError, io
from tests.benchmarks.measure import fresh, peak_gb, seconds

RNG = np.random.default_rng(0)


def counts(spots, genes, density):
    values = sparse.random(spots, genes, density, "csr", rng=RNG)
    values.data = RNG.geometric(0.6, values.nnz)
    return values


def write_table(path, names, genes, density, heading="cell"):
    """A count table whose rows repeat after 500, which makes it quick to write and no quicker to read."""
    rows = [",".join(map(str, row)) for row in counts(500, genes, density).toarray().tolist()]
    with path.open("w") as stream:
        print(heading, *(f"g{n}" for n in range(genes)), sep=",", file=stream)
        stream.writelines(f"{name},{rows[n % 500]}\n" for n, name in enumerate(names))
    return path


def write_10x(folder, name, values):
    """Write an h5 matrix, and return its barcodes and genes."""
    folder.mkdir(parents=True)
    barcodes, genes = (
        [f"{kind}{n}-1" for n in range(size)] for kind, size in zip("bg", values.shape, strict=True)
    )
    text = {"barcodes": barcodes, "features/id": genes, "features/name": genes}
    text |= {"features/feature_type": ["Gene Expression"] * len(genes), "features/genome": ["x"] * len(genes)}
    parts = {"data": values.data.astype("i4"), "indices": values.indices, "indptr": values.indptr}
    parts |= {key: np.array(value, "S") for key, value in text.items()} | {"shape": values.shape[::-1]}
    with h5py.File(folder / name, "w") as file:
        file.attrs["library_ids"] = np.array([b"library"])
        for key, part in parts.items():
            file.create_dataset(f"matrix/{key}", data=part, compression="gzip", compression_opts=1)
    return barcodes, genes


def positions(folder, barcodes):
    (folder / "spatial").mkdir()
    (folder / "spatial/scalefactors_json.json").write_text(json.dumps({"tissue_hires_scalef": 0.1}))
    for size, side in (("hires", 2000), ("lowres", 600)):
        image = Image.fromarray(RNG.integers(100, 120, (side, side, 3), np.uint8))
        image.save(folder / f"spatial/tissue_{size}_image.png", compress_level=1)
    names = ["array_row", "array_col", "pxl_row_in_fullres", "pxl_col_in_fullres"]
    table = pd.DataFrame({"barcode": barcodes, "in_tissue": 1})
    return table.assign(**{name: RNG.integers(0, 9999, len(barcodes)) for name in names})


def formats(root):
    """Each format's name, its path, and the library calls that read the same."""
    import scanpy
    import squidpy

    h5, values = "filtered_feature_bc_matrix.h5", counts(4000, 20_000, 0.1)
    barcodes, genes = write_10x(path := root / "visium", h5, values)
    positions(path, barcodes).to_csv(path / "spatial/tissue_positions.csv", index=False)
    yield "Visium, 4,000 × 20,000", path, "squidpy.read.visium", lambda: squidpy.read.visium(path)

    (path := root / "mtx").mkdir()
    with gzip.open(path / "matrix.mtx.gz", "wb", compresslevel=1) as stream:
        mmwrite(stream, values.T)
    pd.Series(barcodes).to_csv(path / "barcodes.tsv.gz", header=False, index=False)
    features = pd.DataFrame({"name": genes, "kind": "Gene Expression"}, genes)
    features.to_csv(path / "features.tsv.gz", sep="\t", header=False)
    (root / "visium/spatial/tissue_positions.csv").rename(path / "tissue_positions.csv")
    yield "Visium mtx, the same", path, "scanpy.read_10x_mtx (counts only)", lambda: scanpy.read_10x_mtx(path)

    adata = anndata.AnnData(values.astype("f4"), obsm={"spatial": RNG.random((4000, 2))})
    adata.obs_names, adata.var_names = barcodes, genes
    adata.write_h5ad(path := root / "a.h5ad")
    yield "h5ad, the same", path, "anndata.read_h5ad", lambda: anndata.read_h5ad(path)
    adata.write_zarr(path := root / "a.zarr")
    yield "Zarr, the same", path, "anndata.read_zarr", lambda: anndata.read_zarr(path)

    barcodes, _ = write_10x(path := root / "square_008um", h5, counts(300_000, 18_000, 0.005))
    positions(path, barcodes).to_parquet(table := path / "spatial/tissue_positions.parquet")

    def joined(name):
        found = scanpy.read_10x_h5(path / name)
        cells = pd.read_parquet(table)
        found.obs = found.obs.join(cells.set_index(cells.columns[0]))

    yield "Visium HD, 300,000 × 18,000", path, "scanpy.read_10x_h5 and a join", lambda: joined(h5)
    barcodes, _ = write_10x(path := root / "xenium", "cell_feature_matrix.h5", counts(200_000, 400, 0.15))
    cells = pd.DataFrame(
        {"cell_id": barcodes, "x_centroid": RNG.random(200_000), "y_centroid": RNG.random(200_000)}
    )
    cells.to_parquet(table := path / "cells.parquet")
    yield (
        "Xenium, 200,000 × 400",
        path,
        "scanpy.read_10x_h5 and a join",
        lambda: joined("cell_feature_matrix.h5"),
    )

    (path := root / "merscope").mkdir()
    ids = pd.Index(np.arange(50_000) + 10**17, name="EntityID")
    files = {"counts_file": "cell_by_gene.csv", "meta_file": "cell_metadata.csv"}
    write_table(path / files["counts_file"], ids, 500, 0.15)
    columns = ["fov", "volume", "center_x", "center_y", "min_x", "max_x", "min_y", "max_y"]
    pd.DataFrame(RNG.random((50_000, 8)), ids, columns).to_csv(path / files["meta_file"])
    yield "MERSCOPE, 50,000 × 500", path, "squidpy.read.vizgen", lambda: squidpy.read.vizgen(path, **files)

    (path := root / "cosmx").mkdir()
    files = {"counts_file": "exprMat_file.csv", "meta_file": "metadata_file.csv"}
    cells = pd.DataFrame({"fov": np.arange(30_000) // 1000 + 1, "cell_ID": np.arange(30_000) % 1000 + 1})
    write_table(
        path / files["counts_file"], [f"{f},{c}" for f, c in cells.to_numpy()], 1000, 0.15, "fov,cell_ID"
    )
    columns = [f"Center{axis}_{frame}_px" for axis in "XY" for frame in ("local", "global")]
    cells.assign(**{name: RNG.random(30_000) for name in columns}).to_csv(
        path / files["meta_file"], index=False
    )
    yield (
        "CosMx, 30,000 × 1,000",
        path,
        "squidpy.read.nanostring",
        lambda: squidpy.read.nanostring(path, **files),
    )

    path = write_table(root / "st.csv", [f"{n}x1" for n in range(600)], 15_000, 0.1)
    yield "ST table, 600 × 15,000", path, "anndata.io.read_csv", lambda: anndata.io.read_csv(path)


def peers(root):
    for name, path, peer, call in formats(root):
        calls = call, partial(io.read_slice, path), partial(io.read_slices, [path])
        theirs, one, several = (min(seconds(work) for _ in range(5)) for work in calls)
        yield {
            "Format": name,
            "Library reader": peer,
            "Its seconds": theirs,
            "read_slice, ratio": one / theirs,
            "read_slices, ratio": several / theirs,
        }


def attempt(path, cap=resource.RLIM_INFINITY):
    """Read under a cap on the address space."""
    resource.setrlimit(resource.RLIMIT_AS, (cap, resource.RLIM_INFINITY))
    before, start = peak_gb(), time.perf_counter()
    try:
        outcome = f"{io.read_slice(path).X.nnz:,} non-zeros"
    except InputError as error:
        outcome = str(error).removeprefix(str(path)).split(". ")[0]
    return {"Seconds": time.perf_counter() - start, "Added GB": peak_gb() - before, "Outcome": outcome}


def tables(root):
    for spots in (4_000, 20_000, 40_000):
        path = write_table(root / "table.csv", [f"{n}x1" for n in range(spots)], 20_000, 0.05)
        yield {"Table": f"{spots:,} × 20,000", "Dense GB": spots * 20_000 * 4 / 2**30} | fresh(attempt, path)


def limits(root):
    for name, spots, stored in (
        ("30 million spots", 30_000_000, 1),
        ("a billion non-zeros", 1_000_000, 10**9),
    ):
        with h5py.File(path := root / "huge.h5ad", "w") as file:
            file.create_group("obs")
            file.create_dataset("X/data", (stored,), "f4", chunks=True)
            file["X"].attrs["shape"] = spots, 20_000
        yield {"h5ad, under a 3 GB cap": name} | fresh(attempt, path, 3 * 10**9)


def combining(root):
    parts = {}
    for name in "abcd":
        genes = pd.DataFrame(index=[f"g{n}" for n in RNG.permutation(18_000)[:17_000]])
        values = counts(20_000, 17_000, 0.02).astype("f4")
        parts[name] = anndata.AnnData(values, var=genes, obsm={"spatial": RNG.random((20_000, 2))})
    calls = {"io.combine": partial(io.combine, parts)}
    calls["anndata.concat"] = partial(anndata.concat, parts, join="outer", label="slice", index_unique="-")
    for name, call in calls.items():
        yield {"Four slices of 20,000 × 17,000, other genes in each": name, "Seconds": seconds(call)}


PARTS = [peers, tables, limits, combining]
