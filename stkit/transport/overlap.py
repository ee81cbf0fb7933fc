"""Which spots of two registered slices have a counterpart, and how sure each match is."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from stkit.transport import points
from stkit.transport.costs import Cost
from stkit.transport.rows import row_sums, scale_rows
from stkit.transport.features import Sites
from stkit.transport.field import Comparison, Field
from stkit.transport.geometry import gaps
from stkit.transport.transform import Transform

O=dict(reach=.9,out=4.,ctx=.3,sig=.6,sk=4,beta=0.,cs=1.,ck=1.)


@dataclass(frozen=True)
class Context:
    """Each spot's neighbourhood expression, in units where the slices typically differ by 1."""

    a: np.ndarray
    b: np.ndarray
    steep_a: np.ndarray  # squared change over one kernel width
    steep_b: np.ndarray

    @classmethod
    def of(cls, sites: list[Sites], xy: tuple[np.ndarray, np.ndarray], transform: Transform, width: float) -> "Context":
        widths = width, width / transform.scale
        fields = [Field(side, side_width) for side, side_width in zip(sites, widths, strict=True)]
        comparison = Comparison.of(fields[0], transform.apply(sites[1].xy), fields[1].at(sites[1].xy)[0])
        metric = comparison.metric() / np.float32(np.sqrt(comparison.own.shape[1]))
        values, steepness = [], []
        for field, places, side_width, (mean, scale) in zip(fields, xy, widths, comparison.standards, strict=True):
            features, slopes, _ = field.at(places)
            values.append((features - mean) * scale @ metric)
            steepness.append((((slopes * scale).reshape(-1, len(metric)) @ metric) ** 2).reshape(len(places), -1).sum(axis=1) * side_width**2)
        return cls(*values, *steepness)

    def added_to(self, cost: Cost) -> Cost:
        """`cost` plus a share of the squared distance between contexts."""
        weight = O['ctx']
        return replace(
            cost,
            row=cost.row + weight * (self.a**2).sum(axis=1),
            column=cost.column + weight * (self.b**2).sum(axis=1),
            thin_left=np.hstack([cost.thin_left, 2 * weight * self.a], dtype=np.float32),
            thin_right=np.hstack([cost.thin_right, self.b], dtype=np.float32),
        )

    def confidence(self, plan: sparse.csr_matrix) -> list[np.ndarray]:
        """From 0 to 1 for the spots of each slice: high where partners agree and a small error would not matter."""
        entries = plan.tocoo()
        doubt = gaps(self.a, self.b, entries.row, entries.col) + O['cs']*(self.steep_a[entries.row] + self.steep_b[entries.col])
        unrelated = self.a.var(axis=0).sum() + self.b.var(axis=0).sum() + 1e-12
        sureness = entries.data * np.exp(-O['ck'] * doubt / unrelated)
        return [
            np.bincount(ends, sureness, count) / np.maximum(np.bincount(ends, entries.data, count), 1e-300)
            for ends, count in zip((entries.row, entries.col), plan.shape, strict=True)
        ]


def soft_plan(a: np.ndarray, b: np.ndarray, weights: tuple[np.ndarray, np.ndarray], context: Context) -> sparse.csr_matrix:
    """A blurred plan between the spots that have a counterpart; its marginals define the overlap.

    A spot has one if the other slice lies under it and, somewhere nearby, looks alike. Matched spots of `a` send
    their whole weight. Those of `b` take what lies over them, so the slices may differ in density.
    """
    pitch_a, pitch_b = points.pitch(a), points.pitch(b)
    pitch = max(pitch_a, pitch_b)
    regularity = min(1, max(points.spacing(a) / pitch_a, points.spacing(b) / pitch_b))
    links = []
    for source, other, other_pitch in ((a, b, pitch_b), (b, a, pitch_a)):
        distances, found = points.nearest(other, source, 6)
        near = distances[:, 0] <= O['reach'] * pitch / regularity
        links.append((np.repeat(np.flatnonzero(near), found.shape[1]), found[near].ravel()))
    rows, columns = np.concatenate([links[0][0], links[1][1]]), np.concatenate([links[0][1], links[1][0]])
    misfits = gaps(context.a, context.b, rows, columns)
    limit = O['out'] * max(np.median(misfits), 0.5) if len(rows) else 0
    has_a, has_b = np.zeros(len(a), dtype=bool), np.zeros(len(b), dtype=bool)
    split = len(links[0][0])
    has_a[rows[:split][misfits[:split] <= limit]] = True
    has_b[columns[split:][misfits[split:] <= limit]] = True
    kept = has_a[rows] & has_b[columns]
    rows, columns = rows[kept], columns[kept]
    closeness = np.exp(-gaps(a, b, rows, columns) / (2 * (O['sig'] * pitch / regularity) ** 2)-O['beta']*misfits[kept]) + 1e-4
    plan = sparse.csr_matrix((closeness, (rows, columns)), (len(a), len(b)))
    for _ in range(O['sk']):
        plan.data *= (weights[1] / np.maximum(np.bincount(plan.indices, plan.data, len(b)), 1e-300))[plan.indices]
        plan = scale_rows(plan, weights[0] / np.maximum(row_sums(plan), 1e-300))
    return plan
