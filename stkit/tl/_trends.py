"""Genes that vary with a number, such as a distance or a slice's height."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys
from stkit._core import points
from stkit.errors import InputError
from stkit.metrics.differential import adjust
from stkit.metrics.trends import Block, trend_test
from stkit.tl._groups import as_list, gene_columns, groups_of, label_sums
from stkit.tl._testable import testable

_TILES = 256  # of a slice, in which spots are pooled
_ALL_TILES = 2048  # fewer in each slice of a long series
_DEGREE = 8  # of a trend, as a polynomial of the number's quantile
_STEPS = 60  # of a curve
_LEAST_SPOTS = 10  # in which a gene is detected


def trends(
    adata: AnnData,
    key: str = "distance",
    *,
    layer: str | None = None,
    slice_key: str = keys.SLICE,
    spatial_key: str = keys.SPATIAL,
) -> pd.DataFrame:
    """Test each gene for a smooth trend, of any shape, along the number `obs[key]`; "z" is the slices' height.

    Spots are pooled in tiles, and each slice has its own baseline. The test allows for each gene's own
    smooth spatial pattern, which a specimen's slices may share. A number that is constant within slices is
    tested between the slices of each specimen. Spots without a number are left out.

    Returns
    -------
    One row for each `gene`, strongest first: where its curve has its `peak`, the `log2_fold_change` from
    the curve's bottom to its top, the F `score`, `p_value` and `p_adjusted`. A gene in under ten spots is
    not tested.
    """
    counts, depths, numbers = _expression(adata, key, layer, slice_key)
    usable, (measured, panel) = np.isfinite(numbers) & (depths > 0), _access.panels(adata)
    kept = {name: rows[usable[rows]] for name, rows in _access.slice_rows(adata, slice_key).items()}
    specimens = [
        [kept[name] for name in names if len(kept[name])]
        for names in _access.specimens(adata, slice_key).values()
    ]
    if any(np.ptp(numbers[rows]) for slices in specimens for rows in slices):
        xy = _access.positions(adata, spatial_key, slice_key)
        n_tiles = np.clip(_ALL_TILES // len(kept), 32, _TILES)
        layouts, degree = [layout for slices in specimens for layout in _tiles(slices, xy, n_tiles)], _DEGREE
    else:
        heights = np.asarray(adata.obs.get(keys.SLICE_Z, np.zeros(adata.n_obs)), float)
        layouts = [_series(slices, heights) for slices in specimens if slices]
        degree = np.clip(max(map(len, specimens)) // 3, 1, _DEGREE)
    layouts = [layout for layout in layouts if layout[1].max() > 0 and np.ptp(numbers[layout[0]])]
    if not layouts:
        raise InputError(f"obs[{key!r}] does not vary within any specimen. Use compare_conditions.")

    quantiles = pd.Series(np.where(usable, numbers, np.nan)).rank(pct=True).to_numpy()
    typical_depth = depths[usable].sum() / sum(tile.max() + 1 for _, tile, _, _ in layouts)
    blocks = []
    for rows, tile, positions, siblings in layouts:
        mean, pooled_depths = points.averager(tile, depths[rows]), np.bincount(tile, depths[rows])
        rates = label_sums(counts, rows, tile) / pooled_depths[:, None]
        basis = mean @ np.polynomial.legendre.legvander(2 * quantiles[rows] - 1, degree)[:, 1:]
        genes = measured[np.unique(panel[rows])].all(axis=0)
        blocks.append(Block(rates, pooled_depths / typical_depth, basis, mean @ positions, genes, siblings))
    scores, p_values = trend_test(blocks)
    p_values[counts.count_nonzero(axis=0) < _LEAST_SPOTS] = np.nan

    curves = _curves(counts, depths, numbers, np.flatnonzero(usable), measured, panel)
    table = pd.DataFrame(
        {
            "gene": adata.var_names,
            "peak": curves.fillna(-1).idxmax().where(curves.max() > 0),
            "log2_fold_change": np.log2((curves.max() + 0.01) / (curves.min() + 0.01)),
            "score": np.where(np.isnan(p_values), np.nan, scores),
            "p_value": p_values,
            "p_adjusted": adjust(p_values),
        }
    )
    return table.sort_values(["p_value", "score"], ascending=[True, False], ignore_index=True)


def trend_curves(
    adata: AnnData,
    key: str = "distance",
    *,
    genes: str | Sequence[str],
    by: str | None = None,
    layer: str | None = None,
    slice_key: str = keys.SLICE,
) -> pd.DataFrame:
    """The smoothed counts per 10,000 of `genes` along `obs[key]`, over all spots or in each group of `obs[by]`.

    Returns
    -------
    One row for each point of a curve: `gene`, the columns named by `by` and `key`, and `expression`.
    """
    counts, depths, numbers = _expression(adata, key, layer, slice_key)
    names, (measured, panel) = list(dict.fromkeys(as_list(genes))), _access.panels(adata)
    columns = gene_columns(adata.var_names, names)
    counts, measured, usable = counts[:, columns], measured[:, columns], np.isfinite(numbers) & (depths > 0)
    groups = np.zeros(adata.n_obs) if by is None else groups_of(adata, by)

    tables = []
    for group, rows in pd.Series(np.flatnonzero(usable)).groupby(groups[usable], observed=True):
        curves = _curves(counts, depths, numbers, rows.to_numpy(), measured, panel).set_axis(names, axis=1)
        table = (
            curves.rename_axis(index=key, columns="gene").unstack().dropna().reset_index(name="expression")
        )
        tables.append(table if by in (None, key) else table.assign(**{str(by): group}))
    return pd.concat(tables, ignore_index=True)


def _expression(
    adata: AnnData, key: str, layer: str | None, slice_key: str
) -> tuple[sparse.csr_matrix, np.ndarray, np.ndarray]:
    """Counts, each spot's depth in units of 10,000, and its number."""
    column = _access.lookup(adata.obs, keys.SLICE_Z if key == "z" and key not in adata.obs else key, "obs")
    if not pd.api.types.is_numeric_dtype(column) or column.nunique() < 2:
        raise InputError(f"obs[{column.name!r}] must hold numbers that vary. For groups, use markers.")
    counts, factors = testable(adata, layer, slice_key)
    depths = np.divide(1, factors, out=np.zeros(adata.n_obs), where=factors > 0)
    return counts, depths, column.to_numpy(float, na_value=np.nan)


