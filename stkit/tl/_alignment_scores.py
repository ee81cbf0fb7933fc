"""Score alignments against labels."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys, metrics
from stkit._core import points
from stkit._core.progress import progress
from stkit.registration import pair
from stkit.registration.transform import Transform
from stkit.tl._align import pair_transforms, parameters_of, stored
from stkit.tl._align_pair import Inputs, check_settings

_SCORES = ["plan_accuracy", "overlap", "neighbour_agreement", "coverage", "ceiling"]
_FULL_OVERLAP = {"α = 0": 0.0, "α = 1": 1.0, "PASTE": 0.1}


def alignment_scores(
    adata: AnnData, label_key: str = keys.LABEL, *, key: str = keys.ALIGNMENT
) -> pd.DataFrame:
    """For each aligned pair that shares a label: plan accuracy, overlap, neighbour agreement, coverage and ceiling.

    `key` is the `key_added` of the alignment.
    """
    moves = pair_transforms(adata, key=key)
    table = []
    for a, b, in_a, in_b, xy, labels in _labelled_pairs(adata, label_key, key):
        plan, moved = adata.obsp[key][in_a][:, in_b], moves[a, b].apply(xy[in_b])
        table.append({"a": a, "b": b} | _score(plan, xy[in_a], moved, labels[in_a], labels[in_b]))
    return pd.DataFrame(table, columns=["a", "b", *_SCORES])


def alignment_benchmark(
    adata: AnnData,
    label_key: str = keys.LABEL,
    *,
    max_spots: int = 1_000,
    max_pairs: int | None = None,
    key: str = keys.ALIGNMENT,
    rng: int = 0,
) -> pd.DataFrame:
    """`alignment_scores` for five methods on the same pairs and spots, one row for each pair and method.

    "as given" matches each spot to the nearest without moving anything. "α = 0", "α = 1" and "PASTE" move all mass
    rigidly, with this package's solver, from the stored pose. "stkit" matches the spots under the stored transform.
    All see one even sample of any slice above `max_spots`; `spots` counts both slices' samples. Only the first
    `max_pairs` are scored.
    """
    given: dict[str, Any] = dict.fromkeys(["use_rep", "layer", "weights"]) | parameters_of(adata, key)
    inputs = Inputs(**{field.name: given[field.name] for field in fields(Inputs)})
    options = {
        name: given[name] for name in ("alpha", "cost", "use_rep", "overlap", "warp", "scale", "allow_mirror")
    }
    ours = check_settings(**options, rng=rng)
    variants = {
        name: replace(ours, alpha=alpha, overlap=1.0, warp=False) for name, alpha in _FULL_OVERLAP.items()
    }
    variants["stkit"] = ours
    random, moves, table = np.random.default_rng(rng), pair_transforms(adata, key=key), []
    chosen = list(_labelled_pairs(adata, label_key, key))[:max_pairs]
    for a, b, *sides, xy, labels in progress("Benchmarking", chosen):
        in_a, in_b = (own[_even_sample(xy[own], max_spots, random)] for own in sides)
        slices = inputs.read_pair((adata[in_a], adata[in_b]), (a, b), (given["weights"],) * 2)
        as_given = points.kernel(xy[in_b], xy[in_a], np.inf, 1) / len(in_a), Transform.similarity()
        results = [as_given, *pair.rematch(*slices, moves[a, b], list(variants.values()))]
        for method, (plan, move) in zip(["as given", *variants], results, strict=True):
            scores = _score(plan, xy[in_a], move.apply(xy[in_b]), labels[in_a], labels[in_b])
            table.append({"a": a, "b": b, "method": method, "spots": len(in_a) + len(in_b)} | scores)
    return pd.DataFrame(table, columns=["a", "b", "method", *_SCORES, "spots"])


def _even_sample(xy: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
    """At most `size` rows, spread evenly over the slice."""
    if len(xy) <= size:
        return np.arange(len(xy))
    places = (np.arange(size) + random.random()) * (len(xy) / size)
    return np.sort(points.spatial_order(xy)[places.astype(int)])


def _labelled_pairs(adata: AnnData, label_key: str, key: str) -> Iterator[tuple[Any, ...]]:
    record = stored(adata, key)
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
