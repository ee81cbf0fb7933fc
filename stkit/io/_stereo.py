"""Stereo-seq's GEM and GEF files, by cell or in square bins."""

import re
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import keys
from stkit.errors import InputError
from stkit.io._join import place
from stkit.io._limits import check_size
from stkit.io._locate import Located
from stkit.io._text import heading, open_text, reading, unzipped
from stkit.io._tidy import assemble

# Nanometres between DNBs, by how the chip's serial number starts, as in Stereopy. Other chips have 500.
_PITCHES = {
    "DP84|V3|K2|S2|F3": 715,
    "DP8": 850,
    "CL1|N1|S1": 900,
    "F1|V1": 800,
    "DP40|E1|G1": 700,
    "FP1": 600,
    "[U-X]": 715,
}


def read_gem(found: Located) -> AnnData:
    """A table of gene, x, y and count, and perhaps cell."""
    import pyarrow
    from pyarrow import csv

    path = found.files["counts"]
    with reading(path, "a GEM file"):
        with open_text(path) as stream:
            comments = []
            while (line := stream.readline()).startswith("#"):
                comments.append(line)
        patterns = "geneid", "x", "y", "(mid|umi)counts?", "genename", "cellid|label|cell"
        gene, x, y, count, symbol, cell = (heading(line.rstrip("\n").split("\t"), name) for name in patterns)
        if not (gene and x and y and count):
            raise InputError(f"{path} has no columns geneID, x, y and MIDCount. Export it again as GEM.")
        cell = None if found.bin_size else cell
        types = dict.fromkeys(
            filter(None, [gene, symbol, cell]), pyarrow.dictionary(pyarrow.int32(), pyarrow.string())
        )
        types |= dict.fromkeys([x, y, count], pyarrow.int32())
        check_size(str(path), nonzeros=path.stat().st_size // (1 if path.suffix == ".gz" else 4))
        records = csv.read_csv(
            path,
            csv.ReadOptions(skip_rows=len(comments)),
            csv.ParseOptions(delimiter="\t"),
            csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[]),
        ).to_pandas(self_destruct=True)
    if records.empty:
        raise InputError(f"{path} has a header but no rows. Export it again.")
    header, genes = dict(re.findall(r"#([\w-]+)=(\S+)", "".join(comments))), records[gene].cat
    var = pd.DataFrame(index=genes.categories)
    if symbol:
        symbols = records[symbol].groupby(records[gene], observed=False).first()
        var = pd.DataFrame({"gene_ids": genes.categories}, index=symbols.astype(str).to_numpy())
    if cell:
        spot, names, xy = _cells(records[cell], records[[x, y]])
    else:
        given = int(header["BinSize"]) if header.get("BinSize", "").isdigit() else None
        spot, names, xy = _bins(records[x].to_numpy(), records[y].to_numpy(), given, found.bin_size, path)
    values = sparse.csr_matrix(
        (records[count].to_numpy(np.float32), (spot, genes.codes)), (len(xy), len(var))
    )
    if np.isnan(xy).any():
        kept = ~np.isnan(xy[:, 0])
        values, names, xy = values[kept], np.array(names)[kept], xy[kept]
    chip = next((value for name, value in header.items() if "Chip" in name), "")
    return _slice(values, names, var, xy, _pitch(chip, path), path)