# A block's rows, the tile and the position of each, and the number of its siblings.
Layout = tuple[np.ndarray, np.ndarray, np.ndarray, int]


def _tiles(slices: list[np.ndarray], xy: np.ndarray, n_tiles: int) -> Iterator[Layout]:
    """Each of a specimen's slices as a block of compact tiles. A pattern may be as large as the slice."""
    for rows in slices:
        radius = np.sqrt(xy[rows].var(axis=0).sum()) or 1.0
        yield rows, points.group(xy[rows], n_tiles), xy[rows] / radius, len(slices)


def _series(slices: list[np.ndarray], heights: np.ndarray) -> Layout:
    """A specimen as a block with a tile for each slice. A pattern longer than their spacing is a trend."""
    rows, tile = np.concatenate(slices), np.repeat(np.arange(len(slices)), list(map(len, slices)))
    z = heights[rows] if np.ptp(heights[rows]) > 0 else tile
    return rows, tile, 2 * (len(slices) - 1) * z[:, None] / (np.ptp(z) or 1), 1


def _curves(
    counts: sparse.csr_matrix,
    depths: np.ndarray,
    numbers: np.ndarray,
    rows: np.ndarray,
    measured: np.ndarray,
    panel: np.ndarray,
) -> pd.DataFrame:
    """Counts over depth, as steps × genes: in steps of equally many spots, each blended with its neighbours."""
    levels, step = np.unique(numbers[rows], return_inverse=True)
    blend = np.eye(min(len(levels), _STEPS))
    if len(levels) > _STEPS:
        edges = np.quantile(numbers[rows], np.arange(1, _STEPS) / _STEPS)
        step = np.unique(np.searchsorted(edges, numbers[rows]), return_inverse=True)[1]
        order = np.arange(step.max() + 1)
        blend = np.exp(-((order[:, None] - order) ** 2) / 4)
        levels = blend @ np.bincount(step, numbers[rows]) / (blend @ np.bincount(step))
    by_panel = sparse.csr_matrix((depths[rows], (step, panel[rows])), (len(levels), len(measured)))
    exposure = by_panel @ measured
    with np.errstate(invalid="ignore", divide="ignore"):
        smooth = blend @ label_sums(counts, rows, step) / (blend @ exposure)
    return pd.DataFrame(np.where(exposure > 0, smooth, np.nan), levels)
