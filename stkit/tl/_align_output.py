"""Write an aligned series into its AnnData."""

import logging
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys
from stkit._core.rows import row_sums
from stkit.registration import series
from stkit.registration.pair import PairAlignment
from stkit.registration.transform import Transform
from stkit.registration.verdict import Grounds

logger = logging.getLogger(__name__)

Landmarks = dict[tuple[str, str], np.ndarray]

_PAIR_COLUMNS = ("verdict", "reason", "overlap", "objective", "converged", *Grounds.__annotations__)
_TRANSFORM_COLUMNS = ("mirrored", "scale", "angle", "warped")


def output_key(name: str, key: str) -> str:
    """Where the alignment called `key` keeps what the default one keeps under `name`."""
    return name if key == keys.ALIGNMENT else f"{key}_{name}"


def write(
    adata: AnnData,
    xy: np.ndarray,
    rows: dict[str, np.ndarray],
    placed: list[tuple[list[str], series.Series]],
    marks: Landmarks,
    key: str,
) -> None:
    """Write each specimen's transforms, plans and verdicts, and log what is in doubt."""
    moves: dict[str, Transform] = {}
    found: dict[tuple[str, str], PairAlignment] = {}
    slices: list[dict[str, Any]] = []
    pairs, stacked = [], []
    for names, result in placed:
        for name, move, root, note in zip(names, result.transforms, result.roots, result.notes, strict=True):
            moves[name] = move
            slices.append({"slice": name, "stack": names[root], "note": note, "pieces": move.n_pieces})
            if note:
                logger.warning("Slice %r: %s", name, note)
        for (i, j), one in result.pairs.items():
            a, b, is_used = names[i], names[j], (i, j) in result.used
            found[a, b] = one
            stacked += [(a, b)] * is_used
            row = {column: getattr(one, column) for column in _PAIR_COLUMNS}
            row |= {column: getattr(one.transform, column) for column in _TRANSFORM_COLUMNS}
            if not is_used and one.verdict != "no match":
                row["reason"] += " The links around it outvoted this pose."
            pairs.append(
                {"a": a, "b": b, "stacked": is_used, "landmarks": len(marks.get((a, b), [[]])[0])} | row
            )
            if one.verdict != "good" and j == i + 1:
                logger.warning("Slices %r and %r: %s. %s", a, b, one.verdict, row["reason"])

    _write_plans(adata, rows, {ends: found[ends] for ends in stacked}, key)
    aligned, rigid, stack = np.empty_like(xy), np.empty_like(xy), np.empty(len(xy), int)
    for row in slices:
        own, move = rows[row["slice"]], moves[row["slice"]]
        aligned[own], rigid[own] = move.apply(xy[own]), move.rigid.apply(xy[own])
        stack[own] = list(rows).index(row["stack"])
    adata.obsm[output_key(keys.ALIGNED, key)], adata.obsm[output_key(keys.RIGID, key)] = aligned, rigid
    adata.obs[output_key(keys.STACK, key)] = pd.Categorical.from_codes(
        stack, list(rows)
    ).remove_unused_categories()
    table = pd.DataFrame(
        pairs, columns=["a", "b", *_PAIR_COLUMNS, "stacked", *_TRANSFORM_COLUMNS, "landmarks"]
    )
    _access.record(adata)[key] = {
        "pairs": table if pairs else table.astype("category"),
        "slices": pd.DataFrame(slices),
        "transforms": {str(number): move.to_arrays() for number, move in enumerate(moves.values())},
        "pair_transforms": {
            str(number): one.transform.to_arrays() for number, one in enumerate(found.values())
        },
    }


def _write_plans(
    adata: AnnData, rows: dict[str, np.ndarray], found: dict[tuple[str, str], PairAlignment], key: str
) -> None:
    """Each pair's plan, and its spots' confidence: in the spot's row, at the column of one of its partners."""
    nothing = np.empty(0, np.float32), np.empty(0, int), np.empty(0, int)
    plans, confidences = [nothing], [nothing]
    for (a, b), one in found.items():
        entries = one.plan.tocoo()
        plans.append((entries.data, rows[a][entries.row], rows[b][entries.col]))
        for plan, values, own, other in (
            (one.plan, one.confidence_a, a, b),
            (one.plan.T.tocsr(), one.confidence_b, b, a),
        ):
            matched = np.flatnonzero(plan.getnnz(axis=1))
            partners = plan.indices[plan.indptr[matched]]
            confidences.append(
                (values[matched].astype(np.float32), rows[own][matched], rows[other][partners])
            )
    for name, blocks in ((key, plans), (f"{key}_confidence", confidences)):
        values, *ends = map(np.concatenate, zip(*blocks, strict=True))
        adata.obsp[name] = sparse.csr_matrix((values, tuple(ends)), shape=(adata.n_obs, adata.n_obs))
    n_pairs = adata.obsp[f"{key}_confidence"].getnnz(axis=1)
    adata.obs[f"{key}_confidence"] = row_sums(adata.obsp[f"{key}_confidence"]) / np.maximum(n_pairs, 1)
    adata.obs[f"{key}_matched"] = n_pairs > 0
