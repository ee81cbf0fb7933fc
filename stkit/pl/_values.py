"""The expression and the positions that figures draw."""

from collections.abc import Sequence

import numpy as np
from anndata import AnnData

from stkit import _access, keys, pp
from stkit._core.rows import log_normalize, row_sums
from stkit.errors import InputError


def default_basis(adata: AnnData) -> str:
    """The aligned positions without their warps, which would change sizes, or else the positions as read."""
    return next(filter(adata.obsm.__contains__, (keys.RIGID, keys.ALIGNED)), keys.SPATIAL)


class Expression:
    """Genes in log1p counts per 10,000, normalised as they are asked for. Other values stay as they are."""

    def __init__(self, adata: AnnData) -> None:
        self.columns = {gene: column for column, gene in enumerate(adata.var_names)}
        self.measured, self.panel = _access.panels(adata)
        self.totals: np.ndarray | None = None
        try:
            self.matrix = pp.counts(adata)
            self.totals, self.unit = row_sums(self.matrix), "log counts per 10,000"
        except InputError:
            self.matrix, self.unit = _access.matrix(adata), "expression"

    def __call__(self, genes: Sequence[str]) -> np.ndarray:
        """Spots × genes, with NaN where a spot's slice did not measure the gene."""
        columns = [_access.lookup(self.columns, gene, "The list of genes") for gene in genes]
        block = self.matrix[:, columns]
        values = (block if self.totals is None else log_normalize(block, totals=self.totals)).toarray()
        values[~self.measured[:, columns][self.panel]] = np.nan
        return values
