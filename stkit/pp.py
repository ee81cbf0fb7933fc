"""Counts, quality filters, shared genes and normalisation."""

import re
from collections.abc import Sequence
from urllib.parse import unquote

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys
from stkit._core.rows import log_normalize
from stkit.errors import InputError

__all__ = [
    "counts",
    "filter_genes",
    "filter_spots",
    "find_counts",
    "log_normalize",
    "match_genes",
    "pieces",
    "quality",
    "shared_genes",
    "split_pieces",
]

_COUNT_LAYERS = ("counts", "count", "raw_counts", "raw", "umi")
_ID_COLUMNS = ("gene_ids", "gene_id", "ensembl_id", "ensembl", "feature_id", "accession")
_SYMBOL_COLUMNS = ("gene_symbols", "gene_symbol", "symbol", "gene_name", "gene_names", "feature_name")
_ENSEMBL = re.compile(r"^(ENS[A-Z]*G\d+)(?:\.\d+)?$")


def counts(adata: AnnData, *, layer: str | None = None, slice_key: str = keys.SLICE) -> sparse.csr_matrix:
    """Counts as float32 CSR, which may share memory with `adata`.

    Whole numbers and values proportional to them (per volume, per total, averages) pass. Logged or scaled
    values in any one slice are refused. Without `layer`, counts are sought as in `find_counts`.
    """
    if layer is None and (found := find_counts(adata)) is not adata:
        if found.var_names.equals(adata.var_names):
            adata = found
        elif found.var_names.is_unique and adata.var_names.isin(found.var_names).all():
            adata = found[:, adata.var_names]
    values = _access.matrix(adata, layer, slice_key)
    flagged = layer is None and "log1p" in adata.uns
    groups = {f" of slice {name!r}": rows for name, rows in _access.slice_rows(adata, slice_key).items()}
    everything = {"": np.arange(adata.n_obs)}
    negative = values.nnz and values.data.min() < 0
    for place, rows in ((groups if slice_key in adata.obs else {}) | everything).items():
        if negative:
            fault = "has negative values, so it was scaled" if values[rows].min() < 0 else None
        else:
            fault = _fault(values, rows, flagged)
        if fault:
            raise InputError(
                f"Expression{place} {fault}, and counts are needed. "
                "Put raw counts in X or in a layer named 'counts', or name their layer with `layer`."
            )
    return values


def find_counts(adata: AnnData) -> AnnData:
    """`adata` itself if X holds its best counts, else a new object with a counts layer or `raw` as X."""
    options = [(adata.layers[name], adata.var) for name in adata.layers if str(name).lower() in _COUNT_LAYERS]
    if adata.raw is not None:
        options.append((adata.raw.X, adata.raw.var))
    if not options:
        return adata
    rows = _spread(np.arange(adata.n_obs))

    def rank(stored: np.ndarray | None, flagged: bool = False) -> int:
        if stored is None:
            return 3
        sample = sparse.csr_matrix(stored[rows], dtype=np.float32)
        if (sample.data < 0).any() or _fault(sample, np.arange(len(rows)), flagged):
            return 2
        return int((sample.data % 1).any())

    ranks = [rank(adata.X, "log1p" in adata.uns)] + [rank(stored) for stored, _ in options]
    best = int(np.argmin(ranks))
    if best == 0 or (ranks[best] == 2 and adata.X is not None):
        return adata
    stored, var = options[best - 1]
    uns = {key: value for key, value in adata.uns.items() if key != "log1p"}
    layers = dict(adata.layers) if var is adata.var else None
    found = AnnData(stored if isinstance(stored, np.ndarray) else stored[:], uns=uns, layers=layers)
    found.obs, found.var = adata.obs.copy(), var.copy()
    found.obsm = dict(adata.obsm)
    return found


def _spread(rows: np.ndarray, most: int = 48) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int)]


def _fault(values: sparse.csr_matrix, rows: np.ndarray, flagged: bool) -> str | None:
    """Why these rows are not proportional to counts, if they show it. `flagged` is scanpy's log1p mark."""
    sample = values[_spread(rows)]
    if not (sample.data % 1).any():
        return None
    spots = [spot for spot in np.split(sample.data.astype(float), sample.indptr[1:-1]) if spot.any()]
    levels = []  # a spot's commonest values, which are its lowest counts
    for spot in spots:
        distinct, times = np.unique(spot[spot > 0].astype(np.float32), return_counts=True)
        levels.append(distinct[np.argsort(-times, kind="stable")[:6]].astype(float))
    plain = _share_of_multiples(levels)
    if plain > 0.8:
        return None
    if sample.data.max() < 25:
        sums = np.array([spot.sum() for spot in spots])
        spread = np.ptp(sums) / sums.mean() - 1e-5
        for base in (1, np.log(2), np.log(10)):
            totals = np.array([np.expm1(base * spot).sum() for spot in spots])
            same_totals = len(spots) > 4 and np.ptp(totals) / totals.mean() < min(0.02, spread / 5)
            undone = _share_of_multiples([np.expm1(base * level) for level in levels])
            if flagged or same_totals or undone > max(0.5, plain + 0.3):
                return "is log-transformed"
    for some, tolerance in ((_spread(rows, 1000), 0.5), (rows, 1e-3)):  # a glance, then every spot
        part = values[some]
        mean, square = (np.bincount(part.indices, part.data**power) / len(some) for power in (1, 2))
        variance = (square - mean**2)[mean > 0] * len(some) / max(len(some) - 1, 1)
        if len(variance) < 5 or np.median(abs(variance - 1)) > tolerance:
            return None
    return "is scaled to unit variance"


