"""Tell apart sections that share one table of spots."""

import re
from collections.abc import Container
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys
from stkit.errors import InputError

_SLICE_COLUMNS = ("library_id", "slice_id", "section", "sample", "sample_id", "batch")
# Headings only decide where the positions cannot.
_ORIGIN = re.compile(
    r"(?i)(^|[\W_])(orig.?ident|sample|section|slice|slide|library|bregma|animal|embryo|donor|patient)"
    r".?(id|name|label|index|n[ou]\w*)?$"
)
LABEL = re.compile(
    r"(?i)label|annot|truth|layer|domain|type|class|clust|leiden|louvain|region|niche|fov|field|tile"
)
_PLANE = re.compile(r"(?i)plane|^z.?(index|level)")  # focal planes of one section
_WINDOW = 10_000
_EXPECTED = 15  # pairs in one group by chance, of which under a fifth turn up once in 25,000 tries


def sections(adata: AnnData, *, spatial_key: str = keys.SPATIAL) -> pd.Series | None:
    """Each spot's section, if `adata` holds several, as a categorical named after the columns that say so.

    `slice`, or else `library_id`, `slice_id`, `section`, `sample`, `sample_id` or `batch`, is taken at its word.
    Any other column, a third coordinate, or the barcodes' prefix or suffix marks sections if its groups lie
    on top of each other. Spots that do so for no clear reason raise an `InputError`.
    """
    xy = _access.finite_rows(adata, spatial_key)
    key = section_key(adata.obs, xy)
    return None if key is None else section_labels(adata.obs, xy, key)


