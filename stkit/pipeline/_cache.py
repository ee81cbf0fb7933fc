"""Results of steps, kept on disk under a hash of all that they depend on."""

import hashlib
import json
from dataclasses import fields, is_dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
from scipy import sparse

import stkit
from stkit import io
from stkit.io._store import file_hash

_LIBRARIES = ("anndata", "igraph", "numba", "numpy", "pandas", "scipy", "torch")


@cache
def versions() -> dict[str, str]:
    """Versions of stkit and of the libraries that shape its results."""
    return {"stkit": stkit.__version__} | {name: version(name) for name in _LIBRARIES}


@cache
def source_hashes() -> list[str]:
    """A hash of each of stkit's own source files."""
    package = Path(stkit.__file__).parent
    paths = sorted(path for path in package.rglob("*.py") if "_assets" not in path.relative_to(package).parts)
    return [file_hash(path) for path in paths]


def fingerprint(*inputs: Any) -> str:
    """A key for whatever is computed from `inputs` by this version of the code."""
    text = json.dumps([versions(), source_hashes(), inputs], default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _plain(value: Any) -> Any:
    if isinstance(value, pd.Series | pd.DataFrame):
        order = list(value.cat.categories) if hasattr(value, "cat") else None
        return [pd.util.hash_pandas_object(value, index=False).to_numpy(), order]
    if isinstance(value, np.ndarray):
        if value.dtype == object:
            return value.tolist()
        return [value.shape, value.dtype.str, hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()]
    if sparse.issparse(value):
        rows = value.tocsr()
        return [rows.shape, rows.data, rows.indices, rows.indptr]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if is_dataclass(value):
        return [getattr(value, field.name) for field in fields(value)]
    return getattr(value, "__qualname__", None) or str(value)


def keep(path: Path, result: dict[str, Any]) -> None:
    """Save a step's arrays and tables, whole or not at all."""
    with io.atomic_h5(path) as (file, _):
        anndata.io.write_elem(file, "result", result)


def recall(path: Path) -> dict[str, Any] | None:
    """What `keep` saved, or None if it is missing or unreadable."""
    try:
        with h5py.File(path) as file:
            return anndata.io.read_elem(file["result"])
    except (OSError, KeyError):
        return None
