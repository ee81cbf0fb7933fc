"""Check on held-out counts whether merging slices helps."""

from dataclasses import fields, replace

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import _access
from stkit._core.rows import log_normalize, with_rest
from stkit._core.sampling import sample
from stkit._core.threads import one_blas_thread, spread
from stkit.embedding.decoder import halves
from stkit.tl._center import center_transforms, read_slices, stored_center, stored_plans
from stkit.transport.center import CenterSettings, merge_spots, mixing

_GENES = 200
_SPOTS = 20_000
_COLUMNS = ["specimen", "template", "center", "template_alone", "merging_helps", "statement"]


@one_blas_thread
def check_center(adata: AnnData, centre: AnnData, *, rng: int = 0) -> pd.DataFrame:
    """Hold out half of the template's counts, merge again without them, and see what predicts them better.

    A guess scores its correlation with the held-out log-normalised counts across spots, as the mean over the
    200 most expressed genes. The second merge is of those genes, keeps the slices' transforms and weights, and
    stops after one round.

    Returns
    -------
    One row: `specimen`, `template`, the scores of the `center` and of the `template_alone`, whether
    `merging_helps`, and a plain `statement`. A single slice, or values that are not whole counts, get no row.
    """
    record, moves, random = stored_center(centre), center_transforms(centre), np.random.default_rng(rng)
    names = sorted(moves, key=lambda name: name != record["template"])
    slices = list(read_slices(adata, names, record["parameters"]).values())
    counts, plans = [side.values for side in slices], []
    if record.get("pooled"):  # these plans follow positions, not the counts of single spots, so they can stay
        rows = _access.slice_rows(adata, record["parameters"]["slice_key"])
        sampled = stored_plans(adata, centre)[sample(centre.n_obs, _SPOTS, random)]
        reached = [np.flatnonzero(sampled.getnnz(axis=0)[rows[name]]) for name in names]
        counts = [values[own] for values, own in zip(counts, reached, strict=True)]
        plans = [sampled[:, rows[name][own]] for name, own in zip(names, reached, strict=True)]
    is_whole = not (counts[0].data % 1).any()
    genes = np.sort(np.argsort(-np.ravel(counts[0].sum(axis=0)), kind="stable")[:_GENES])
    counts = spread(lambda values: with_rest(values, genes), counts)
    counts[0], held_out = halves(counts[0], random)
    if not (is_whole and len(names) > 1 and counts[0].nnz and held_out.nnz):
        return pd.DataFrame(columns=_COLUMNS).astype("category")

    shares = record["slices"].set_index("slice")["weight"][names].to_numpy()
    if not plans:
        settings = CenterSettings(*(record["parameters"].get(field.name) for field in fields(CenterSettings)))
        sides = [replace(side, values=values) for side, values in zip(slices, counts, strict=True)]
        plans = merge_spots(
            sides, [moves[name] for name in names], shares, replace(settings, max_rounds=1)
        ).plans
    spots = sample(held_out.shape[0], _SPOTS, random)
    average = mixing(plans, shares)[spots] @ sparse.vstack(counts, "csr")
    truth = _standardized(held_out[spots])
    together, alone = (float(np.mean(truth * _standardized(guess))) for guess in (average, counts[0][spots]))
    helps = together > alone
    statement = (
        f"Merging {'gains more than it blurs' if helps else 'blurs more than it gains'}: the template's "
        f"held-out counts correlate {together:.3f} with the centre, and {alone:.3f} with its other half."
    ) + ("" if helps else " The sections differ spot by spot, so use single slices for fine detail.")
    return pd.DataFrame([[record["specimen"], names[0], together, alone, helps, statement]], columns=_COLUMNS)


def _standardized(counts: sparse.csr_matrix) -> np.ndarray:
    """Z-scores of the scored genes, log-normalised. Those of a flat gene are 0."""
    logs = log_normalize(counts)[:, :-1].toarray().astype(float)
    return (logs - logs.mean(axis=0)) / np.maximum(logs.std(axis=0), 1e-6)
