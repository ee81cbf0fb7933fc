"""Stereo-seq's GEM and GEF files, by cell or in square bins."""

import re
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import pyarrow
from anndata import AnnData
from scipy import sparse

from stkit import keys
from stkit.errors import InputError
from stkit.io._limits import check_size
from stkit.io._locate import Located
from stkit.io._text import heading, open_text, reading, unzipped
from stkit.io._tidy import assemble

# The starts of chips' serial numbers, by the nanometres between their DNBs, as in Stereopy. Others have 500.
_CHIPS = {
    715: "DP84|V[^1]|K2|S2|F3|[UWX]",
    850: "DP8",
    900: "CL1|[NS]1",
    800: "[FV]1",
    700: "DP40|[EG]1",
    600: "FP1",
}
_Spots = tuple[np.ndarray, Any, np.ndarray]  # each record's spot, and the spots' names and centres


def read_gem(found: Located) -> AnnData:
    """A table of gene, x, y and count, and perhaps cell."""
    from pyarrow import csv

    path, comments = found.files["counts"], []
    with reading(path, "a GEM file"), open_text(path) as stream:
        while (line := stream.readline()).startswith("#"):
            comments.append(line)
        patterns = "geneid", "x", "y", "(mid|umi)counts?", "genename", "cellid|label|cell"
        gene, x, y, count, symbol, cell = (heading(line.rstrip("\n").split("\t"), name) for name in patterns)
        if not (gene and x and y and count):
            raise InputError(f"{path} has no columns geneID, x, y and MIDCount. Export it again as GEM.")
        text = pyarrow.dictionary(pyarrow.int32(), pyarrow.string())
        types = {name: text for name in (gene, symbol, not found.bin_size and cell) if name}
        types |= dict.fromkeys([x, y, count], pyarrow.int32())
        check_size(str(path), nonzeros=path.stat().st_size // (1 if path.suffix == ".gz" else 4))
        columns = csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[])
        layout = csv.ReadOptions(skip_rows=len(comments)), csv.ParseOptions(delimiter="\t")
        records = csv.read_csv(path, *layout, columns).to_pandas(self_destruct=True)
    if records.empty:
        raise InputError(f"{path} has a header but no rows. Export it again.")
    header, genes = dict(re.findall(r"(Chip|BinSize)\w*=(\S+)", "".join(comments))), records[gene].cat
    var = pd.DataFrame(index=genes.categories)
    if symbol:
        symbols = records[symbol].groupby(records[gene], observed=False).first()
        var = pd.DataFrame({"gene_ids": genes.categories}, index=symbols.astype(str).to_numpy())
    if cell in records:
        spots = _cells(records[cell], records[[x, y]])
    else:
        given = int(header["BinSize"]) if header.get("BinSize", "").isdigit() else None
        spots = _bins(records[x].to_numpy(), records[y].to_numpy(), given, found.bin_size, path)
    return _slice(records[count], genes.codes, var, spots, _pitch(header.get("Chip", ""), path), path)


def read_gef(found: Located) -> AnnData:
    """SAW's HDF5 file: the records of each gene in its finest bins, or those of each cell."""
    path = found.files["counts"]
    with reading(path, "a GEF file"), h5py.File(unzipped(path)) as file:
        if "geneExp" in file:
            given = min(int(name.removeprefix("bin")) for name in file["geneExp"])
            group = file[f"geneExp/bin{given}"]
            check_size(str(path), nonzeros=5 * len(group["expression"]))
            attributes, genes, records = group["expression"].attrs, group["gene"][:], group["expression"][:]
            spots = _bins(records["x"], records["y"], given, found.bin_size, path)
            gene = np.repeat(np.arange(len(genes)), genes["count"])
        elif found.bin_size:
            raise InputError(f"{path} holds cells, not bins. Leave out `bin_size`, or name the tissue.gef.")
        else:
            group, attributes = file["cellBin"], {}
            check_size(str(path), spots=len(group["cell"]), nonzeros=3 * len(group["cellExp"]))
            cells, genes, records = pd.DataFrame(group["cell"][:]), group["gene"][:], group["cellExp"][:]
            names, xy = cells.get("id", cells.index).astype(str), cells[["x", "y"]].to_numpy(float)
            spots, gene = (np.repeat(np.arange(len(cells)), cells["geneCount"]), names, xy), records["geneID"]
        text = {
            name: np.char.decode(genes[name]) for name in genes.dtype.names if genes[name].dtype.kind == "S"
        }
        symbols = text.get("geneName", text.get("gene", text.get("geneID")))
        var = pd.DataFrame({"gene_ids": text["geneID"]} if "geneID" in text else {}, symbols)
        stated = float(np.ravel(attributes.get("resolution", file.attrs.get("resolution", 0)))[0])
        pitch = stated or _pitch(np.ravel(file.attrs.get("sn", "")).astype(str)[0], path)
        return _slice(records["count"], gene, var, spots, pitch, path)


def _slice(counts: Any, gene: Any, var: pd.DataFrame, spots: _Spots, pitch: float, path: Path) -> AnnData:
    """The records summed by spot, without spots that have no centre."""
    spot, names, xy = spots
    values = sparse.csr_matrix((np.asarray(counts, np.float32), (spot, gene)), (len(xy), len(var)))
    adata, background = assemble(values, names, var, path), np.isnan(xy[:, 0])
    adata.obsm[keys.SPATIAL], adata.obs[keys.UM_PER_UNIT] = xy, pitch / 1000
    return adata[~background].copy() if background.any() else adata


def _pitch(chip: str, path: Path) -> int:
    """Nanometres between DNBs. Without a chip in the header, a long serial number in the file's name tells."""
    in_name = re.search(r"(?<![A-Za-z])(DP84|[A-Z]{1,2}\d{8})\w*", path.name)
    chip = chip or (in_name[0] if in_name else "")
    return next((pitch for pitch, start in _CHIPS.items() if re.match(start, chip)), 500)


def _cells(cell: pd.Series, xy: pd.DataFrame) -> _Spots:
    """Cells at the mean of their records. Cell 0 has no centre if it is a mask's background, far wider than they."""
    spot, names = pd.factorize(cell)
    groups, zero = xy.groupby(spot), np.asarray(names == "0")
    extent = (groups.max() - groups.min()).max(axis=1).to_numpy()
    background = zero & (extent > 3 * extent[~zero].max(initial=1)) & ~zero.all()
    return spot, names.astype(str), np.where(background[:, None], np.nan, groups.mean())


def _bins(x: Any, y: Any, given: int | None, size: int | None, path: Path) -> _Spots:
    """Bins of `size` DNBs. The file's own bins have `given`."""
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
