"""Align each specimen's series of slices."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.cluster.hierarchy import DisjointSet
from tqdm.auto import tqdm

from stkit import _access, keys
from stkit.errors import InputError
from stkit.registration import pair, series
from stkit.registration.pair import CostName, PairAlignment, Settings
from stkit.registration.transform import Transform, procrustes
from stkit.tl._align_pair import Inputs, check_landmarks, check_settings

logger = logging.getLogger(__name__)

Runner = Callable[[Iterable[partial]], Iterable[Any]]
Landmarks = dict[tuple[str, str], np.ndarray]

_PAIR_COLUMNS = ("verdict", "reason", "overlap", "objective", "converged", "evidence", "agreement")
_TRANSFORM_COLUMNS = ("mirrored", "scale", "angle")
_LANDMARK_COLUMNS = ["a", "b", "x_a", "y_a", "x_b", "y_b"]


def align(
    adata: AnnData,
    *,
    alpha: float = 0.1,
    cost: CostName | None = None,
    use_rep: str | Sequence[str] | None = None,
    overlap: float | Literal["auto"] = "auto",
    warp: bool = True,
    scale: float | Literal["auto"] = "auto",
    allow_mirror: bool = True,
    landmarks: Mapping[tuple[str, str], tuple[Any, Any]] | pd.DataFrame | None = None,
    weights: str | None = None,
    layer: str | None = None,
    slice_key: str = keys.SLICE,
    spatial_key: str = keys.SPATIAL,
    key_added: str = keys.ALIGNMENT,
    runner: Runner | None = None,
    rng: int = 0,
) -> None:
    """Align consecutive slices within each specimen, and move them into the first one's frame and units.

    A slice that matches no neighbour stays where it is, in a stack of its own. An earlier 3D stack and the plans
    of an earlier centre are removed. Options that are not listed here are those of `align_pair`.

    Parameters
    ----------
    landmarks
        A table with columns a and b, which name two consecutive slices, and x_a, y_a, x_b and y_b; or a mapping
        from such names to two k × 2 arrays. By default those of the last alignment stand; `{}` forgets them.
    key_added
        Takes the place of "alignment" in the names below, and is put before the others. `stack`, `transforms`
        and the scores read it through their `key`.
    runner
        Takes an iterable of independent, picklable tasks and yields their results in order.

    Notes
    -----
    Writes `obsp["alignment"]`, `obsp["alignment_confidence"]`, `obsm["spatial_aligned"]`, `obsm["spatial_rigid"]`,
    `obs["alignment_confidence"]`, `obs["alignment_matched"]`, `obs["stack"]` and `uns["stkit"]["alignment"]`.
    """
    settings = check_settings(alpha, cost, use_rep, overlap, warp, scale, allow_mirror, rng)
    inputs = Inputs(settings.cost, use_rep, layer, spatial_key, slice_key)
    rows, xy = _access.slice_rows(adata, slice_key), _access.positions(adata, spatial_key, slice_key)
    specimens = list(_access.specimens(adata, slice_key).values())
    links = [link for names in specimens for link in pairwise(names)]
    if not links:
        logger.warning("Nothing is aligned: no specimen has two slices in obs[%r].", slice_key)
    earlier = partial(_earlier_landmarks, adata, key_added, links, rows, xy)
    marks = earlier() if landmarks is None else _read_landmarks(landmarks)
    if stray := set(marks) - set(links):
        raise InputError(
            f"Landmarks name {stray.pop()}. Name two consecutive slices of one specimen, in order."
        )

    read = lru_cache(2)(lambda name: inputs.read(adata[_as_range(rows[name])], name, weights))
    for name in reversed(rows):
        read(name)  # refuses bad input before any solver runs
    measured, panel = _access.panels(adata)

    def task(work: Callable[..., Any], a: str, b: str, **options: Any) -> partial:
        genes = measured[np.unique(panel[np.r_[rows[a], rows[b]]])].all(axis=0)
        return partial(work, *inputs.comparable(read(a), read(b), [np.flatnonzero(genes)] * 2), **options)

    def run(tasks: Iterable[partial], total: int, title: str) -> list[Any]:
        results = (runner or partial(map, lambda work: work()))(tasks)
        return list(tqdm(results, title, total, leave=False, unit="pair", delay=0.5, disable=None))

    def place(names: list[str]) -> series.Series:
        def align_links(links: list[series.Link]) -> list[PairAlignment]:
            named = [(names[i], names[j]) for i, j in links]
            tasks = (task(pair.align, *link, settings=settings, landmarks=marks.get(link)) for link in named)
            return run(tasks, len(links), "Aligning")

        def refit_links(links: list[tuple[series.Link, Transform]]) -> list[series.Refit]:
            tasks = (
                task(pair.link, names[i], names[j], start=start, warp=settings.warp)
                for (i, j), start in links
            )
            return [(fit.transform, fit.agreement) for fit in run(tasks, len(links), "Fitting the series")]

        samples = [_sample(xy[rows[name]]) for name in names]
        free = settings.overlap is None and not any(first in names for first, _ in marks)
        return series.place(samples, align_links, refit_links if free else None)

    _write(adata, xy, rows, [(names, place(names)) for names in specimens], key_added)
    parameters = asdict(settings) | asdict(inputs) | {"weights": weights, "landmarks": len(marks)}
    parameters |= {name: parameters[name] or "auto" for name in ("overlap", "scale")}
    record = _access.record(adata)
    record[key_added]["parameters"] = parameters
    if marks:
        places = [(*link, *a, *b) for link, sides in marks.items() for a, b in zip(*sides, strict=True)]
        record[key_added]["landmarks"] = pd.DataFrame(places, columns=_LANDMARK_COLUMNS)
    if record.get("stack", {}).get("alignment", keys.ALIGNMENT) == key_added:
        adata.obsm.pop(record.pop("stack", {}).get("key", keys.SPATIAL_3D), None)
    if key_added == keys.ALIGNMENT:
        adata.obsp.pop("center", None)


def ensure_aligned(adata: AnnData, *, key: str = keys.ALIGNMENT, **options: Any) -> None:
    """Align unless the stored alignment is current. An outdated one is repeated with its options and landmarks.

    `options` are those of `align`. Apart from `slice_key` and `spatial_key`, they apply to a first alignment only.
    """
    places = {name: options[name] for name in ("slice_key", "spatial_key") if name in options}
    if is_aligned(adata, places.get("slice_key", keys.SLICE), places.get("spatial_key"), key=key):
        return
    if key in adata.uns.get(keys.UNS, {}):
        options = {name: value for name, value in parameters_of(adata, key).items() if name != "landmarks"}
    align(adata, key_added=key, **options | places)


def parameters_of(adata: AnnData, key: str = keys.ALIGNMENT) -> dict[str, Any]:
    """The stored alignment's options as plain Python values, which saving turns into numpy's."""
    given = stored(adata, key)["parameters"]
    return {name: np.asarray(value).tolist() for name, value in given.items()}


def output_key(name: str, key: str) -> str:
    """Where the alignment called `key` keeps what the default one keeps under `name`."""
    return name if key == keys.ALIGNMENT else f"{key}_{name}"


def _as_range(rows: np.ndarray) -> Any:
    """Consecutive rows as a slice, which is much faster to read from a file."""
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] + 1 == len(rows) else rows


def _read_landmarks(given: Any) -> Landmarks:
    if isinstance(given, pd.DataFrame):
        table = pd.DataFrame(
            {name: _access.lookup(given, name, "The landmarks' table") for name in _LANDMARK_COLUMNS}
        )
        given = {
            link: (marks[["x_a", "y_a"]], marks[["x_b", "y_b"]])
            for link, marks in table.groupby(["a", "b"], observed=True, dropna=False)
        }
    return {(str(a), str(b)): check_landmarks(places) for (a, b), places in given.items()}


def _earlier_landmarks(
    adata: AnnData, key: str, links: list[tuple[str, str]], rows: dict[str, np.ndarray], xy: np.ndarray
) -> Landmarks:
    """The stored landmarks of these links, carried along with any slice that has been moved or rescaled since."""
    table, rigid = adata.uns.get(keys.UNS, {}).get(key, {}).get("landmarks"), output_key(keys.RIGID, key)
    marks = {} if table is None else _read_landmarks(table)
    marks = {link: marks[link] for link in links if link in marks}
    for link, sides in marks.items() if rigid in adata.obsm else ():
        for name, places in zip(link, sides, strict=True):
            before = transforms(adata, key=key)[name].rigid.inverse().apply(adata.obsm[rigid][rows[name]])
            if not np.allclose(before, xy[rows[name]]):
                places[:] = procrustes(before, xy[rows[name]], scale=None).apply(places)
    return marks


def _confidence_entries(plan: sparse.csr_matrix, confidence: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each matched row's confidence, with that row and one of its partners."""
    matched = np.flatnonzero(plan.getnnz(axis=1))
    return confidence[matched].astype(np.float32), matched, plan.indices[plan.indptr[matched]]


