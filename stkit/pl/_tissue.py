"""Maps of tissue: slices side by side, pairs overlaid, matches, and the UMAP."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar

import holoviews as hv
import numpy as np
from anndata import AnnData
from PIL import Image
from scipy import sparse

from stkit import _access, io, keys, tl
from stkit.pl._dots import MAX_DOTS, Frame, Paint, dots, paint, square, tile
from stkit.pl._style import GREY, INK, SAFE, grid, sample, style

_OVERLAID = 150_000  # spots of a slice that an overlay draws; its pixels could show no more


def frames(adata: AnnData, basis: str) -> dict[str, Frame]:
    """Each slice's frame. Slices of one stack share theirs."""
    xy, rows = _access.positions(adata, basis), _access.slice_rows(adata)
    stacked = basis in (keys.ALIGNED, keys.RIGID) and keys.STACK in adata.obs
    roots = {name: str(adata.obs[keys.STACK].iloc[own[0]]) if stacked else name for name, own in rows.items()}
    members = _access.slice_rows(adata, keys.STACK) if stacked else rows
    units = {root: _access.um_per_unit(adata, rows[root][0]) if root in rows else np.nan for root in members}
    found = {root: Frame.around(xy[own], units[root]) for root, own in members.items()}
    # Frames of about one size get one reach. A much smaller one would be a speck, so it starts a new size.
    reaches = sorted((frame.reach for frame in found.values() if frame.to_scale), reverse=True) or [1.0]
    common = dict(
        zip(reaches, accumulate(reaches, lambda last, own: last if own > last / 2 else own), strict=True)
    )
    for root, frame in found.items():
        reach = common[frame.reach] if frame.to_scale else reaches[0]
        found[root] = replace(frame, reach=reach, factor=frame.factor * (1 if frame.to_scale else reach))
    return {name: found[root] for name, root in roots.items()}


def spatial(
    adata: AnnData,
    color: Any = None,
    *,
    slices: Sequence[str] | None = None,
    basis: str | None = None,
    highlight: np.ndarray | None = None,
    image: bool = True,
    opacity: float | None = None,
    columns: int = 4,
    size: int = 230,
    live: bool = False,
) -> hv.Layout:
    """Slices side by side, with linked zoom.

    Parameters
    ----------
    color
        A column of `obs`, a gene, or one value for each spot.
    basis
        A key of `obsm`. By default the aligned positions, if there are any.
    highlight
        True for each spot to colour. The others are faint.
    image
        Draw each slice over its tissue image, where it has one.
    live
        Zoom with the wheel, and rasterise large slices again each time. This needs a kernel or a server.
    """
    basis = basis or (keys.ALIGNED if keys.ALIGNED in adata.obsm else keys.SPATIAL)
    xy, rows, colours = _access.positions(adata, basis), _access.slice_rows(adata), paint(adata, color)
    names, placed, panels = list(rows if slices is None else slices), frames(adata, basis), []
    for number, name in enumerate(names, 1):
        own, frame = _access.lookup(rows, name, "The list of slices"), placed[name]
        under = _photograph(adata, name, basis, frame) if image else []
        last = number == min(columns, len(names))
        alpha = (0.7 if under else 1) if opacity is None else opacity
        if highlight is not None:
            faint, own = own[~highlight[own]], own[highlight[own]]
            under.append(dots(frame(xy[faint]), Paint.plain(len(faint), "not chosen", GREY), alpha=0.6))
        layer = partial(dots, frame(xy[own]), colours[own], alpha=alpha, bar=last)
        look = {"legend": colours.legend if last and color is not None else None}
        look |= {"active_tools": ["pan", "wheel_zoom"]} if live else {}
        panels.append(_zoomable(layer, under, live and len(own) > MAX_DOTS, name, frame, size, **look))
    return grid(panels, columns, linked=True)


def _zoomable(layer: Any, under: list[Any], live: bool, *where: Any, **look: Any) -> Any:
    def draw(x_range: Any = None, y_range: Any = None) -> Any:
        return square([*under, layer(window=x_range and y_range and (x_range, y_range))], *where, **look)

    return hv.DynamicMap(draw, streams=[hv.streams.RangeXY()]) if live else draw()


