"""Align two slices."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys, pp
from stkit.errors import InputError
from stkit.registration import pair
from stkit.registration.frame import Slice
from stkit.registration.pair import PairAlignment, Settings
from stkit.registration.plan import CostName

logger = logging.getLogger(__name__)

EXPRESSION = "X"  # in `use_rep`
LANDMARK_COLUMNS = ["a", "b", "x_a", "y_a", "x_b", "y_b"]


def align_pair(
    a: AnnData,
    b: AnnData,
    *,
    alpha: float = 0.1,
    cost: CostName | None = None,
    use_rep: str | Sequence[str] | None = None,
    overlap: float | Literal["auto"] = "auto",
    warp: bool = True,
    scale: float | Literal["auto"] = "auto",
    allow_mirror: bool = True,
    landmarks: tuple[Any, Any] | None = None,
    weights: str | tuple[Any, Any] | None = None,
    init: Any = None,
    layer: str | None = None,
    spatial_key: str = keys.SPATIAL,
    rng: int = 0,
) -> PairAlignment:
    """Find how slice `b` lies on slice `a`, from any pose, and match their spots.

    `overlap=1.0, warp=False, scale=1.0` is exactly the problem of PASTE (Zeira et al. 2022).

    Parameters
    ----------
    alpha
        Weight of geometry in the plan, from 0 (expression alone) to 1 (geometry alone).
    cost
        "kl" (the default), "gkl", or "euclidean" on log-normalised counts or on `use_rep`.
    use_rep
        What to compare instead of expression: a key of `obsm`, such as "X_image", or a column of labels in `obs`.
        Several may be listed, with "X" for expression. All inform the transform; expression, or else the first,
        gives the plan's cost.
    overlap
        The share of `a` to match, or "auto" to estimate it.
    warp
        Allow a smooth warp after the rigid fit, and let separate pieces of either slice move on their own.
    scale
        Units of `a` in one unit of `b`. With "auto", it follows from `obs["um_per_unit"]` if both slices have that,
        and is otherwise estimated.
    allow_mirror
        Allow `b` to have been mounted face down.
    landmarks
        Two k × 2 arrays: the same k places in the coordinates of `a` and of `b`.
    weights
        Positive spot weights, such as cell counts: a column of `obs`, or one array for each slice.
    init
        A plan, spots of `a` by spots of `b`, to start from instead of searching.
    """
    settings = check_settings(alpha, cost, use_rep, overlap, warp, scale, allow_mirror, rng)
    each = (weights, weights) if weights is None or isinstance(weights, str) else weights
    if len(each) != 2:
        raise InputError("`weights` must name a column of obs, or hold one array for each slice.")
    if any(len(_access.slice_rows(side)) > 1 for side in (a, b)):
        raise InputError(
            "align_pair takes two single slices. For an object that holds several, use stkit.tl.align."
        )
    slices = Inputs(settings.cost, use_rep, layer, spatial_key, keys.SLICE).read_pair(
        (a, b), ("a", "b"), each
    )
    result = pair.align(
        *slices,
        settings,
        landmarks=None if landmarks is None else check_landmarks(landmarks),
        start=None if init is None else _check_plan(init, (a.n_obs, b.n_obs)),
    )
    if result.verdict != "good":
        logger.warning("Verdict: %s. %s", result.verdict, result.reason)
    return result


def check_settings(
    alpha: float,
    cost: CostName | None,
    use_rep: str | Sequence[str] | None,
    overlap: Any,
    warp: bool,
    scale: Any,
    allow_mirror: bool,
    rng: int,
) -> Settings:
    """The options that `align_pair` and `align` share, or an error that names the wrong one."""
    if not (isinstance(alpha, Real) and 0 <= alpha <= 1):
        raise InputError(f"alpha is {alpha!r}. It must be a number from 0 to 1.")
    if overlap != "auto" and not (isinstance(overlap, Real) and 0 < float(overlap) <= 1):
        raise InputError(f"overlap is {overlap!r}. It must be 'auto', or above 0 and at most 1.")
    if scale != "auto" and not (isinstance(scale, Real) and 0 < float(scale) < np.inf):
        raise InputError(f"scale is {scale!r}. It must be 'auto' or a positive number.")
    has_expression = representations(use_rep)[0] == EXPRESSION
    cost = cost or ("kl" if has_expression else "euclidean")
    _access.lookup(dict.fromkeys(get_args(CostName)), cost, "The list of costs")
    if not has_expression and cost != "euclidean":
        raise InputError(
            f"The {cost!r} cost needs counts, not {use_rep!r}. Use cost='euclidean' or drop use_rep."
        )
    overlap, scale = (None if value == "auto" else float(value) for value in (overlap, scale))
    return Settings(float(alpha), cost, overlap, bool(warp), scale, bool(allow_mirror), rng)


def representations(use_rep: str | Sequence[str] | None) -> list[str]:
    """The names in `use_rep`, with expression first."""
    names = [use_rep] if isinstance(use_rep, str) else [] if use_rep is None else list(dict.fromkeys(use_rep))
    return sorted(names or [EXPRESSION], key=lambda name: name != EXPRESSION)


@dataclass(frozen=True)
class Inputs:
    """Where in an AnnData the solver's arrays are."""

    cost: CostName
    use_rep: str | Sequence[str] | None
    layer: str | None
    spatial_key: str
    slice_key: str

    def labels(self, *sides: AnnData) -> dict[str, pd.Index]:
        """Every label in these data, for each column of labels that `use_rep` names."""
        return {
            name: pd.Index(pd.concat([side.obs[name].astype(object) for side in sides]).dropna().unique())
            for name in representations(self.use_rep)
            if all(name in side.obs and side.obs[name].dtype.kind != "f" for side in sides)
        }

    def read(
        self, adata: AnnData, name: str, weights: Any, labels: Mapping[str, pd.Index] | None = None
    ) -> Slice:
        """One slice's checked arrays. Errors name the slice."""
        try:
            xy = _access.positions(adata, self.spatial_key, self.slice_key)
            if len(xy) < 3 or not np.ptp(xy, axis=0).any():
                raise InputError("It has under three spots, or all at one position. Leave it out.")
            first, *rest = representations(self.use_rep)
            if first == EXPRESSION:
                values, is_counts = self._expression(adata)
            else:
                values, is_counts = self._representation(adata, first, labels or {}), False
            if is_counts and not values.data.any():
                raise InputError("It has no counts. Leave it out, or check the gene filter.")
            others = tuple(self._representation(adata, other, labels or {}) for other in rest)
            return Slice(
                xy,
                values,
                is_counts,
                _access.spot_weights(adata, weights),
                _access.um_per_unit(adata),
                others,
            )
        except InputError as error:
            raise InputError(f"Cannot align slice {name!r}. {error}") from None

    def read_pair(
        self, sides: tuple[AnnData, AnnData], names: tuple[str, str], weights: tuple[Any, Any]
    ) -> tuple[Slice, Slice]:
        """Two slices' arrays, over the genes that both measured."""
        a, b = map(self.read, sides, names, weights, [self.labels(*sides)] * 2)
        if EXPRESSION not in representations(self.use_rep):
            return self.comparable(a, b, [])
        genes = np.array(pp.shared_genes(*sides))
        measured = [np.isin(own, _access.common_genes(side)) for own, side in zip(genes, sides, strict=True)]
        return self.comparable(a, b, list(genes[:, measured[0] & measured[1]]))

    def comparable(self, a: Slice, b: Slice, genes: list[np.ndarray]) -> tuple[Slice, Slice]:
        """Two slices with the same columns. `genes` holds each one's columns of the genes that both measured."""
        if EXPRESSION in representations(self.use_rep):
            if not len(genes[0]):
                raise InputError(
                    "Two neighbouring slices share no measured gene. Align them by their images or labels, "
                    "with `use_rep`."
                )
            a, b = map(_with_genes, (a, b), genes)
        if a.is_counts != b.is_counts:
            raise InputError("One slice holds counts and the other transformed values. Give counts for both.")
        if len({tuple(values.shape[1] for values in (side.values, *side.others)) for side in (a, b)}) > 1:
            raise InputError(
                f"{self.use_rep!r} has a different width in each slice. Compute it on both together."
            )
        return a, b

    def _expression(self, adata: AnnData) -> tuple[Any, bool]:
        """The values to compare, and whether they are counts. Only the Euclidean cost can do without."""
        try:
            return pp.counts(adata, layer=self.layer, slice_key=self.slice_key), True
        except InputError:
            if self.cost != "euclidean":
                raise
            return _access.matrix(adata, self.layer, self.slice_key), False

    def _representation(self, adata: AnnData, name: str, labels: Mapping[str, pd.Index]) -> Any:
        """An entry of `obsm`, or one indicator for each label. A spot without a label has none."""
        if name in adata.obsm or name not in adata.obs:
            if name == keys.IMAGE and name not in adata.obsm:
                raise InputError("It has no image features. Run stkit.pp.image_features first.")
            return _access.finite_rows(adata, name, self.slice_key)
        if name not in labels:
            raise InputError(
                f"obs[{name!r}] holds numbers, not labels. Put them in obsm, or make them categorical."
            )
        codes = labels[name].get_indexer(adata.obs[name].astype(object))
        if not len(known := np.flatnonzero(codes >= 0)):
            raise InputError(f"It has no labels in obs[{name!r}]. Label it, or leave it out.")
        shape = adata.n_obs, len(labels[name])
        return sparse.csr_matrix((np.ones(len(known), np.float32), (known, codes[known])), shape)


