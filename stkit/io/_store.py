"""The stored format, and tables for spreadsheets."""

import hashlib
import re
import time
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import anndata
import h5py
import pandas as pd
from anndata import AnnData
from scipy.sparse import csr_matrix, issparse

from stkit import keys
from stkit._core.rows import with_data
from stkit.errors import InputError
from stkit.io._atomic import atomic, atomic_h5
from stkit.io._text import PathLike, reading, unzipped

FORMAT_VERSION = 2
_MAPPINGS = ("obsm", "varm", "obsp", "varp", "layers")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"-\d+(\.\d+)?")


def save(adata: AnnData, path: PathLike, *, blocks: Iterable[Any] = ()) -> None:
    """Write a plain h5ad file with the format version in `uns["stkit"]`. `adata` is left as it is.

    If `adata` has no X, `blocks` of CSR rows are written as X, one at a time.
    """
    from stkit import __version__

    if adata.isbacked:
        adata = adata.to_memory()
    record = {**adata.uns.get(keys.UNS, {}), "format_version": FORMAT_VERSION, "written_by": __version__}
    parts: dict[str, Any] = {key: dict(getattr(adata, key)) for key in _MAPPINGS}
    parts["layers"].pop(None, None)  # X, in anndata 0.13 and later
    parts |= {"obs": adata.obs, "var": adata.var, "uns": {**adata.uns, keys.UNS: record}}
    if adata.raw is not None:
        parts["raw"] = adata.raw
    for key in _MAPPINGS:
        if slashed := [name for name in parts[key] if "/" in str(name)]:
            raise InputError(f"Cannot write {path}: h5ad forbids '/' in {key}[{slashed[0]!r}]. Rename it.")
    with atomic_h5(path) as (file, check_room):
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        for name, part in parts.items():
            anndata.io.write_elem(file, name, _storable(part))
            check_room()
        for block in blocks if adata.X is None else [adata.X]:
            if "X" in file:
                anndata.io.sparse_dataset(file["X"]).append(block)
            elif issparse(block):  # large chunks are written twice as fast
                layout = {"indptr_dtype": "int64", "chunks": (min(block.nnz + adata.n_obs + 1, 2**18),)}
                anndata.io.write_elem(file, "X", block, dataset_kwargs=layout)
            else:
                anndata.io.write_elem(file, "X", block)
            check_room()
        if "X/indptr" in file and (starts := file["X/indptr"][:])[-1] < 2**31:
            del file["X/indptr"]  # anndata keeps the stored types, and scipy cannot slice with two
            file["X/indptr"] = starts.astype(file["X/indices"].dtype)


def _storable(part: Any) -> Any:
    """`part` with its text in the encodings that anndata before 0.11 reads: plain, or categories if it has gaps."""
    if isinstance(part, dict):
        return {key: _storable(value) for key, value in part.items()}
    if isinstance(part, pd.DataFrame):
        table = part.copy(deep=False)
        for name in [name for name, dtype in part.dtypes.items() if dtype.kind == "O"]:
            table[name] = _storable(part[name])
        table.index = _storable(part.index)
        return table
    if isinstance(part, pd.Series | pd.Index | pd.api.extensions.ExtensionArray) and part.dtype.kind == "O":
        if part.dtype != "category" and not part.isna().any():
            return part.astype(object)
        values = pd.Categorical(part)
        return values.rename_categories(_storable(values.categories))
    return part


def load(path: PathLike) -> AnnData:
    """Read an h5ad file as it was saved. A file in a newer format than this version knows is refused."""
    with reading(Path(path), "an h5ad file"):
        with h5py.File(readable := unzipped(Path(path))) as file:
            stored = file.get(f"uns/{keys.UNS}/format_version")
            if stored is not None and stored[()] > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {stored[()]}, newer than the version {FORMAT_VERSION} "
                    "that this stkit reads. Upgrade stkit."
                )
        adata = anndata.read_h5ad(readable)
    if isinstance(adata.X, csr_matrix):
        adata.X = with_data(adata.X, adata.X.data)  # gives its indices one type
    return adata


def file_hash(path: Path) -> str:
    """SHA-256 of a file."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def input_hash(path: Path) -> str:
    """`file_hash`, remembered until the file changes."""
    try:
        status = path.stat()
        if time.time() - status.st_ctime < 0.05:  # another write could still get the same time stamp
            return file_hash(path)
        return _remembered_hash(path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the file.") from error


@lru_cache(maxsize=20_000)
def _remembered_hash(path: Path, *_: int) -> str:
    return file_hash(path)


def results_file(folder: PathLike) -> Path:
    """A run's `results.h5ad`, or an error if the folder has none."""
    path = Path(folder, "results.h5ad")
    if not path.is_file():
        raise InputError(
            f"{folder} holds no results.h5ad. Name a folder that `stkit run` or `stkit demo` wrote."
        )
    return path


def write_csv(frame: pd.DataFrame, path: PathLike, *, index: bool = False) -> None:
    """Write a table whole or not at all. Text that a spreadsheet would run gets a leading apostrophe."""

    def inert(value: Any) -> Any:
        risky = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
        return f"'{value}" if risky else value

    frame = frame.reset_index() if index else frame.copy(deep=False)
    for number, (_, column) in enumerate(frame.items()):
        if not pd.api.types.is_numeric_dtype(column) and any(
            inert(value) is not value for value in column.unique()
        ):
            frame.isetitem(number, column.astype(object).map(inert))
    with atomic(path) as temporary:
        frame.rename(columns=inert).to_csv(temporary, index=False)