def _photograph(adata: AnnData, name: str, basis: str, frame: Frame) -> list[hv.RGB]:
    """A slice's tissue image, made small and moved as its spots were."""
    found = io.tissue_image(adata, name)
    if found is None or basis not in (keys.SPATIAL, keys.ALIGNED, keys.RIGID):
        return []
    full, origin = found[0], np.zeros(2)
    small = Image.fromarray(
        full if full.dtype == np.uint8 else (255 / max(full.max(), 1) * full).astype(np.uint8)
    )
    small.thumbnail((420, 420))
    pixels, scale = np.asarray(small.convert("RGBA")), found[1] * small.width / full.shape[1]
    if basis != keys.SPATIAL:
        entry = {"images": {"hires": pixels}, "scalefactors": {"tissue_hires_scalef": scale}}
        move = tl.transforms(adata)[name]
        moved = io.warp_image(
            AnnData(uns={"spatial": {"": entry}}), name, move if basis == keys.ALIGNED else move.rigid
        )
        pixels, scale, origin = moved.pixels, moved.scale, moved.origin
    (left, top), (right, bottom) = frame(origin + np.array([(0, 0), pixels.shape[1::-1]]) / scale).tolist()
    return [hv.RGB(pixels, bounds=(left, bottom, right, top), vdims=list("RGBA"))]


def maps(
    xy: np.ndarray,
    colors: Mapping[str, Any],
    *,
    um_per_unit: float = np.nan,
    columns: int = 4,
    size: int = 215,
) -> hv.Layout:
    """One set of positions, drawn once for each title and values in `colors`, each on its own scale."""
    frame = Frame.around(xy, um_per_unit)
    panels = [tile(frame(xy), values, title, frame, size) for title, values in colors.items()]
    return grid(panels, columns, linked=True)


def umap(
    adata: AnnData, color: Any = keys.DOMAIN, *, title: str | None = None, size: int = 300
) -> hv.Overlay:
    """The UMAP of the embedding, drawn in random order so that no slice hides another."""
    xy, colours, rows = (
        _access.positions(adata, keys.UMAP),
        paint(adata, color),
        sample(adata.n_obs, _OVERLAID),
    )
    frame = Frame.around(xy)
    layer = dots(frame(xy[rows]), colours[rows], bar=True, shrink=1.4)
    title = title or (f"UMAP by {color}" if isinstance(color, str) else "UMAP")
    return square([layer], title, frame, size, legend=colours.legend, shared_axes=False)


def lassoed(adata: AnnData, corners: Any) -> np.ndarray:
    """Whether each spot lies inside a polygon drawn on `umap`."""
    from matplotlib.path import Path

    xy = _access.positions(adata, keys.UMAP)
    return Path(corners).contains_points(Frame.around(xy)(xy))


