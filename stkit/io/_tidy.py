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
from stkit.io._limits import check_size
from stkit.io._text import examples, heading, logger, reading
from stkit.pp._genes import symbol_column

_CONTROL = r"(?i)blank[-_ ]?\d|negprb|negative\d|negcontrol|systemcontrol|falsecode|\w+codeword_|intergenic_|antisense_"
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


def tidy(adata: AnnData, path: Path, not_genes: list[str]) -> tuple[AnnData, dict[str, int]]:
    """One slice's counts of genes on the tissue, and the numbers of spots and features that were left out."""
    if adata.obs_names.has_duplicates:
        twice = pd.DataFrame(adata.obsm[keys.SPATIAL]).assign(name=adata.obs_names).duplicated().to_numpy()
        if twice.any():
            raise InputError(f"{path} lists the spot {examples(adata.obs_names[twice])} twice. Keep one.")
        adata.obs["barcode"], adata.obs_names = (
            adata.obs.get("barcode", adata.obs_names),
            unique_names(adata.obs_names),
        )
    adata = pp.find_counts(adata)
    adata.var = _by_symbol(adata.var)
    names = adata.var_names.astype(str)
    genes = ~names.str.match(_CONTROL) & ~names.isin(not_genes)
    for name, kinds in adata.var.select_dtypes(exclude="number").items():
        if (expression := kinds.isin(["Gene Expression"]).to_numpy()).any():
            genes &= expression
        elif (
            heading([name], "featuretypes?|modality")
            and not (other := kinds.astype(str).str.fullmatch(_NOT_RNA)).all()
        ):
            genes &= ~other.to_numpy(bool)
    if len(dates := names[names.str.match(_DATE)]):
        logger.warning(
            "%s: a spreadsheet has turned %d gene names into dates, such as %s. They will not match "
            "other slices' genes until you restore them.",
            *(path, len(dates), examples(dates, 5)),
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
    return adata, left_out


def _by_symbol(var: pd.DataFrame) -> pd.DataFrame:
    """`var` under its symbols, if it has them in a column and is named by IDs, which move to `gene_ids`."""
    if (column := symbol_column(var)) is None or not var.index.astype(str).str.contains(r"\d").all():
        return var
    symbols, ids = var[column].astype("string").fillna("").to_numpy(object), var.index.to_numpy(object)
    if np.mean(symbols == ids) > 0.5:
        return var
    var = var if "gene_ids" in var or var.index.str.isdigit().all() else var.assign(gene_ids=ids)
    return var.set_axis(unique_names(pd.Index(np.where(symbols == "", ids, symbols))))
