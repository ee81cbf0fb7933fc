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
from scipy.cluster.hierarchy import DisjointSet

from stkit import _access, keys, pp
from stkit._core.progress import progress
from stkit.errors import InputError
from stkit.registration import pair, series
from stkit.registration.constants import KEY_GAP
from stkit.registration.pair import Link, PairAlignment
from stkit.registration.plan import CostName
from stkit.registration.transform import Transform, procrustes
from stkit.tl._align_output import Landmarks, output_key, write
from stkit.tl._align_pair import LANDMARK_COLUMNS, Inputs, check_landmarks, check_settings

logger = logging.getLogger(__name__)

Runner = Callable[[Iterable[partial]], Iterable[Any]]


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
    specimens = _access.specimens(adata, slice_key).values()
    if not (links := _access.consecutive(adata, slice_key)):
        _explain_no_pairs(adata, len(rows), slice_key, spatial_key)
    earlier = partial(_earlier_landmarks, adata, key_added, links, rows, xy)
    marks = earlier() if landmarks is None else _read_landmarks(landmarks)
    if stray := set(marks) - set(links):
        raise InputError(
            f"Landmarks name {stray.pop()}. Name two consecutive slices of one specimen, in order."
        )

    labels = inputs.labels(adata)
    read = lru_cache(2)(lambda name: inputs.read(_access.subset(adata, rows[name]), name, weights, labels))
    for name in reversed(rows):
        read(name)  # refuses bad input before any solver runs
    measured, panel = _access.panels(adata)

    def task(work: Callable[..., Any], a: str, b: str, **options: Any) -> partial:
        genes = measured[np.unique(panel[np.r_[rows[a], rows[b]]])].all(axis=0)
        return partial(
            work, *inputs.comparable(read(a), read(b), [np.flatnonzero(genes)] * 2), settings, **options
        )

    def run(tasks: Iterable[partial], total: int, title: str) -> list[Any]:
        results = (runner or partial(map, lambda work: work()))(tasks)
        return list(progress(title, results, total))

    def place(names: list[str]) -> series.Series:
        def align_pairs(wanted: list[series.Ends]) -> list[PairAlignment]:
            named = [(names[i], names[j]) for i, j in wanted]
            return run(
                (task(pair.align, *ends, landmarks=marks.get(ends)) for ends in named), len(named), "Aligning"
            )

        def refit(starts: dict[series.Ends, Transform]) -> list[Link]:
            tasks = (
                task(pair.link, names[i], names[j], start=start, rigid=j - i < KEY_GAP)
                for (i, j), start in starts.items()
            )
            return run(tasks, len(starts), "Fitting the series")

        by_hand = {(k, k + 1) for k, ends in enumerate(pairwise(names)) if ends in marks}
        positions = [xy[rows[name]] for name in names]
        return series.place(positions, by_hand, align_pairs, refit if settings.overlap is None else None)

    write(adata, xy, rows, [(names, place(names)) for names in specimens], marks, key_added)
    parameters = asdict(settings) | asdict(inputs) | {"weights": weights, "landmarks": len(marks)}
    parameters |= {name: parameters[name] or "auto" for name in ("overlap", "scale")}
    if not isinstance(use_rep, str | None):
        parameters["use_rep"] = list(use_rep)
    record = _access.record(adata)
    record[key_added]["parameters"] = parameters
    if marks:
        places = [(*link, *a, *b) for link, sides in marks.items() for a, b in zip(*sides, strict=True)]
        record[key_added]["landmarks"] = pd.DataFrame(places, columns=LANDMARK_COLUMNS)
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


def _explain_no_pairs(adata: AnnData, n_slices: int, slice_key: str, spatial_key: str) -> None:
    if n_slices == 1 and (found := pp.sections(adata, spatial_key=spatial_key)) is not None:
        raise InputError(
            f"The data are one slice, but obs[{found.name!r}] marks several sections. "
            f"Name that column with `slice_key`, or join the sections with stkit.io.combine."
        )
    logger.warning("Nothing is aligned: no specimen has two slices in obs[%r].", slice_key)


def _read_landmarks(given: Any) -> Landmarks:
    if isinstance(given, pd.DataFrame):
        table = pd.DataFrame(
            {name: _access.lookup(given, name, "The landmarks' table") for name in LANDMARK_COLUMNS}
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
