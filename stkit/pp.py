"""Quality filters, shared genes and normalisation."""

from anndata import AnnData
from scipy import sparse

from stkit import _access, keys
from stkit.errors import InputError


def counts(adata: AnnData, *, layer: str | None = None, slice_key: str = keys.SLICE) -> sparse.csr_matrix:
    """Counts as float32 CSR, which may share memory with `adata`. Scaled values are refused."""
    values = _access.matrix(adata, layer, slice_key)
    if values.nnz and values.data.min() < 0:
        raise InputError("Expression has negative values, so it was scaled. Pass raw counts with `layer`.")
    return values