def check_landmarks(landmarks: Any) -> np.ndarray:
    """Landmarks as one 2 × k × 2 array."""
    sides = [np.asarray(side, dtype=float) for side in landmarks]
    if len(sides) != 2 or sides[0].shape != sides[1].shape or sides[0].shape[1:] != (2,):
        raise InputError(
            "Landmarks must be two arrays of x and y with one row for each place, in the same order."
        )
    if not np.isfinite(sides).all() or not all(len(side) and np.ptp(side, axis=0).any() for side in sides):
        raise InputError("Landmarks must be finite and mark at least two different places.")
    return np.array(sides)


def _with_genes(side: Slice, genes: np.ndarray) -> Slice:
    if np.array_equal(genes, np.arange(side.values.shape[1])):
        return side
    return replace(side, values=side.values[:, genes])


def _check_plan(init: Any, shape: tuple[int, int]) -> sparse.csr_matrix:
    plan = sparse.csr_matrix(init, dtype=np.float64, copy=True)
    plan.eliminate_zeros()
    if plan.shape != shape or not plan.nnz or not (np.isfinite(plan.data) & (plan.data > 0)).all():
        raise InputError(
            f"`init` must be a {shape[0]} × {shape[1]} plan of finite, non-negative masses, not all zero."
        )
    return plan