def read_gef(found: Located) -> AnnData:
    """SAW's HDF5 file: the records of each gene in its finest bins, or those of each cell."""
    path = found.files["counts"]
    with reading(path, "a GEF file"), unzipped(path) as readable, h5py.File(readable) as file:
        if "geneExp" in file:
            given = min(int(name.removeprefix("bin")) for name in file["geneExp"])
            group = file[f"geneExp/bin{given}"]
            check_size(str(path), nonzeros=5 * len(group["expression"]))
            attributes, genes, records = group["expression"].attrs, group["gene"][:], group["expression"][:]
            spot, names, xy = _bins(records["x"], records["y"], given, found.bin_size, path)
            gene = np.repeat(np.arange(len(genes)), genes["count"])
        elif found.bin_size:
            raise InputError(
                f"{path} holds cells, not bins. Leave out `bin_size`, or name the tissue.gef file."
            )
        else:
            group, attributes = file["cellBin"], {}
            check_size(str(path), spots=len(group["cell"]), nonzeros=3 * len(group["cellExp"]))
            cells, genes, records = group["cell"][:], group["gene"][:], group["cellExp"][:]
            names = (cells["id"] if "id" in cells.dtype.names else np.arange(len(cells))).astype(str)
            xy = np.column_stack([cells["x"], cells["y"]]).astype(float)
            spot, gene = np.repeat(np.arange(len(cells)), cells["geneCount"]), records["geneID"]
        texts = {
            name: np.char.decode(genes[name]) for name in genes.dtype.names if genes[name].dtype.kind == "S"
        }
        var = pd.DataFrame(index=texts.get("geneName", texts.get("gene", texts.get("geneID"))))
        if "geneID" in texts:
            var["gene_ids"] = texts["geneID"]
        values = sparse.csr_matrix((records["count"].astype(np.float32), (spot, gene)), (len(xy), len(var)))
        stated = attributes.get("resolution", file.attrs.get("resolution", 0))
        chip = np.ravel(file.attrs.get("sn", "")).astype(str)[0]
    return _slice(values, names, var, xy, float(np.ravel(stated)[0]) or _pitch(chip, path), path)


def _slice(values: Any, names: Any, var: pd.DataFrame, xy: np.ndarray, pitch: float, path: Path) -> AnnData:
    adata = place(assemble(values, names, var, path), xy, path)
    adata.obs[keys.UM_PER_UNIT] = pitch / 1000
    return adata


def _pitch(chip: str, path: Path) -> int:
    """Nanometres between DNBs. Without a chip in the header, a long serial number in the file's name tells."""
    in_name = re.search(r"(?<![A-Za-z])(DP84|[A-Z]{1,2}\d{8})\w*", path.name)
    chip = chip or (in_name[0] if in_name else "")
    return next((pitch for start, pitch in _PITCHES.items() if re.match(start, chip)), 500)


def _cells(cell: pd.Series, xy: pd.DataFrame) -> tuple[np.ndarray, Any, np.ndarray]:
    """Each record's cell, and the cells' names and centres. Cell 0 has none if it is a mask's background."""
    spot, names = pd.factorize(cell)
    groups = xy.groupby(spot)
    centres, extent = (
        groups.mean().to_numpy(float, copy=True),
        (groups.max() - groups.min()).max(axis=1).to_numpy(),
    )
    zero = np.asarray(names == "0")
    centres[zero & (extent > 3 * extent[~zero].max(initial=1)) & ~zero.all()] = np.nan
    return spot, names.astype(str), centres


def _bins(
    x: Any, y: Any, given: int | None, size: int | None, path: Path
) -> tuple[np.ndarray, Any, np.ndarray]:
    """Each record's bin of `size` DNBs, and the bins' names and centres. The file's own bins have `given`."""
    x, y = x.astype(np.int32, copy=False), y.astype(np.int32, copy=False)
    some = slice(None, None, 1 + len(x) // 100_000)
    step = int(np.gcd.reduce(np.r_[x[some] - x[0], y[some] - y[0]]))
    if given is None:
        given = step if len(np.unique(x[some])) > 5 else 1
        size = size or (given if 50 % given else 50)
    elif step % given:  # numbered by bin
        x, y = x * given, y * given
    size = size or (50 if given == 1 else given)
    if size % given:
        raise InputError(f"{path} has bins of {given} DNBs already. Set `bin_size` to a multiple of {given}.")
    spot, codes = pd.factorize(((x // size).astype(np.int64) << 32) + y // size + 2**31, sort=True)
    check_size(f"{path} at bin size {size}", spots=len(codes))
    corners = np.column_stack([codes >> 32, (codes & 0xFFFFFFFF) - 2**31]) * size
    return spot, [f"{left}_{top}" for left, top in corners.tolist()], corners + (size - 1) / 2
