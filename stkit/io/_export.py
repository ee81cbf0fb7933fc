"""Results as CSV tables."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys
from stkit.io._store import write_csv
from stkit.io._text import PathLike


def export_csv(
    adata: AnnData, folder: PathLike, *, domain_key: str = keys.DOMAIN, slice_key: str = keys.SLICE
) -> list[Path]:
    """Write the results that `adata` holds as tables in `folder`, and return their paths.

    `coordinates.csv` has each spot's given, aligned and 3D position. `matches.csv` has each matched pair of
    spots with its mass. `domains.csv` has each spot's domain, its confidence and people's edits, and `loupe/`
    the domains for Loupe Browser, in one file a slice.
    """
    slices, obs = _access.slice_rows(adata, slice_key), adata.obs.reset_index(drop=True)
    barcodes = np.asarray(obs.get("barcode", adata.obs_names))
    spots = pd.DataFrame({"slice": obs.get(slice_key, "slice"), "barcode": barcodes})
    design, coordinates = [keys.SPECIMEN, keys.DONOR, keys.CONDITION], spots.copy()
    suffixes = {keys.SPATIAL: "", keys.ALIGNED: "_aligned", keys.RIGID: "_rigid", keys.SPATIAL_3D: "_3d"}
    for key in (key for key in suffixes if key in adata.obsm):
        for axis, values in zip("xyz", np.asarray(adata.obsm[key]).T, strict=False):
            coordinates[axis + suffixes[key]] = values
    alignment = [keys.STACK, keys.CONFIDENCE, keys.MATCHED]
    tables = {"coordinates": coordinates.join(obs.filter(alignment + design))}
    if keys.ALIGNMENT in adata.obsp:
        plan = sparse.coo_matrix(adata.obsp[keys.ALIGNMENT])
        ends = (("_a", plan.row), ("_b", plan.col))
        sides = [spots.iloc[rows].add_suffix(side).reset_index(drop=True) for side, rows in ends]
        tables["matches"] = pd.concat(sides, axis=1).assign(mass=plan.data)
    if domain_key in obs or domain_key != keys.DOMAIN:
        _access.lookup(obs, domain_key, "obs")
        groupings = [domain_key, f"{domain_key}_edited"]
        columns = dict.fromkeys([*groupings, f"{domain_key}_confidence", *design])
        tables["domains"] = spots.join(obs.filter(list(columns)), rsuffix="_")
        loupe = pd.DataFrame({"Barcode": barcodes}).join(obs.filter(groupings))
        for name, rows in zip(file_names(slices), slices.values(), strict=True):
            tables[f"loupe/{name}"] = loupe.iloc[rows].dropna(subset=domain_key)
    for name, table in tables.items():
        write_csv(table, Path(folder, f"{name}.csv"))
    return [Path(folder, f"{name}.csv") for name in tables]


def file_names(slices: dict[str, np.ndarray]) -> list[str]:
    """Distinct names that any file system takes: the slice's number, and the safe part of its name."""
    return [f"{n}_{re.sub(r'[^A-Za-z0-9-]+', '_', name)[:80]}" for n, name in enumerate(slices, 1)]