def _share_of_multiples(levels: list[np.ndarray]) -> float:
    """The share of values that are whole multiples of one step a spot, like counts times a size factor."""
    hits, tried = 0, 0
    for level in levels:
        if len(level) > 1:
            steps = np.r_[level[0] / [1, 2, 3], np.diff(np.sort(level)).min(), 1]
            ratios = level[1:] / steps[:, None]
            whole = (abs(ratios - ratios.round()) < 0.01) & (ratios > 0.5) & (ratios < 1e4)
            hits, tried = hits + whole.sum(axis=1).max(), tried + len(level) - 1
    return hits / tried if tried > 9 else 0.0


def _depth(values: sparse.csr_matrix) -> tuple[np.ndarray, np.ndarray]:
    """Counts and detected genes of each spot."""
    return np.asarray(values.sum(axis=1)).ravel(), values.count_nonzero(axis=1)


def filter_spots(
    adata: AnnData, *, min_counts: float = 1, min_genes: int = 1, layer: str | None = None
) -> AnnData:
    """A copy without the spots that have fewer than `min_counts` counts or `min_genes` detected genes."""
    totals, genes = _depth(counts(adata, layer=layer))
    keep = (totals >= min_counts) & (genes >= min_genes)
    if not keep.any():
        raise InputError(f"No spot has {min_counts} counts and {min_genes} genes. Lower those thresholds.")
    return adata[keep].to_memory(copy=True)


def filter_genes(adata: AnnData, *, min_spots: int = 1, layer: str | None = None) -> AnnData:
    """A copy without the genes detected in fewer than `min_spots` spots."""
    keep = counts(adata, layer=layer).count_nonzero(axis=0) >= min_spots
    if not keep.any():
        raise InputError(f"No gene is detected in {min_spots} spots. Lower that threshold.")
    return adata[:, keep].to_memory(copy=True)


def quality(
    adata: AnnData, *, layer: str | None = None, slice_key: str = keys.SLICE, spatial_key: str = keys.SPATIAL
) -> pd.DataFrame:
    """One row a slice: `slice`, `spots`, `median_counts`, `median_genes`, `empty_spots` and `pieces`."""
    totals, genes = _depth(counts(adata, layer=layer, slice_key=slice_key))
    piece = pieces(adata, slice_key=slice_key, spatial_key=spatial_key)
    return pd.DataFrame(
        {
            "slice": name,
            "spots": len(rows),
            "median_counts": np.median(totals[rows]),
            "median_genes": np.median(genes[rows]),
            "empty_spots": np.sum(totals[rows] == 0),
            "pieces": piece[rows].max(),
        }
        for name, rows in _access.slice_rows(adata, slice_key).items()
    )


def pieces(adata: AnnData, *, slice_key: str = keys.SLICE, spatial_key: str = keys.SPATIAL) -> np.ndarray:
    """Each spot's separate piece of tissue, numbered within its slice from 1, the largest.

    A piece has at least 20 spots and about 5% as many as the largest. Stray spots join the nearest piece.
    """
    xy, numbers = _access.positions(adata, spatial_key, slice_key), np.ones(adata.n_obs, int)
    for rows in _access.slice_rows(adata, slice_key).values():
        numbers[rows] = _pieces(xy[rows])
    return numbers


def _pieces(xy: np.ndarray) -> np.ndarray:
    from scipy.sparse.csgraph import connected_components

    from stkit._core.points import nearest

    points = np.unique(xy[np.random.default_rng(0).permutation(len(xy))[:30_000]], axis=0)
    ends = nearest(points, points, 16)[1]
    starts = np.broadcast_to(ends[:, :1], ends.shape).ravel()
    graph = sparse.csr_matrix((np.ones(ends.size), (starts, ends.ravel())))
    # Mutual neighbours adapt to the density, and a stray spot has few in common with any of its own.
    mutual = graph.minimum(graph.T)
    group = connected_components((mutual @ mutual).multiply(mutual) > 7, directed=False)[1]
    sizes = np.bincount(group)
    solid = sizes[group] >= max(20, 0.05 * sizes.max())
    if len(np.unique(group[solid])) < 2:
        return np.ones(len(xy), int)
    group = np.unique(group[solid], return_inverse=True)[1][nearest(points[solid], points)[1][:, 0]]
    # A sparse layer joins its two sides along a whole front; a few strays do not.
    member = sparse.csr_matrix((np.ones(len(group)), (np.arange(len(group)), group)))
    side = np.sqrt(np.bincount(group))
    joined = (member.T @ mutual @ member).toarray() > np.maximum(8, 0.15 * np.minimum.outer(side, side))
    piece = connected_components(joined, directed=False)[1][group][nearest(points, xy)[1][:, 0]]
    return np.argsort(np.argsort(-np.bincount(piece), kind="stable"))[piece] + 1


