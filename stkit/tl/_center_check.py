"""Check on held-out counts whether merging slices helps."""

from dataclasses import fields, replace

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit.contrastive.decoder import halves
from stkit.tl._align_pair import Inputs
from stkit.tl._center import center_transforms, read_slices, stored_center
from stkit.transport.center import Merger, Settings
from stkit.transport.rows import log_normalize

_GENES = 200
_COLUMNS = ["specimen", "template", "center", "template_alone", "merging_helps", "statement"]


def check_center(adata: AnnData, centre: AnnData, *, rng: int = 0) -> pd.DataFrame:
    """Hold out half of the template's counts, merge again without them, and see what predicts them better.

    A guess scores its correlation with the held-out log-normalised counts across spots, as the mean over the
    200 most expressed genes. The second merge keeps the slices' transforms and stops after one round.

    Returns
    -------
    One row: `specimen`, `template`, the scores of the `center` and of the `template_alone`, whether
    `merging_helps`, and a plain `statement`. No row for a single slice, or for values that are not whole counts.
    """
    record = stored_center(centre)
    parameters, template = record["parameters"], record["template"]
    inputs, settings = (
        kind(*(parameters.get(field.name) for field in fields(kind))) for kind in (Inputs, Settings)
    )
    shares = record["slices"].query("merged").set_index("slice")["weight"]
    names = [template, *shares.index.drop(template)]
    slices, moves = (
        list(read_slices(adata, names, inputs, parameters.get("weights")).values()),
        center_transforms(centre),
    )
    kept, held_out = halves(slices[0].values, np.random.default_rng(rng))
    if len(names) < 2 or (slices[0].values.data % 1).any() or not (kept.nnz and held_out.nnz):
        return pd.DataFrame(columns=_COLUMNS).astype("category")
    slices[0] = replace(slices[0], values=kept)
    merger = Merger(slices, [moves[name] for name in names], shares[names].to_numpy(), settings)
    merger.transport()
    together, alone = (held_out_score(guess, held_out) for guess in (merger.average(), kept))
    helps = together > alone
    statement = (
        f"Merging {'gains more than it blurs' if helps else 'blurs more than it gains'}: the centre predicts the "
        f"template's held-out counts with correlation {together:.3f}, and the template's other half with {alone:.3f}."
    ) + ("" if helps else " The sections differ spot by spot, so use single slices for fine detail.")
    return pd.DataFrame([[record["specimen"], template, together, alone, helps, statement]], columns=_COLUMNS)


def held_out_score(guess: sparse.csr_matrix, held_out: sparse.csr_matrix) -> float:
    """Mean correlation across spots, after log-normalising, of the most expressed genes. A flat gene scores 0."""
    genes = np.argsort(-np.asarray(held_out.sum(axis=0)).ravel(), kind="stable")[:_GENES]
    x, y = (log_normalize(side)[:, genes].astype(float) for side in (guess, held_out))

    def covariance(a: sparse.csr_matrix, b: sparse.csr_matrix) -> np.ndarray:
        return np.asarray(a.multiply(b).mean(axis=0) - np.multiply(a.mean(axis=0), b.mean(axis=0))).ravel()

    return float(np.mean(covariance(x, y) / np.sqrt(np.maximum(covariance(x, x) * covariance(y, y), 1e-12))))
