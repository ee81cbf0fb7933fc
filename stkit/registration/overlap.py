"""Which spots of two registered slices have a counterpart, and how sure each match is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from stkit._core import points
from stkit._core.rows import row_shares, scale_rows
from stkit.registration import constants as const
from stkit.registration.features import Sites, kernel_width
from stkit.registration.field import Comparison, Field, robust_weights, smoothing
from stkit.registration.transform import Transform
from stkit.transport.costs import Cost
from stkit.transport.geometry import gaps


@dataclass(frozen=True)
class Context:
    """Each spot's neighbourhood expression, in units where the slices typically differ by 1."""

    a: np.ndarray
    b: np.ndarray
    rough_a: np.ndarray  # variance of the context around each spot
    rough_b: np.ndarray

    @classmethod
    def of(cls, sites: Sequence[Sites], xy: tuple[np.ndarray, np.ndarray], transform: Transform) -> "Context":
        width = smoothing(sites[0], sites[1], transform.scale)
        widths = width, width / transform.scale
        fields = [Field(side, side_width) for side, side_width in zip(sites, widths, strict=True)]
        (under, cover), own = fields[0].at(transform.apply(sites[1].xy)), fields[1].at(sites[1].xy)[0]
        trust: np.ndarray | float = 1.0
        for _ in range(const.STEPS + 1):  # a lesion in one slice must not pass for usual disagreement
            comparison = Comparison.of(under, own, cover * trust, floor=const.LEAST_EMPHASIS)
            trust = robust_weights(comparison.residuals(under, own)) ** const.DISTRUST
        values, roughness, per_direction = [], [], np.float32(own.shape[1] ** (-1 / 2))
        for side, field in enumerate(fields):
            values.append(per_direction * comparison.project(side, field.at(xy[side])[0]))
            at_sites = per_direction * comparison.project(side, field.at(sites[side].xy)[0])
            moments = Sites(sites[side].xy, np.column_stack([at_sites, (at_sites**2).sum(axis=1)]))
            around = Field(moments, 2 * widths[side]).at(xy[side])[0]
            roughness.append(np.maximum(around[:, -1] - (around[:, :-1] ** 2).sum(axis=1), 0))
        return cls(*values, *roughness)

    @property
    def unrelated(self) -> float:
        """Squared distance between the contexts of two spots picked at random."""
        return float(self.a.var(axis=0).sum() + self.b.var(axis=0).sum() + 1e-12)

    def added_to(self, cost: Cost, xy_a: np.ndarray, moved_b: np.ndarray) -> Cost:
        """`cost` plus squared distances between contexts and between registered positions."""
        per_length = np.sqrt(const.POSITION_WEIGHT) / max(points.pitch(xy_a), points.pitch(moved_b))
        a, b = (
            np.hstack([np.sqrt(const.CONTEXT_WEIGHT) * own, per_length * xy])
            for own, xy in ((self.a, xy_a), (self.b, moved_b))
        )
        return replace(
            cost,
            row=cost.row + (a**2).sum(axis=1),
            column=cost.column + (b**2).sum(axis=1),
            thin_left=np.hstack([cost.thin_left, 2 * a]),
            thin_right=np.hstack([cost.thin_right, b]),
        )

    def confidence(self, plan: sparse.csr_matrix) -> list[np.ndarray]:
        """From 0 to 1 for the spots of each slice: high where partners agree and a small error would not matter."""
        entries = plan.tocoo()
        rough = self.rough_a[entries.row] + self.rough_b[entries.col]
        doubt = gaps(self.a, self.b, entries.row, entries.col) / 2 + 2 * rough
        sureness = entries.data * np.exp(-doubt / self.unrelated)
        return [
            np.bincount(ends, sureness, count) / np.maximum(np.bincount(ends, entries.data, count), 1e-300)
            for ends, count in zip((entries.row, entries.col), plan.shape, strict=True)
        ]


def soft_plan(
    a: np.ndarray, b: np.ndarray, weights: tuple[np.ndarray, np.ndarray], context: Context
) -> sparse.csr_matrix:
    """A blurred plan between the spots that have a counterpart; its marginals define the overlap.

    A spot has one if the other slice lies under it and, somewhere nearby, looks alike. Matched spots of `a` send
    their whole weight. Those of `b` take what lies over them, so the slices may differ in density.
    """
    width = max(kernel_width(points.pitch(xy), points.is_grid(xy)) for xy in (a, b))
    links = []
    for source, other in ((a, b), (b, a)):
        distances, found = points.nearest(other, source, const.NEIGHBOURS)
        near = distances[:, 0] <= const.REACH * width
        links.append((np.repeat(np.flatnonzero(near), found.shape[1]), found[near].ravel()))
    rows, columns = np.concatenate([links[0][0], links[1][1]]), np.concatenate([links[0][1], links[1][0]])
    misfits = gaps(context.a, context.b, rows, columns)
    usual = np.median(misfits) if len(rows) else 0
    is_alike = misfits <= max(const.OUTLIER * usual, const.SLIGHT * context.unrelated)
    from_a = np.arange(len(rows)) < len(links[0][0])
    has_a, has_b = np.zeros(len(a), dtype=bool), np.zeros(len(b), dtype=bool)
    has_a[rows[is_alike & from_a]] = has_b[columns[is_alike & ~from_a]] = True
    kept = has_a[rows] & has_b[columns]
    rows, columns = rows[kept], columns[kept]
    closeness = np.exp(-gaps(a, b, rows, columns) / (2 * (const.BLUR * width) ** 2))
    plan = sparse.csr_matrix((closeness + 1e-30, (rows, columns)), (len(a), len(b)))
    for _ in range(const.STEPS):  # Sinkhorn's scaling evens out what the spots of b take
        plan = scale_rows(row_shares(plan), weights[0])
        plan.data *= (weights[1] / (np.bincount(plan.indices, plan.data, len(b)) + 1e-300))[plan.indices]
    plan = row_shares(plan)
    plan.data += 1e-5  # every spot with a counterpart keeps a partner
    return scale_rows(row_shares(plan), weights[0])
