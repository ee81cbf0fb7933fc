"""Two slices and their matches."""

from dataclasses import replace
from typing import Any, ClassVar

import holoviews as hv
import numpy as np
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys, tl
from stkit.pl._colors import INK, SAMPLES, Paint, paint
from stkit.pl._dots import MAX_DOTS, Frame, Spots, square
from stkit.pl._style import labels, style
from stkit.pl._tissue import tissue_raster


class Pair:
    """Two slices that `tl.align` compared, in the first one's frame. Even "no match" has a best fit."""

    STAGES: ClassVar = {"before": "As mounted", "rigid": "Turned and shifted", "after": "Aligned"}

    def __init__(self, adata: AnnData, a: str, b: str, *, slice_key: str = keys.SLICE) -> None:
        moves = {f"{first} and {second}": move for (first, second), move in tl.pair_transforms(adata).items()}
        self.move = _access.lookup(moves, f"{a} and {b}", "The list of aligned pairs")
        slices, xy = _access.slice_rows(adata, slice_key), _access.positions(adata)
        self.adata, self.rows, self.colors = adata, (slices[a], slices[b]), {a: SAMPLES[0], b: SAMPLES[1]}
        self.plan = adata.obsp[keys.ALIGNMENT][slices[a]][:, slices[b]]
        self.unmatched = [self.plan.getnnz(axis=1 - side) == 0 for side in (0, 1)]

        self.given = fixed, given = xy[slices[a]], xy[slices[b]]
        self.own_frames = [Frame.around(xy[own], _access.um_per_unit(adata, own[0])) for own in self.rows]
        centred = (given - self.own_frames[1].middle) * self.move.scale + self.own_frames[0].middle
        moved = centred, self.move.rigid.apply(given), self.move.apply(given)
        self.frame = Frame.around(np.vstack([fixed, *moved]), _access.um_per_unit(adata, slices[a][0]))
        self.fixed = self.frame(fixed)
        self.moved = dict(zip(self.STAGES, map(self.frame, moved), strict=True))

    def _paints(self, color: Any) -> list[Paint]:
        if color is None:
            return [Paint.coded(np.full(len(own), side), self.colors) for side, own in enumerate(self.rows)]
        whole = paint(self.adata, color)
        sides = [whole[own] for own in self.rows]
        if not (isinstance(color, str) and color == keys.CONFIDENCE):
            return sides
        if (stored := self.adata.obsp.get(keys.CONFIDENCE)) is None:  # format 1 has only the mean over pairs
            values = [side.values * ~unmatched for side, unmatched in zip(sides, self.unmatched, strict=True)]
        else:
            values = [stored[own][:, other].sum(axis=1) for own, other in (self.rows, self.rows[::-1])]
        return [Paint(np.asarray(own, np.float32).ravel(), title="confidence") for own in values]

    def overlay(
        self,
        stage: str = "after",
        color: Any = None,
        *,
        opacity: float = 0.8,
        size: int = 230,
        key: bool = True,
    ) -> hv.Overlay:
        """The second slice, in smaller dots, over the first. `key` adds the legend or colour bar.

        The confidence is that of this pair's matches.
        """
        moved, title = _access.lookup(self.moved, stage, "The list of stages"), self.STAGES[stage]
        if isinstance(color, str):
            title += f", by {color.removeprefix('alignment_').replace('_', ' ')}"
        under, over = self._paints(color)
        opacity *= 0.7 if len(moved) > MAX_DOTS else 1  # pixels leave no gaps to see through
        layers = [
            Spots(self.fixed, self.frame, size).layer(under, alpha=0.7),
            Spots(moved, self.frame, size, 0.7).layer(over, alpha=opacity),
        ]
        both = replace(under, values=np.r_[under.values, over.values])
        return square(layers, title, self.frame, size, key=both.key if key else None)

    def mounted(self, side: int, color: Any = None, *, marks: Any = (), size: int = 230) -> hv.Overlay:
        """Slice 0 or 1 alone as it was mounted, over its image. `marks`, in its own coordinates, are numbered."""
        name, frame, colours = list(self.colors)[side], self.own_frames[side], self._paints(color)[side]
        image = tissue_raster(self.adata, name, frame.invert)
        layers: list[Any] = [frame.image(image, 2 * size)] if image else []
        spots = Spots(frame(self.given[side]), frame, size)
        layers.append(spots.layer(colours, alpha=0.6 if image else 1))
        at = frame(np.reshape(marks, (-1, 2)))
        layers.append(style(hv.Points(at), color="white", line_color=INK, size=17))
        layers.append(labels((x, y, number) for number, (x, y) in enumerate(at, 1)))
        key = None if color is None else colours.key
        return square(layers, name, frame, size, key=key, shared_axes=False)

    def position(self, side: int, x: float, y: float) -> np.ndarray:
        """The slice's own coordinates of a point on `mounted`."""
        return self.own_frames[side].invert([x, y])

    def matches(self, *, size: int = 230) -> hv.Overlay:
        """The slices as mounted, set apart, with lines between a sample of matched spots."""
        shift = self.frame.reach * np.array([0.5, -0.42], np.float32)
        sides = self.fixed / 2 - shift, self.moved["before"] / 2 + shift
        colours = Paint.coded(np.repeat([0, 1], list(map(len, sides))), self.colors)
        layers = [Spots(np.vstack(sides), self.frame, size).layer(colours), _match_lines(self.plan, *sides)]
        return square(layers, "Match lines (a sample)", self.frame, size, scale_bar=False)

    def warp(self, *, size: int = 230) -> hv.Overlay:
        """How far the warp moves each spot, under a square grid that it has bent."""
        axes = np.linspace(self.given[1].min(axis=0), self.given[1].max(axis=0), 45).T
        bent = self.frame(self.move.apply(np.stack(np.meshgrid(*axes), axis=-1)))
        lines = np.insert([*bent[::4], *bent.swapaxes(0, 1)[::4]], 0, np.nan, axis=1)  # NaN lifts the pen
        mesh = style(hv.Curve(lines.reshape(-1, 2)), color=INK, line_width=0.7)
        factor, unit = (1, "µm") if self.frame.to_scale else (50 / self.frame.reach, "% of the frame")
        shift = Paint.of(factor * np.hypot(*(self.moved["after"] - self.moved["rigid"]).T))
        title, key = (f"Warp ({unit})", shift.key) if self.move.warped else ("No warp was applied", None)
        layer = Spots(self.moved["after"], self.frame, size).layer(shift, alpha=0.8)
        return square([layer, mesh], title, self.frame, size, key=key)

    def left_out(self, *, size: int = 230) -> hv.Element:
        """Spots of either slice that found no partner in the other."""
        colors = {f"only in {name}": shade for name, shade in self.colors.items()}
        places = np.concatenate([np.where(own, side, np.nan) for side, own in enumerate(self.unmatched)])
        colours = replace(Paint.coded(places, colors), missing="matched")
        layer = Spots(np.vstack([self.fixed, self.moved["after"]]), self.frame, size, 1.3).layer(colours)
        return square([layer], "Unmatched spots", self.frame, size, key=colours.key)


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
    colours = Paint.of(np.concatenate(values), title=color or "")
    left, right = (Frame.around(xy)(xy) for xy in (_access.positions(side, basis) for side in (a, b)))
    left[:, 0], right[:, 0] = left[:, 0] - 1, right[:, 0] + 1
    frame = Frame(np.zeros(2), 1, 2, to_scale=False)
    layers = [Spots(np.vstack([left, right]), frame, 520).layer(colours), _match_lines(matches, left, right)]
    figure = square(layers, title, frame, 520, key=colours.key if color else None, shared_axes=False)
    return style(figure, ylim=(-1, 1), frame_height=260)