def section_key(obs: pd.DataFrame, xy: np.ndarray, likely: Container[str] = ()) -> str | None:
    """The columns that tell sections apart, joined by commas. Those in `likely` need only overlap."""
    if keys.SLICE in obs:
        return keys.SLICE if obs[keys.SLICE].nunique() > 1 else None
    columns = [name for name in _SLICE_COLUMNS if name in obs and obs[name].nunique() > 1][:1]
    placed = np.isfinite(xy[:, :2]).all(axis=1)
    planes = [name for name in obs if _PLANE.search(str(name)) and obs[name].nunique() < 50][:1]
    if not planes and all(re.search(r"_z\d+$", str(name)) for name in obs.index[:: 1 + len(obs) // 20]):
        planes = ["barcode_suffix"]  # as seqFISH names its cells
    while True:
        codes = np.zeros(len(xy), int)
        for name in planes + columns:
            codes = pd.factorize(codes * (len(xy) + 1) + pd.factorize(_column(obs, xy, name))[0])[0]
        groups = (np.flatnonzero((codes == code) & placed) for code in pd.unique(codes))
        found = (_superimposed(obs, xy, rows, likely) for rows in groups if len(rows) > 9)
        if (column := next(filter(None, found), None)) is None:
            return ",".join(columns) or None
        columns.append(column)


def section_labels(obs: pd.DataFrame, xy: np.ndarray, key: str) -> pd.Series:
    """The sections by the column `key`, or by several joined by commas, in order of category or appearance."""
    order, columns = np.zeros(len(obs), np.int64), []
    for name in [key] if key in obs else [name.strip() for name in key.split(",")]:
        columns.append(column := _column(obs, xy, name))
        if column.isna().any():
            raise InputError(f"Spot {column.index[column.isna()][0]!r} has no {name!r}. Fill it in.")
        codes, values = pd.factorize(column, sort=column.dtype == "category")
        order = order * len(values) + codes
    _, firsts, codes = np.unique(order, return_index=True, return_inverse=True)
    categories = ["_".join(str(column.iloc[row]) for column in columns) for row in firsts]
    return pd.Series(pd.Categorical.from_codes(codes, categories, ordered=True), obs.index, name=key)


def _column(obs: pd.DataFrame, xy: np.ndarray, name: str) -> pd.Series:
    return _access.lookup(obs if name in obs else _candidates(obs, xy), name, "The table of spots")


def _candidates(obs: pd.DataFrame, xy: np.ndarray) -> dict[str, pd.Series]:
    """The columns of `obs`, and what else may tell sections apart."""
    names = obs.index.astype(str).tolist()
    derived = {
        "barcode_suffix": [name[max(name.rfind("-"), name.rfind("_")) + 1 :] for name in names],
        "barcode_prefix": [name.rpartition("_")[0] for name in names],
        **({"z": xy[:, 2]} if xy.shape[1] > 2 else {}),
    }
    return {name: pd.Series(values, obs.index) for name, values in derived.items()} | dict(obs.items())


def _superimposed(obs: pd.DataFrame, xy: np.ndarray, rows: np.ndarray, likely: Container[str]) -> str | None:
    """The column whose groups lie on top of each other among `rows`, judged on the spots near their middle.

    Cell types mingle too. But spots of one section keep their distance, so where the groups are sections,
    the closest pairs of spots almost never belong to one group.
    """
    from stkit._core.points import nearest

    if len(rows) > _WINDOW:
        radii = ((xy[rows, :2] - np.median(xy[rows[:: len(rows) // _WINDOW], :2], axis=0)) ** 2).sum(axis=1)
        rows = np.sort(rows[np.argpartition(radii, _WINDOW)[:_WINDOW]])
    n, points = len(rows), xy[rows, :2].astype(float)
    distances, neighbours = nearest(points, points, 9)
    others = np.argsort(neighbours == np.arange(n)[:, None], axis=1, kind="stable")[:, :-1]
    distances, neighbours = (np.take_along_axis(array, others, 1) for array in (distances, neighbours))
    one_lattice = np.median(distances[:, 2]) < 1.15 * np.median(distances[:, 0])
    crowded = np.mean(distances[:, 0] <= 0.15 * distances[:, 5]) > 0.04
    partner = neighbours[:, 0]
    closest = np.flatnonzero((partner[partner] != np.arange(n)) | (partner > np.arange(n)))  # each pair once
    closest = closest[np.argsort(distances[closest, 0], kind="stable")]

    def overlap(group: np.ndarray) -> Any:
        own = group[neighbours] == group[:, None]
        covered = ~own[:, 0] & (distances[:, 0] <= 0.75 * np.where(own, distances, np.inf).min(axis=1))
        return np.mean(np.bincount(group, covered) / np.bincount(group)) > 0.25

    def repel(group: np.ndarray) -> Any:
        chance = np.sum((np.bincount(group) / n) ** 2)
        pairs = closest[: max(n // 20, int(np.ceil(_EXPECTED / chance)))]
        together, expected = np.sum(group[pairs] == group[partner[pairs]]), chance * len(pairs)
        return not one_lattice and expected > _EXPECTED - 0.1 and together < 0.2 * expected

    certain, doubtful = [], []
    for name, column in (obs.iloc[rows] if one_lattice else _candidates(obs.iloc[rows], xy[rows])).items():
        label = bool(LABEL.search(str(name)))
        hinted = name in likely or bool(_ORIGIN.search(str(name)))
        if not hinted and (one_lattice or (label and not crowded)):
            continue
        group, values = pd.factorize(column)
        if not 1 < len(values) <= n // 5 or group.min() < 0 or not overlap(group):
            continue
        in_blocks = np.count_nonzero(np.diff(group)) < min(3 * len(values), 30)
        if (proven := repel(group)) or (hinted and crowded) or (in_blocks and (hinted or name == "z")):
            # Of proven groupings the coarsest is enough. Of likely ones, the finest is safest.
            size = len(values) if proven else -len(values)
            certain.append((not proven, not hinted, size, name not in obs, column.dtype.kind == "f", name))
        elif in_blocks and crowded and not label:
            doubtful.append(name)
    if certain:
        return min(certain)[-1]
    row_blocks = (np.arange(n) * parts // n for parts in (2, 8))  # for sections that nothing marks
    repeated = np.mean(distances[:, 0] == 0) > 0.5
    if doubtful or repeated or any(repel(group) and overlap(group) for group in row_blocks):
        column = f", perhaps {doubtful[0]!r}" if doubtful else ""
        raise InputError(
            "Spots lie on top of each other, as if from several sections. Name the column that tells them "
            f"apart as `slice_key`{column}. To read them as one slice, set `slice_key` to 'slice'."
        )
    return None
