"""Check on held-out counts whether merging slices helps."""

from dataclasses import fields, replace
from itertools import pairwise

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import _access
from stkit._core.rows import log_normalize, mix_rows
from stkit._core.sampling import sample
from stkit._core.threads import one_blas_thread
from stkit.embedding.decoder import halves
from stkit.tl._center import center_transforms, read_slices, stored_center, stored_plans
from stkit.transport.center import CenterSettings, Merger, mixing

_GENES = 200
_SPOTS = 20_000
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
    record, random = stored_center(centre), np.random.default_rng(rng)
    template, merged = record["template"], record["slices"].query("merged")["slice"]
    names = sorted(merged, key=lambda name: name != template)
    slices = list(read_slices(adata, names, record["parameters"]).values())
    spots = sample(centre.n_obs, _SPOTS if record.get("pooled") else centre.n_obs, random)
    counts = slices[0].values[spots]
    kept, held_out = halves(counts, random)
    if (counts.data % 1).any() or not (len(slices) > 1 and kept.nnz and held_out.nnz):
        return pd.DataFrame(columns=_COLUMNS).astype("category")

    shares = record["slices"].set_index("slice")["weight"][names].to_numpy()
    if record.get("pooled"):  # these plans follow positions, not the counts of single spots
        rows = _access.slice_rows(adata, record["parameters"]["slice_key"])
        sampled = stored_plans(adata, centre)[spots]
        plans = [sampled[:, rows[name]] for name in names]
        plans[0] = plans[0][:, spots]
    else:
        settings = CenterSettings(*(record["parameters"].get(field.name) for field in fields(CenterSettings)))
        moves = center_transforms(centre)
        sides = [replace(slices[0], values=kept), *slices[1:]]
        merger = Merger(sides, [moves[name] for name in names], shares, settings)
        merger.transport()
        plans = merger.plans()
    weights = mixing(plans, shares)
    ends = np.cumsum([0, *(plan.shape[1] for plan in plans)])
    values = [kept, *(side.values for side in slices[1:])]
    average = sum(mix_rows(weights[:, a:b], own) for (a, b), own in zip(pairwise(ends), values, strict=True))
    together, alone = (_score(guess, held_out) for guess in (average, kept))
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
