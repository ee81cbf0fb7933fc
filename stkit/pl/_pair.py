"""Two slices and their matches."""

from dataclasses import replace
from typing import Any, ClassVar

import holoviews as hv
import numpy as np
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys, tl
from stkit.pl._dots import MAX_DOTS, MAX_OVERLAID, Frame, Paint, dots, paint, square
from stkit.pl._style import GREY, INK, SAFE, sample, style


class Pair:
    """Two slices that `tl.align` compared, in the first one's frame. Even "no match" has a best fit."""

    STAGES: ClassVar = {"before": "As mounted", "rigid": "Turned and shifted", "after": "Aligned"}

    def __init__(self, adata: AnnData, a: str, b: str) -> None:
        moves = {f"{first} and {second}": move for (first, second), move in tl.pair_transforms(adata).items()}
        self.move = _access.lookup(moves, f"{a} and {b}", "The list of aligned pairs")
        slices, xy = _access.slice_rows(adata), _access.positions(adata)
        drawn = [np.sort(sample(len(slices[name]), MAX_OVERLAID)) for name in (a, b)]
        self.adata, self.rows = adata, (slices[a][drawn[0]], slices[b][drawn[1]])
        self.colors = {a: SAFE[4], b: SAFE[5]}
        whole = adata.obsp[keys.ALIGNMENT][slices[a]][:, slices[b]]
        self.unmatched = [whole.getnnz(axis=1 - side)[own] == 0 for side, own in enumerate(drawn)]
        self.plan = whole[drawn[0]][:, drawn[1]]

        fixed, self.given = xy[self.rows[0]], xy[self.rows[1]]
        centred = (self.given - Frame.around(self.given).middle) * self.move.scale + Frame.around(
            fixed
        ).middle
        moved = centred, self.move.rigid.apply(self.given), self.move.apply(self.given)
        self.frame = Frame.around(np.vstack([fixed, *moved]), _access.um_per_unit(adata, slices[a][0]))
        self.fixed, self.moved = (
            self.frame(fixed),
            dict(zip(self.STAGES, map(self.frame, moved), strict=True)),
        )

    def _by_slice(self) -> list[Paint]:
        return [Paint(np.full(len(own), side), self.colors) for side, own in enumerate(self.rows)]

    def overlay(
        self,
        stage: str = "after",
        color: Any = None,
        *,
        opacity: float = 0.8,
        size: int = 230,
        key: bool = True,
    ) -> hv.Overlay:
        """The second slice, in smaller dots, over the first. `key` adds the legend or colour bar."""
        moved, title = _access.lookup(self.moved, stage, "The list of stages"), self.STAGES[stage]
        if isinstance(color, str):
            title += f", by {color.removeprefix('alignment_').replace('_', ' ')}"
        under, over = (
            self._by_slice() if color is None else map(paint(self.adata, color).__getitem__, self.rows)
        )
        opacity *= 0.7 if len(moved) > MAX_DOTS else 1  # pixels leave no gaps to see through
        layers = [dots(self.fixed, under, alpha=0.6), dots(moved, over, alpha=opacity, shrink=0.7, bar=key)]
        both = replace(under, values=np.r_[under.values, over.values])
        return square(layers, title, self.frame, size, legend=both.legend if key else None)

    def matches(self, *, size: int = 230) -> hv.Overlay:
        """The slices as mounted, set apart, with lines between a sample of matched spots."""
        shift = self.frame.reach * np.array([0.5, -0.42], np.float32)
        sides = self.fixed / 2 - shift, self.moved["before"] / 2 + shift
        layers = [*map(dots, sides, self._by_slice()), _match_lines(self.plan, *sides)]
        return square(layers, "Match lines (a sample)", replace(self.frame, to_scale=False), size)

    def warp(self, *, size: int = 230) -> hv.Overlay:
        """How far the warp moves each spot, under a square grid that it has bent."""
        axes = np.linspace(self.given.min(axis=0), self.given.max(axis=0), 45).T
        bent = self.frame(self.move.apply(np.stack(np.meshgrid(*axes), axis=-1)))
        mesh = style(hv.Path([*bent[::4], *bent.swapaxes(0, 1)[::4]]), color=INK, line_width=0.7)
        factor, unit = (1, "µm") if self.frame.to_scale else (50 / self.frame.reach, "% of the frame")
        shift = Paint.of(factor * np.hypot(*(self.moved["after"] - self.moved["rigid"]).T))
        title = f"Warp ({unit})" if self.move.warps else "No warp was applied"
        return square([dots(self.moved["after"], shift, bar=True, alpha=0.8), mesh], title, self.frame, size)

    def left_out(self, *, size: int = 230, key: bool = True) -> hv.Element:
        """Spots of either slice that found no partner in the other."""
        colors = {"matched": GREY} | {f"only in {name}": shade for name, shade in self.colors.items()}
        codes = np.concatenate([unmatched * side for side, unmatched in enumerate(self.unmatched, 1)])
        # Unmatched spots go on top, which is last among dots and first in a raster.
        order = np.argsort(-codes if len(codes) > MAX_DOTS else codes, kind="stable")
        layer = dots(
            np.vstack([self.fixed, self.moved["after"]])[order], Paint(codes[order], colors), shrink=1.2
        )
        return square([layer], "Unmatched spots", self.frame, size, legend=colors if key else None)


def _match_lines(plan: Any, starts: np.ndarray, ends: np.ndarray) -> hv.Segments:
    """Lines for a few matches, drawn in proportion to their mass."""
    entries, lines = sparse.coo_matrix(plan), np.empty((0, 4))
    if entries.nnz:
        drawn = np.random.default_rng(0).choice(entries.nnz, 45, p=entries.data / entries.data.sum())
        lines = np.hstack([starts[entries.row[drawn]], ends[entries.col[drawn]]])
    return style(hv.Segments(lines, ["x", "y", "x1", "y1"]), color=INK, line_width=0.7, alpha=0.6)


def plan(
    a: AnnData,
    b: AnnData,
    matches: Any,
    *,
    color: str | None = None,
    basis: str = keys.SPATIAL,
    title: str = "",
) -> hv.Overlay:
    """Two single slices side by side, with lines for a sample of a plan such as `align_pair(a, b).plan`."""
    values = [_access.lookup(side.obs, color, "obs") if color else ["spots"] * side.n_obs for side in (a, b)]
    colours = Paint.of(np.concatenate(values))
    left, right = (Frame.around(xy)(xy) for xy in (_access.positions(side, basis) for side in (a, b)))
    left[:, 0], right[:, 0] = left[:, 0] - 1, right[:, 0] + 1
    layers = [dots(np.vstack([left, right]), colours), _match_lines(matches, left, right)]
    figure = square(layers, title, Frame.around(left), 260, legend=colours.legend if color else None)
    return style(figure, xlim=(-2, 2), frame_width=520, shared_axes=False)
