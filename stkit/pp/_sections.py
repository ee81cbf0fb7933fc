"""Tell apart sections that share one table of spots."""

import re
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
# Focal planes lie on top of each other just as sections do, so only a heading, or values like z2, can tell.
_PLANE = re.compile(r"(?i)plane|^z.?(index|level)|=z\d+$")
_WINDOW = 10_000
_EXPECTED = 15  # pairs in one group by chance, of which under a fifth turn up once in 25,000 tries


def sections(adata: AnnData, *, spatial_key: str = keys.SPATIAL) -> pd.Series | None:
    """Each spot's section, if `adata` holds several, as a categorical named after the columns that say so.

    `slice`, or else `library_id`, `slice_id`, `section`, `sample`, `sample_id` or `batch`, is taken at its word.
    Any other column, a third coordinate, or the barcodes' prefix or suffix marks sections if its groups lie
    on top of each other. Spots that do so for no clear reason raise an `InputError`.
    """
    return find_sections(adata.obs, _access.finite_rows(adata, spatial_key))


def find_sections(obs: pd.DataFrame, xy: np.ndarray, key: str | None = None, likely: Any = None) -> Any:
    """`sections` by the column `key`, or several joined by commas. The groups of `likely` need only overlap."""
    if key is None and keys.SLICE not in obs:
        names = _section_columns(obs, xy, likely)
    elif (key := key or keys.SLICE) in obs:
        names = [key]
    else:
        names = [] if key == keys.SLICE else [name.strip() for name in key.split(",")]
    if not names:
        return None
    columns = _columns(obs, xy, names)
    for name, column in columns.items():
        if column.isna().any():
            raise InputError(f"Spot {column.index[column.isna()][0]!r} has no {name!r}. Fill it in.")
    _, firsts, codes = np.unique(_groups(columns), return_index=True, return_inverse=True)
    if len(firsts) < 2:
        return None
    categories = ["_".join(str(columns[name].iloc[row]) for name in names) for row in firsts]
    return pd.Series(
        pd.Categorical.from_codes(codes, categories, ordered=True), obs.index, name=",".join(names)
    )


def _groups(columns: pd.DataFrame) -> np.ndarray:
    """A number for each combination of values, in order of category or else of appearance."""
    groups = np.zeros(len(columns), np.int64)
    for _, column in columns.items():
        codes, values = pd.factorize(column, sort=column.dtype == "category", use_na_sentinel=False)
        groups = groups * len(values) + codes
    return groups


def _columns(obs: pd.DataFrame, xy: np.ndarray, names: list[str]) -> pd.DataFrame:
    table = obs if set(names) <= set(obs) else _candidates(obs, xy)
    for name in names:
        _access.lookup(table, name, "The table of spots")
    return table[names]


def _candidates(obs: pd.DataFrame, xy: np.ndarray) -> pd.DataFrame:
    """`obs`, and what else may tell sections apart."""
    names = obs.index.astype(str).tolist()
    derived = {
        "barcode_suffix": [name[max(name.rfind("-"), name.rfind("_")) + 1 :] for name in names],
        "barcode_prefix": [name.rpartition("_")[0] for name in names],
        **({"z": xy[:, 2]} if xy.shape[1] > 2 else {}),
    }
    return obs.assign(**{name: values for name, values in derived.items() if name not in obs})


def _section_columns(obs: pd.DataFrame, xy: np.ndarray, likely: Any) -> list[str]:
    """Split the spots by one column after another, until no group has spots on top of each other."""
    names = [name for name in _SLICE_COLUMNS if name in obs and obs[name].nunique() > 1][:1]
    first, placed = _candidates(obs[:1], xy[:1]).iloc[0], np.isfinite(xy[:, :2]).all(axis=1)
    planes = [name for name, value in first.items() if _PLANE.search(f"{name}={value}")]
    planes = [name for name in planes if name not in obs or obs[name].nunique() < 50][:1]
    while True:
        groups = _groups(_columns(obs, xy, planes + names))
        members = (np.flatnonzero((groups == group) & placed) for group in pd.unique(groups))
        found = (_superimposed(obs, xy, rows, likely) for rows in members if len(rows) > 9)
        if (name := next(filter(None, found), None)) is None:
            return names
        names.append(name)


def _superimposed(obs: pd.DataFrame, xy: np.ndarray, rows: np.ndarray, likely: Any) -> str | None:
    """The column whose groups lie on top of each other among `rows`, judged on the spots near their middle.

    Cell types mingle too. But spots of one section keep their distance, so where the groups are sections,
    the closest pairs of spots almost never belong to one group.
    """
    from stkit._core.points import is_grid, nearest

    if len(rows) > _WINDOW:
        radii = ((xy[rows, :2] - np.median(xy[rows[:: len(rows) // _WINDOW], :2], axis=0)) ** 2).sum(axis=1)
        rows = np.sort(rows[np.argpartition(radii, _WINDOW)[:_WINDOW]])
    n, points, table = len(rows), xy[rows, :2].astype(float), obs.iloc[rows]
    hinted = [
        name for name in obs if (name == likely or _ORIGIN.search(str(name))) and table[name].nunique() > 1
    ]
    if (one_grid := is_grid(points)) and not hinted:
        return None
    distances, neighbours = nearest(points, points, 9)
    others = np.argsort(neighbours == np.arange(n)[:, None], axis=1, kind="stable")[:, :-1]
    distances, neighbours = (np.take_along_axis(array, others, 1) for array in (distances, neighbours))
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
        return not one_grid and expected > _EXPECTED - 0.1 and together < 0.2 * expected

    certain, doubtful = [], []
    for name, column in (table[hinted] if one_grid else _candidates(table, xy[rows])).items():
        label, hint = LABEL.search(str(name)), name in hinted
        if label and not (hint or crowded):
            continue
        group, values = pd.factorize(column)
        if not 1 < len(values) <= n // 5 or group.min() < 0 or not overlap(group):
            continue
        in_blocks = np.count_nonzero(np.diff(group)) < min(3 * len(values), 30)
        if (proven := repel(group)) or (hint and crowded) or (in_blocks and (hint or name == "z")):
            # Of proven groupings the coarsest is enough. Of likely ones, the finest is safest.
            size = len(values) if proven else -len(values)
            certain.append((not proven, not hint, size, name not in obs, column.dtype.kind == "f", name))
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
