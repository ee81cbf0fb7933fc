"""Check on held-out counts whether merging slices helps."""

from dataclasses import fields, replace

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit._core.rows import log_normalize
from stkit._core.threads import one_blas_thread
from stkit.embedding.decoder import halves
from stkit.tl._center import center_transforms, read_slices, stored_center
from stkit.transport.center import Merger, Settings

_GENES = 200
_COLUMNS = ["specimen", "template", "center", "template_alone", "merging_helps", "statement"]


@one_blas_thread
def check_center(adata: AnnData, centre: AnnData, *, rng: int = 0) -> pd.DataFrame:
    """Hold out half of the template's counts, merge again without them, and see what predicts them better.

    A guess scores its correlation with the held-out log-normalised counts across spots, as the mean over the
    200 most expressed genes. The second merge keeps the slices' transforms and stops after one round.

    Returns
    -------
    One row: `specimen`, `template`, the scores of the `center` and of the `template_alone`, whether
    `merging_helps`, and a plain `statement`. A single slice, or values that are not whole counts, get no row.
    """
    record, moves = stored_center(centre), center_transforms(centre)
    parameters, template = record["parameters"], record["template"]
    settings = Settings(*(parameters.get(field.name) for field in fields(Settings)))
    names = sorted(moves, key=lambda name: name != template)
    first, *others = read_slices(adata, names, parameters).values()
    kept, held_out = halves(first.values, np.random.default_rng(rng))
    if (first.values.data % 1).any() or not (others and kept.nnz and held_out.nnz):
        return pd.DataFrame(columns=_COLUMNS).astype("category")
    shares = record["slices"].set_index("slice")["weight"][names].to_numpy()
    merger = Merger([replace(first, values=kept), *others], [moves[name] for name in names], shares, settings)
    merger.transport()
    together, alone = (_score(guess, held_out) for guess in (merger.average(), kept))
    helps = together > alone
    statement = (
        f"Merging {'gains more than it blurs' if helps else 'blurs more than it gains'}: the template's "
        f"held-out counts correlate {together:.3f} with the centre, and {alone:.3f} with its other half."
    ) + ("" if helps else " The sections differ spot by spot, so use single slices for fine detail.")
    return pd.DataFrame([[record["specimen"], template, together, alone, helps, statement]], columns=_COLUMNS)


def _score(guess: sparse.csr_matrix, held_out: sparse.csr_matrix) -> float:
    """Mean correlation across spots of the top genes, log-normalised. A flat gene scores 0."""
    genes = np.argsort(-np.asarray(held_out.sum(axis=0)).ravel(), kind="stable")[:_GENES]
    x, y = (log_normalize(side)[:, genes].astype(float) for side in (guess, held_out))

    def covariance(a: sparse.csr_matrix, b: sparse.csr_matrix) -> np.ndarray:
        return np.asarray(a.multiply(b).mean(axis=0) - np.multiply(a.mean(axis=0), b.mean(axis=0))).ravel()

    return float(np.mean(covariance(x, y) / np.sqrt(np.maximum(covariance(x, x) * covariance(y, y), 1e-12))))