Loader = Callable[[], AnnData]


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
    sureness = [(np.empty(0, np.float32), *blocks[0][1:])]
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
                in_a, in_b, moved = rows[names[i]], rows[names[j]], found.plan.tocoo()
                blocks.append((moved.data, in_a[moved.row], in_b[moved.col]))
                for plan, sure, own, other in (
                    (found.plan, found.confidence_a, in_a, in_b),
                    (found.plan.T.tocsr(), found.confidence_b, in_b, in_a),
                ):
                    values, spots, partner = _confidence_entries(plan, sure)
                    sureness.append((values, own[spots], other[partner]))
                    confidence[own] += sure
                    partners[own[spots]] += 1

    for name, entries in ((key, blocks), (f"{key}_confidence", sureness)):
        values, in_a, in_b = map(np.concatenate, zip(*entries, strict=True))
        adata.obsp[name] = sparse.csr_matrix((values, (in_a, in_b)), shape=(n, n))
    prefix = "" if key == keys.ALIGNMENT else f"{key}_"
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


def is_aligned(
    adata: AnnData, slice_key: str, spatial_key: str | None = None, *, key: str = keys.ALIGNMENT
) -> bool:
    """Whether a stored alignment covers these slices and specimens, at the positions that they have now."""
    if key not in adata.uns.get(keys.UNS, {}) or output_key(keys.RIGID, key) not in adata.obsm:
        return False
    record, placed = stored(adata, key), transforms(adata, key=key)
    xy = _access.positions(adata, spatial_key or record["parameters"]["spatial_key"], slice_key)
    rigid = np.asarray(adata.obsm[output_key(keys.RIGID, key)])
    some = {name: own[:: 1 + len(own) // 50] for name, own in _access.slice_rows(adata, slice_key).items()}
    if not all(
        name in placed and np.allclose(placed[name].rigid.apply(xy[own]), rigid[own])
        for name, own in some.items()
    ):
        return False
    linked = DisjointSet(placed)
    for a, b in zip(record["pairs"]["a"], record["pairs"]["b"], strict=True):
        linked.merge(a, b)
    specimens = _access.specimens(adata, slice_key).values()
    return all(linked.subset(names[0]) & set(some) == set(names) for names in specimens)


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