def split_pieces(adata: AnnData, *, slice_key: str = keys.SLICE, spatial_key: str = keys.SPATIAL) -> AnnData:
    """A copy in which each of several `pieces` of a slice A is a slice of its own: A_1, A_2 and so on."""
    piece, slices = (
        pieces(adata, slice_key=slice_key, spatial_key=spatial_key),
        _access.slice_rows(adata, slice_key),
    )
    split, codes = adata.to_memory(copy=True), np.empty(adata.n_obs, int)
    names: list[str] = []
    images = split.uns.get("spatial", {})
    for name, rows in slices.items():
        codes[rows] = len(names) + piece[rows] - 1
        suffixes = [f"_{n + 1}" for n in range(piece[rows].max())] if piece[rows].max() > 1 else [""]
        names += [name + suffix for suffix in suffixes]
        for key in [key for key in images if unquote(key) == name]:
            images.update(dict.fromkeys([key + suffix for suffix in suffixes], images.pop(key)))
    if len(set(names)) < len(names):
        raise InputError(f"Pieces would repeat a slice's name, among {names}. Rename that slice first.")
    split.obs[slice_key] = pd.Categorical.from_codes(codes, names, ordered=True)
    return split


def shared_genes(a: AnnData, b: AnnData) -> tuple[np.ndarray, np.ndarray]:
    """Column numbers in `a` and in `b` of the genes that both measure, in the order of `a`.

    Genes match by ID, then by symbol, then by symbol in any letter case, wherever the match is one to one.
    """
    in_a, in_b = match_genes([a.var, b.var], names=["the first slice", "the second slice"])
    return in_a, in_b


def match_genes(tables: Sequence[pd.DataFrame], *, names: Sequence[str]) -> list[np.ndarray]:
    """Row numbers, in each of several `var` tables, of the genes in all. `names` is for error messages."""
    if all(table.index.equals(tables[0].index) for table in tables):
        return [np.arange(len(table)) for table in tables]
    spellings = [_spellings(table) for table in tables]
    # A slice that has both IDs and symbols links those that have only one of them.
    hub = int(np.argmax([sum(map(any, spelling)) for spelling in spellings]))
    found = np.full((len(tables), len(tables[hub])), -1)
    found[hub] = np.arange(len(tables[hub]))
    for number, theirs in enumerate(spellings):
        match = found[number]
        for ours, spelling in zip(spellings[hub], theirs, strict=True):
            if (match < 0).any() and any(ours) and any(spelling):
                left = _unambiguous(ours, np.flatnonzero(match < 0))
                right = _unambiguous(spelling, np.flatnonzero(~np.isin(np.arange(len(spelling)), match)))
                match[list(left.values())] = [right.get(text, -1) for text in left]
        if not (found[: number + 1] >= 0).all(axis=0).any():
            some, others = (", ".join(map(str, tables[i].index[:3])) for i in (hub, number))
            raise InputError(
                f"No gene is shared by all slices: {names[hub]} has {some}, and {names[number]} has "
                f"{others}. Use one kind of name, or add var['gene_ids'] or var['gene_symbols']."
            )
    found = found[:, (found >= 0).all(axis=0)]
    return list(found[:, np.argsort(found[0])])


def _spellings(var: pd.DataFrame) -> list[list[str]]:
    """Each gene's ID, symbol, name and symbol in any case: the most certain first, and empty where unknown."""
    own = var.index.astype(str).tolist()
    columns = {str(name).lower(): var[name] for name in var}

    def column(options: tuple[str, ...], defaults: list[str]) -> list[str]:
        given = next((columns[name] for name in options if name in columns), None)
        if given is None:
            return defaults
        texts = given.astype("string").fillna("").tolist()
        return [text or default for text, default in zip(texts, defaults, strict=True)]

    ensembl = [name if name[:3] == "ENS" and _ENSEMBL.match(name) else "" for name in own]
    ids = [text and _ENSEMBL.sub(r"\1", text) for text in column(_ID_COLUMNS, ensembl)]
    symbols = column(
        _SYMBOL_COLUMNS, ["" if is_id else name for name, is_id in zip(own, ensembl, strict=True)]
    )
    return [ids, symbols, own, [symbol.casefold() for symbol in symbols]]


def _unambiguous(spelling: list[str], rows: np.ndarray) -> dict[str, int]:
    """The row of each spelling that only one of `rows` has."""
    found: dict[str, int] = {}
    for row in rows.tolist():
        found[spelling[row]] = -1 if spelling[row] in found else row
    return {text: row for text, row in found.items() if text and row >= 0}
