"""What is the same for every format: genes have names and are genes, and spots are on the tissue."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys, pp
from stkit.errors import InputError
from stkit.io._combine import unique_names
from stkit.io._join import UNPLACED
from stkit.io._limits import check_size
from stkit.io._text import composed, examples, heading, logger, reading
from stkit.pp._genes import is_row_numbers, symbol_column

_CONTROL = (
    r"(?i)blank[-_ ]?\d|neg(prb|ative\d|control)|systemcontrol|falsecode|(\w+codeword|intergenic|antisense)_"
)
_NOT_RNA = r"(?i)protein( expression)?|antibody.*|adt|.*control.*"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DATE = rf"(?i)X?\d\d?[-. ]{_MONTH}\b|{_MONTH}-0\d$|\d+[-/.]\d\d?[-/.]\d+( |$)"


def assemble(values: Any, spots: Any, var: pd.DataFrame, path: Path) -> AnnData:
    """Counts under their spots' and genes' names."""
    spots = pd.Index(np.asarray(spots), dtype=object)
    check_size(str(path), spots=len(spots), genes=len(var))
    values = sparse.csr_matrix(values, dtype=np.float32)
    with reading(path, "counts"):  # names may repeat until sections are split
        return AnnData(values, obs=pd.DataFrame(index=spots), var=var.set_axis(unique_names(var.index)))


def tidy(adata: AnnData, path: Path, not_genes: list[str]) -> tuple[AnnData, dict[str, Any]]:
    """One slice's counts of genes on the tissue, and the numbers of spots and features that were left out."""
    if adata.obs_names.has_duplicates:
        twice = pd.DataFrame(adata.obsm[keys.SPATIAL]).assign(name=adata.obs_names).duplicated().to_numpy()
        if twice.any():
            raise InputError(f"{path} lists the spot {examples(adata.obs_names[twice])} twice. Keep one.")
        adata.obs["barcode"] = adata.obs.get("barcode", adata.obs_names)
        adata.obs_names = unique_names(adata.obs_names)
    adata = pp.find_counts(adata)
    adata.var = _by_symbol(adata.var)
    adata.var_names = names = unique_names(composed(adata.var_names.astype(str))).rename(adata.var_names.name)
    genes = _is_gene(adata.var) & ~names.isin(not_genes)
    if len(lost := names if is_row_numbers(names) else names[names.str.match(_DATE)]):
        logger.warning(
            "%s has numbers or dates for %d gene names, such as %s. A spreadsheet or a converter may have "
            "changed them; restore them, or they will not match other slices' genes.",
            *(path, len(lost), examples(lost, 5)),
        )
    tissue = np.ones(adata.n_obs, bool)
    if flag := heading(adata.obs, "intissue"):
        tissue = ~adata.obs[flag].isin([0, "0", False, "False", "FALSE", "false"]).to_numpy()
    if not tissue.any():
        raise InputError(f"{path} has no spot on the tissue: {flag!r} is 0 everywhere. Correct or remove it.")
    left_out = {"off_tissue": int(np.sum(~tissue)), "other_features": int(np.sum(~genes))}
    if keys.MEASURED in adata.varm:
        genes &= _access.panels(adata)[0].all(axis=0)
        del adata.varm[keys.MEASURED], adata.obs[keys.PANEL]
    if not (tissue.all() and genes.all()):
        logger.info("%s: left out %d spots off the tissue and %d other features.", path, *left_out.values())
        adata = adata[slice(None) if tissue.all() else tissue, slice(None) if genes.all() else genes].copy()
    return adata, {UNPLACED: adata.uns.pop(UNPLACED, 0)} | left_out


def _is_gene(var: pd.DataFrame) -> np.ndarray:
    """Which features are genes, by their names and by any column of feature types."""
    genes = ~var.index.astype(str).str.match(_CONTROL)
    for name, kinds in var.select_dtypes(exclude="number").items():
        wanted = kinds.isin(["Gene Expression"])
        if not wanted.any() and heading([name], "featuretypes?|modality"):
            wanted = ~kinds.astype(str).str.fullmatch(_NOT_RNA)
        if wanted.any():
            genes &= wanted.to_numpy(bool)
    return genes


def _by_symbol(var: pd.DataFrame) -> pd.DataFrame:
    """`var` under its symbols, if it has them in a column and is named by IDs, which move to `gene_ids`."""
    if (column := symbol_column(var)) is None or not var.index.astype(str).str.contains(r"\d").all():
        return var
    symbols, ids = var[column].astype("string").fillna("").to_numpy(object), var.index.to_numpy(object)
    if np.mean(symbols == ids) > 0.5:
        return var
    var = var if "gene_ids" in var or var.index.str.isdigit().all() else var.assign(gene_ids=ids)
    return var.set_axis(np.where(symbols == "", ids, symbols))
