"""Score alignments against labels."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from tqdm import tqdm

from stkit import _access, keys, metrics
from stkit._core import points
from stkit._core.threads import spread
from stkit.registration import pair
from stkit.tl._align import pair_transforms, stored
from stkit.tl._align_pair import Inputs

_SCORES = ["plan_accuracy", "overlap", "neighbour_agreement", "coverage", "ceiling"]
_FULL_OVERLAP = {"α = 0": 0.0, "α = 1": 1.0, "PASTE": 0.1}


def alignment_scores(adata: AnnData, label_key: str = keys.LABEL) -> pd.DataFrame:
    """For each aligned pair that shares a label: plan accuracy, overlap, neighbour agreement, coverage and ceiling."""
    moves = pair_transforms(adata)
    table = [
        {"a": a, "b": b}
        | _score(
            adata.obsp[keys.ALIGNMENT][in_a][:, in_b],
            xy[in_a],
            moves[a, b].apply(xy[in_b]),
            labels[in_a],
            labels[in_b],
        )
        for a, b, in_a, in_b, xy, labels in _labelled_pairs(adata, label_key)
    ]
    return pd.DataFrame(table, columns=["a", "b", *_SCORES])


def alignment_benchmark(
    adata: AnnData,
    label_key: str = keys.LABEL,
    *,
    max_spots: int = 5_000,
    max_pairs: int | None = None,
    rng: int = 0,
) -> pd.DataFrame:
    """`alignment_scores` for five methods, one row for each pair and method.

    "as given" matches each spot to the nearest without moving anything. "α = 0", "α = 1" and "PASTE" move all
    mass rigidly, with this package's solver and pose search. "stkit" is the stored alignment. Apart from that
    one, methods see a random sample of any slice above `max_spots`. Only the first `max_pairs` are scored.
    """
    parameters = stored(adata)["parameters"]
    inputs = Inputs(
        *(parameters.get(name) for name in ("cost", "use_rep", "layer", "spatial_key", "slice_key"))
    )
    random, moves, table = np.random.default_rng(rng), pair_transforms(adata), []
    chosen = list(_labelled_pairs(adata, label_key))[:max_pairs]
    for a, b, *sides, xy, labels in tqdm(chosen, "Benchmarking", delay=2, disable=None, leave=False):
        in_a, in_b = (np.sort(random.permutation(spots)[:max_spots]) for spots in sides)
        first, second = inputs.read_pair((adata[in_a], adata[in_b]), (a, b), (None, None))
        known = labels[in_a], labels[in_b]
        nearest = points.kernel(xy[in_b], xy[in_a], np.inf, 1) / len(in_a)
        table.append({"a": a, "b": b, "method": "as given"} | _score(nearest, xy[in_a], xy[in_b], *known))
        rigid = pair.Settings(
            0.1, inputs.cost, 1.0, False, moves[a, b].scale, bool(parameters["allow_mirror"]), rng
        )
        results = spread(
            partial(pair.align, first, second),
            [replace(rigid, alpha=alpha) for alpha in _FULL_OVERLAP.values()],
        )
        for method, found in zip(_FULL_OVERLAP, results, strict=True):
            table.append(
                {"a": a, "b": b, "method": method}
                | _score(found.plan, xy[in_a], found.transform.apply(xy[in_b]), *known)
            )
    table += alignment_scores(adata, label_key)[: len(chosen)].assign(method="stkit").to_dict("records")
    order: dict[Any, int] = {link: number for number, link in enumerate(moves)}
    return pd.DataFrame(
        sorted(table, key=lambda row: order[row["a"], row["b"]]), columns=["a", "b", "method", *_SCORES]
    )


def _labelled_pairs(adata: AnnData, label_key: str) -> Iterator[tuple[Any, ...]]:
    record = stored(adata)
    slice_key, spatial_key = (record["parameters"][name] for name in ("slice_key", "spatial_key"))
    rows, xy = _access.slice_rows(adata, slice_key), _access.positions(adata, spatial_key, slice_key)
    labels = _access.lookup(adata.obs, label_key, "obs").to_numpy()
    for a, b in zip(record["pairs"]["a"], record["pairs"]["b"], strict=True):
        if {a, b} <= set(rows) and pd.Series(labels[rows[a]]).dropna().isin(labels[rows[b]]).any():
            yield a, b, rows[a], rows[b], xy, labels


def _score(
    plan: sparse.csr_matrix, xy_a: np.ndarray, moved_b: np.ndarray, *labels: np.ndarray
) -> dict[str, float]:
    agreement = metrics.neighbour_agreement(xy_a, moved_b, *labels)
    scores = metrics.plan_accuracy(plan, *labels), plan.sum(), *agreement, metrics.accuracy_ceiling(*labels)
    return dict(zip(_SCORES, scores, strict=True))