class Pair:
    """Two slices that `tl.align` compared, in the first one's frame. Even "no match" has a best fit to draw."""

    STAGES: ClassVar = {"before": "As mounted", "rigid": "Turned and shifted", "after": "Aligned"}

    def __init__(self, adata: AnnData, a: str, b: str) -> None:
        moves = {f"{first} and {second}": move for (first, second), move in tl.pair_transforms(adata).items()}
        self.move = _access.lookup(moves, f"{a} and {b}", "The list of aligned pairs")
        self.adata, self.names, slices = adata, (a, b), _access.slice_rows(adata)
        self.xy, self.colors = _access.positions(adata), {a: SAFE[4], b: SAFE[5]}
        self.rows = [slices[name][np.sort(sample(len(slices[name]), _OVERLAID))] for name in self.names]
        plan = adata.obsp[keys.ALIGNMENT][slices[a]][:, slices[b]].tocsr()
        self.links = [slices[name][ends] for name, ends in zip(self.names, _some_matches(plan), strict=True)]
        self.unmatched = np.ones(adata.n_obs, bool)
        self.unmatched[slices[a]], self.unmatched[slices[b]] = (
            plan.getnnz(axis=axis) == 0 for axis in (1, 0)
        )
        self.fixed, moving = (self.xy[own] for own in self.rows)
        middle, own_middle = ((own.min(axis=0) + own.max(axis=0)) / 2 for own in (self.fixed, moving))
        self.moved = {
            "before": (moving - own_middle) * self.move.scale + middle,
            "rigid": self.move.rigid.apply(moving),
            "after": self.move.apply(moving),
        }
        everything = np.vstack([self.fixed, *self.moved.values()])
        self.frame = Frame.around(everything, _access.um_per_unit(adata, slices[a][0]))

    def overlay(
        self,
        stage: str = "after",
        color: Any = None,
        *,
        opacity: float = 0.8,
        size: int = 230,
        legend: bool = True,
    ) -> hv.Overlay:
        """The second slice, in smaller dots, over the first. `stage` is "before", "rigid" or "after"."""
        moved, title = _access.lookup(self.moved, stage, "The list of stages"), self.STAGES[stage]
        if color is None:
            under, over = (Paint(np.full(len(own), n), self.colors) for n, own in enumerate(self.rows))
        else:
            under, over = map(paint(self.adata, color).__getitem__, self.rows)
            title += (
                f", by {color.removeprefix('alignment_').replace('_', ' ')}" if isinstance(color, str) else ""
            )
        layers = [
            dots(self.frame(self.fixed), under, alpha=0.6),
            dots(
                self.frame(moved),
                over,
                alpha=opacity * (0.7 if len(moved) > MAX_DOTS else 1),
                shrink=0.7,
                bar=legend,
            ),
        ]
        return square(layers, title, self.frame, size, legend=under.legend if legend else None)

    def matches(self, *, size: int = 230) -> hv.Overlay:
        """The slices as mounted, one above and left of the other, with lines between a sample of matched spots."""
        fixed, moved = self.frame(self.fixed), self.frame(self.moved["before"])
        shift = self.frame.reach * np.array([0.5, -0.42], np.float32)
        places = np.full((self.adata.n_obs, 2), np.nan, np.float32)
        places[self.rows[0]], places[self.rows[1]] = fixed / 2 - shift, moved / 2 + shift
        layers = [
            dots(places[own], Paint(np.full(len(own), n), self.colors)) for n, own in enumerate(self.rows)
        ]
        lines = np.hstack([places[ends] for ends in self.links])
        lines = lines[np.isfinite(lines).all(axis=1)][:60]
        return square(
            [*layers, _lines(lines, 0.55)],
            "Match lines (a sample)",
            replace(self.frame, to_scale=False),
            size,
        )

    def warp(self, *, size: int = 230) -> hv.Overlay:
        """A square grid over the second slice, as the transform bends it."""
        own = self.xy[self.rows[1]]
        (left, top), (right, bottom) = own.min(axis=0), own.max(axis=0)
        lattice = np.stack(np.meshgrid(np.linspace(left, right, 45), np.linspace(top, bottom, 45)), axis=-1)
        bent = self.frame(self.move.apply(lattice))
        mesh = style(hv.Path([*bent[::4], *bent.swapaxes(0, 1)[::4]]), color=INK, line_width=0.7)
        shift = np.hypot(*(self.frame(self.moved["after"]) - self.frame(self.moved["rigid"])).T)
        shift *= 1 if self.frame.to_scale else 50 / self.frame.reach
        title = (
            f"Warp ({'µm' if self.frame.to_scale else '% of the frame'})"
            if self.move.warps
            else "No warp was applied"
        )
        return square(
            [dots(self.frame(self.moved["after"]), Paint.of(shift), bar=True, alpha=0.8), mesh],
            title,
            self.frame,
            size,
        )

    def left_out(self, *, size: int = 230, legend: bool = True) -> hv.Overlay:
        """Spots of either slice that found no partner in the other."""
        colors = {"matched": GREY} | {f"only in {name}": shade for name, shade in self.colors.items()}
        codes = np.concatenate([self.unmatched[own] * n for n, own in enumerate(self.rows, 1)])
        order = np.argsort(codes, kind="stable")[
            :: -1 if len(codes) > MAX_DOTS else 1
        ]  # a raster keeps the first
        xy = self.frame(np.vstack([self.fixed, self.moved["after"]]))
        return square(
            [dots(xy[order], Paint(codes[order], colors), shrink=1.2)],
            "Unmatched spots",
            self.frame,
            size,
            legend=colors if legend else None,
        )


def _some_matches(plan: sparse.csr_matrix, most: int = 600) -> tuple[np.ndarray, np.ndarray]:
    """Rows and columns of matches, drawn in proportion to their mass."""
    entries = plan.tocoo()
    drawn = (
        np.random.default_rng(0).choice(entries.nnz, most, p=entries.data / entries.data.sum())
        if entries.nnz
        else []
    )
    return entries.row[drawn], entries.col[drawn]


def _lines(ends: np.ndarray, alpha: float) -> hv.Segments:
    return style(hv.Segments(ends, kdims=["x", "y", "x1", "y1"]), color=INK, line_width=0.7, alpha=alpha)


def plan(
    a: AnnData,
    b: AnnData,
    matches: Any,
    *,
    color: Any = None,
    basis: str = keys.SPATIAL,
    title: str = "",
    size: int = 260,
) -> hv.Overlay:
    """Two single slices side by side, with lines for a sample of a plan such as `align_pair(a, b).plan`."""
    both = (
        [side.obs[color].astype(object) for side in (a, b)]
        if color
        else [["spots"] * side.n_obs for side in (a, b)]
    )
    colours = Paint.of(np.concatenate(both))
    sides = [
        Frame.around(xy)(xy) + np.float32([shift, 0])
        for xy, shift in zip([_access.positions(side, basis) for side in (a, b)], (-1, 1), strict=True)
    ]
    lines = np.hstack(
        [xy[ends] for xy, ends in zip(sides, _some_matches(sparse.csr_matrix(matches), 40), strict=True)]
    )
    figure = square(
        [dots(np.vstack(sides), colours), _lines(lines, 0.6)],
        title,
        Frame.around(sides[0]),
        2 * size,
        legend=color and colours.legend,
    )
    return style(figure, xlim=(-2, 2), frame_height=size, shared_axes=False)
