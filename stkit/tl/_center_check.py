"""Check on held-out counts whether merging slices helps."""

from dataclasses import fields, replace

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit._core.rows import log_normalize, row_sums
from stkit._core.sampling import sample
from stkit._core.threads import one_blas_thread, spread
from stkit.embedding.decoder import halves
from stkit.tl._center import center_transforms, read_slices, stored_center
from stkit.transport.center import CenterSettings, merge_pools, merge_spots, mixing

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
    spots = sample(len(slices[0].xy), _SPOTS, random)
    counts = slices[0].values[spots]
    genes = np.sort(np.argsort(-np.ravel(counts.sum(axis=0)), kind="stable")[:_GENES])

    def reduced(values: sparse.csr_matrix) -> sparse.csr_matrix:
        """The scored genes, and one column for all others, which keeps each spot's depth."""
        scored = values[:, genes]
        return sparse.hstack([scored, (row_sums(values) - row_sums(scored))[:, None]], "csr", np.float32)

    values = spread(lambda side: reduced(side.values), slices)
    values[0], held_out = halves(values[0], random)
    if (counts.data % 1).any() or not (len(slices) > 1 and values[0].nnz and held_out.nnz):
        return pd.DataFrame(columns=_COLUMNS).astype("category")

    shares = record["slices"].set_index("slice")["weight"][names].to_numpy()
    options = {field.name: record["parameters"].get(field.name) for field in fields(CenterSettings)}
    sides = [replace(side, values=own) for side, own in zip(slices, values, strict=True)]
    settings = replace(CenterSettings(**options), max_rounds=1)
    merge = merge_pools if record.get("pooled") else merge_spots
    plans = merge(sides, [moves[name] for name in names], shares, settings).plans
    average = mixing(plans, shares)[spots] @ sparse.vstack(values, "csr")
    truth = _standardized(held_out[spots])
    together, alone = (float(np.mean(truth * _standardized(guess))) for guess in (average, values[0][spots]))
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
