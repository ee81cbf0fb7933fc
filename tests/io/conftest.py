import gzip
import json

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import io as scipy_io
from scipy import sparse


@pytest.fixture
def write(tmp_path):
    """Write text or bytes under a relative name, gzipped if the name says so."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = content.encode() if isinstance(content, str) else content
        path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return path

    return write


@pytest.fixture
def make_slice():
    def make_slice(n=12, genes=("a", "b", "c"), seed=0):
        rng = np.random.default_rng(seed)
        counts = sparse.csr_matrix(rng.poisson(3, (n, len(genes))).astype(np.float32))
        obs, var = pd.DataFrame(index=[f"s{i}" for i in range(n)]), pd.DataFrame(index=list(genes))
        return ad.AnnData(counts, obs=obs, var=var, obsm={"spatial": rng.uniform(0, 100, (n, 2))})

    return make_slice


@pytest.fixture
def visium(write, tmp_path_factory):
    """Write a Visium sample at 0.5 µm a pixel, and return the counts and positions of its tissue spots."""

    def visium(*, prefix="", spatial="spatial/", counts="filtered_feature_bc_matrix.h5", gz="", **options):
        rng = np.random.default_rng(options.get("seed", 0))
        barcodes, genes = [f"ACGT{n}-1" for n in range(12)], ["MARCH1", "NA", "TBCE", "TBCE", "CD3_protein"]
        kinds, ids = ["Gene Expression"] * 4 + ["Antibody Capture"], [f"ENSG{n}" for n in range(5)]
        row, col = np.arange(12) // 4, np.arange(12) % 4 * 2 + np.arange(12) // 4 % 2
        xy = np.column_stack([col * 100.0, row * 100 * 3**0.5]).round() + rng.integers(1, 999, 2)
        values, tissue = rng.poisson(2, (12, 5)), np.arange(12) < 10
        listed = np.arange(12 if "raw" in counts else 10)
        scratch = tmp_path_factory.mktemp("scratch") / "file.png"
        if counts.endswith(".h5"):
            stored = sparse.csr_matrix(values[listed])
            parts = {"barcodes": np.array(barcodes, "S")[listed], "shape": stored.shape[::-1]}
            parts |= {"data": stored.data, "indices": stored.indices, "indptr": stored.indptr}
            features = {"id": ids, "name": genes, "feature_type": kinds, "genome": ["x"] * 5}
            with h5py.File(scratch, "w") as file:
                parts |= {f"features/{key}": np.array(text, "S") for key, text in features.items()}
                for key, part in parts.items():
                    file[f"matrix/{key}"] = part
            write(prefix + counts + gz, scratch.read_bytes())
        else:
            with scratch.open("wb") as stream:
                scipy_io.mmwrite(stream, sparse.coo_matrix(values[listed].T))
            write(f"{prefix}{counts}matrix.mtx{gz}", scratch.read_bytes())
            write(f"{prefix}{counts}barcodes.tsv{gz}", "\n".join(barcodes[: len(listed)]))
            lines = map("\t".join, zip(ids, genes, kinds, strict=True))
            write(f"{prefix}{counts}features.tsv{gz}", "\n".join(lines))
        columns = {"barcode": barcodes, "in_tissue": tissue * 1, "array_row": row, "array_col": col}
        table = pd.DataFrame(columns | {"pxl_row_in_fullres": xy[:, 1], "pxl_col_in_fullres": xy[:, 0]})
        text = table.iloc[[3, 0, 11, 1, 2, *range(4, 11)]].to_csv(
            index=False, header=options.get("header", True)
        )
        write(f"{prefix}{spatial}{options.get('positions', 'tissue_positions.csv')}{gz}", text)
        if options.get("image", True):
            Image.fromarray(rng.integers(0, 255, (20, 30, 3), np.uint8)).save(scratch)
            write(f"{prefix}{spatial}tissue_lowres_image.png{gz}", scratch.read_bytes())
            write(f"{prefix}{spatial}scalefactors_json.json{gz}", json.dumps({"tissue_lowres_scalef": 0.01}))
        return values[:10, :4], xy[:10]

    return visium
