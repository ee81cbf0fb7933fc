"""Align each specimen's series of slices."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from tqdm import tqdm

from stkit import _access, keys
from stkit.errors import InputError
from stkit.registration import pair, series
from stkit.registration.pair import CostName, PairAlignment, Settings
from stkit.registration.transform import Transform
from stkit.tl._align_pair import Inputs, check_landmarks, check_settings

logger = logging.getLogger(__name__)

Loader = Callable[[], AnnData]
Runner = Callable[[Sequence[partial]], list[Any]]

_PAIR_COLUMNS = ("verdict", "reason", "overlap", "objective", "converged", "evidence", "agreement")
_TRANSFORM_COLUMNS = ("mirrored", "scale", "angle")


def align(
    adata: AnnData,
    *,
    alpha: float = 0.1,
    cost: CostName | None = None,
    use_rep: str | None = None,
    overlap: float | Literal["auto"] = "auto",
    warp: bool = True,
    scale: float | Literal["auto"] = "auto",
    allow_mirror: bool = True,
    landmarks: Mapping[tuple[str, str], tuple[Any, Any]] | None = None,
    weights: str | None = None,
    layer: str | None = None,
    slice_key: str = keys.SLICE,
    spatial_key: str = keys.SPATIAL,
    key_added: str = keys.ALIGNMENT,
    rng: int = 0,
) -> None:
    """Align consecutive slices within each specimen, and move them into the first one's frame and units.

    Options are those of `align_pair`. `landmarks` maps the names of two consecutive slices to their landmarks.
    A slice that matches no neighbour stays where it is, in a stack of its own.

    Writes `obsp["alignment"]`, `obsm["spatial_aligned"]`, `obsm["spatial_rigid"]`, `obs["alignment_confidence"]`,
    `obs["alignment_matched"]`, `obs["stack"]` and `uns["stkit"]["alignment"]`. Another `key_added` takes the place
    of "alignment" in those names, and is put before the others.
    """
    settings = check_settings(alpha, cost, use_rep, overlap, warp, scale, allow_mirror, rng)
    inputs = Inputs(settings.cost, use_rep, layer, spatial_key, slice_key)
    loaders = {
        name: partial(adata.__getitem__, rows) for name, rows in _access.slice_rows(adata, slice_key).items()
    }
    for name, load in loaders.items():
        inputs.read(load(), name, weights)  # refuse bad input before any solver runs
    align_loaded(
        adata, loaders, settings, inputs, run_in_turn, landmarks=landmarks, weights=weights, key=key_added
    )


def run_in_turn(tasks: Sequence[partial]) -> list[Any]:
    """Run tasks here, one after another."""
    return [task() for task in tqdm(tasks, "Aligning", unit="pair", delay=2, disable=None, leave=False)]


def align_loaded(
    adata: AnnData,
    loaders: Mapping[str, Loader],
    settings: Settings,
    inputs: Inputs,
    run: Runner,
    *,
    landmarks: Mapping[tuple[str, str], Any] | None = None,
    weights: str | None = None,
    key: str = keys.ALIGNMENT,
) -> None:
    """`align`, where each task that `run` gets loads its own two slices. `adata` need not hold expression."""
    rows = _access.slice_rows(adata, inputs.slice_key)
    specimens = list(_access.specimens(adata, inputs.slice_key).values())
    marks = {link: check_landmarks(places) for link, places in (landmarks or {}).items()}
    if stray := set(marks) - {link for names in specimens for link in pairwise(names)}:
        raise InputError(
            f"Landmarks name {stray.pop()}. Name two consecutive slices of one specimen, in order."
        )
    xy = _access.positions(adata, inputs.spatial_key, inputs.slice_key)

    def place(names: list[str]) -> series.Series:
        def task(work: Callable[..., Any], link: series.Link, **options: Any) -> partial:
            sides = tuple((names[k], loaders[names[k]]) for k in link)
            return partial(_on_pair, work, sides, inputs, weights, **options)

        def align_links(links: list[series.Link]) -> list[PairAlignment]:
            return run(
                [
                    task(pair.align, (i, j), settings=settings, landmarks=marks.get((names[i], names[j])))
                    for i, j in links
                ]
            )

        def refit_links(links: list[tuple[series.Link, Transform]]) -> list[series.Refit]:
            return run([task(pair.refit, link, start=start, warp=settings.warp) for link, start in links])

        samples = [_sample(xy[rows[name]]) for name in names]
        free = settings.overlap is None and not any(first in names for first, _ in marks)
        return series.place(samples, align_links, refit_links if free else None)

    _write(adata, xy, rows, [(names, place(names)) for names in specimens], key)
    parameters = asdict(settings) | asdict(inputs) | {"weights": weights, "landmarks": len(marks)}
    _access.record(adata)[key]["parameters"] = parameters | {
        name: parameters[name] or "auto" for name in ("overlap", "scale")
    }


def _on_pair(
    work: Callable[..., Any],
    sides: tuple[tuple[str, Loader], ...],
    inputs: Inputs,
    weights: str | None,
    **options: Any,
) -> Any:
    (name_a, load_a), (name_b, load_b) = sides
    return work(*inputs.read_pair((load_a(), load_b()), (name_a, name_b), (weights, weights)), **options)


def _sample(xy: np.ndarray) -> np.ndarray:
    return xy[np.lexsort(xy.T)[:: 1 + len(xy) // 1500]]


def _write(
    adata: AnnData,
    xy: np.ndarray,
    rows: dict[str, np.ndarray],
    placed: list[tuple[list[str], series.Series]],
    key: str,
) -> None:
    n = adata.n_obs
    aligned, rigid = np.empty((n, 2)), np.empty((n, 2))
    confidence, partners, stack = np.zeros(n), np.zeros(n), np.zeros(n, dtype=int)
    blocks = [(np.empty(0), np.empty(0, dtype=int), np.empty(0, dtype=int))]
    pairs, slices, moves, pair_moves = [], [], [], []
    for names, result in placed:
        for name, transform, root, note in zip(
            names, result.transforms, result.roots, result.notes, strict=True
        ):
            aligned[rows[name]], rigid[rows[name]] = (
                transform.apply(xy[rows[name]]),
                transform.rigid.apply(xy[rows[name]]),
            )
            stack[rows[name]] = list(rows).index(names[root])
            slices.append({"slice": name, "stack": names[root], "note": note})
            moves.append(transform)
            if note:
                logger.warning("Slice %r: %s", name, note)
        for (i, j), found in result.pairs.items():
            pairs.append(
                {
                    "a": names[i],
                    "b": names[j],
                    "stacked": (i, j) in result.used,
                    "warped": bool(found.transform.warps),
                }
                | {column: getattr(found, column) for column in _PAIR_COLUMNS}
                | {column: getattr(found.transform, column) for column in _TRANSFORM_COLUMNS}
            )
            pair_moves.append(found.transform)
            if found.verdict != "good":
                logger.warning("Slices %r and %r: %s. %s", names[i], names[j], found.verdict, found.reason)
            if found.verdict != "no match":
                in_a, in_b, entries = rows[names[i]], rows[names[j]], found.plan.tocoo()
                blocks.append((entries.data, in_a[entries.row], in_b[entries.col]))
                for spots, sure, matched in (
                    (in_a, found.confidence_a, found.matched_a),
                    (in_b, found.confidence_b, found.matched_b),
                ):
                    confidence[spots] += sure
                    partners[spots] += matched

    mass, in_a, in_b = map(np.concatenate, zip(*blocks, strict=True))
    prefix = "" if key == keys.ALIGNMENT else f"{key}_"
    adata.obsp[key] = sparse.csr_matrix((mass, (in_a, in_b)), shape=(n, n))
    adata.obsm[prefix + keys.ALIGNED], adata.obsm[prefix + keys.RIGID] = aligned, rigid
    adata.obs[f"{key}_confidence"] = confidence / np.maximum(partners, 1)
    adata.obs[f"{key}_matched"] = partners > 0
    adata.obs[prefix + keys.STACK] = pd.Categorical.from_codes(stack, list(rows)).remove_unused_categories()
    table = pd.DataFrame(pairs, columns=["a", "b", *_PAIR_COLUMNS, "stacked", *_TRANSFORM_COLUMNS, "warped"])
    _access.record(adata)[key] = {
        "pairs": table if pairs else table.astype("category"),
        "slices": pd.DataFrame(slices),
        "transforms": {str(number): move.to_arrays() for number, move in enumerate(moves)},
        "pair_transforms": {str(number): move.to_arrays() for number, move in enumerate(pair_moves)},
    }


def stored(adata: AnnData, key: str = keys.ALIGNMENT) -> dict[str, Any]:
    """What `align` recorded."""
    if key not in adata.uns.get(keys.UNS, {}):
        raise InputError("The slices have not been aligned. Run stkit.tl.align first.")
    return adata.uns[keys.UNS][key]


def is_aligned(adata: AnnData, slice_key: str, spatial_key: str | None = None) -> bool:
    """Whether a stored alignment covers these slices at their present positions, by default those that it read."""
    if keys.ALIGNMENT not in adata.uns.get(keys.UNS, {}) or keys.RIGID not in adata.obsm:
        return False
    xy = _access.positions(adata, spatial_key or stored(adata)["parameters"]["spatial_key"], slice_key)
    placed, rigid = transforms(adata), np.asarray(adata.obsm[keys.RIGID])
    some = {name: own[:: 1 + len(own) // 50] for name, own in _access.slice_rows(adata, slice_key).items()}
    return all(
        name in placed and np.allclose(placed[name].rigid.apply(xy[own]), rigid[own])
        for name, own in some.items()
    )


def transforms(adata: AnnData, *, key: str = keys.ALIGNMENT) -> dict[str, Transform]:
    """Each slice's transform from its own coordinates to `obsm["spatial_aligned"]`."""
    record = stored(adata, key)
    return {
        name: Transform.from_arrays(record["transforms"][str(k)])
        for k, name in enumerate(record["slices"]["slice"])
    }


def pair_transforms(adata: AnnData, *, key: str = keys.ALIGNMENT) -> dict[tuple[str, str], Transform]:
    """The best-fit transform of each pair that was tried, whatever its verdict, from b's frame into a's."""
    record = stored(adata, key)
    links = zip(record["pairs"]["a"], record["pairs"]["b"], strict=True)
    return {link: Transform.from_arrays(record["pair_transforms"][str(k)]) for k, link in enumerate(links)}
