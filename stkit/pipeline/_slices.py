"""A run's slices, read one at a time and parked on disk until a step needs their counts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import _access, io, keys, pp
from stkit._core.progress import progress
from stkit._core.threads import n_threads
from stkit.errors import InputError
from stkit.pipeline._cache import fingerprint, keep
from stkit.pipeline._workspace import Workspace

_NOTES = "stkit_notes"
_LARGE = 2**25  # non-zero counts


def source_key(source: io.Source) -> str:
    """A key for the content of a slice's files and for how they are read, wherever they lie."""
    places = {"path": Path(source.path.absolute().name), "coordinates": None, "labels": None}
    return fingerprint(source.digest(), replace(source, **places))  # type: ignore[arg-type]


class Slices:
    """`adata` has every slice's spots and genes, and no counts until they are asked for.

    `content` is a key for the slices' names, counts, genes and positions.
    """

    def __init__(self, sources: Sequence[io.Source], workspace: Workspace, **joining: Any) -> None:
        """`joining` are options of `io.combine`."""
        found = [source_key(source) for source in sources]
        self._workspace, self._paths = workspace, [workspace.entry("slice_counts", key) for key in found]
        outlines = [workspace.entry("slice", key) for key in found]
        is_new = [not all(map(h5py.is_hdf5, paths)) for paths in zip(outlines, self._paths, strict=True)]
        new = io.read_each(list(compress(sources, is_new)))
        for number in progress("Reading", np.flatnonzero(is_new)):
            _park(next(new), sources[number], outlines[number], self._paths[number])
        sides = {source.name: io.load(path) for source, path in zip(sources, outlines, strict=True)}
        notes = [side.uns.pop(_NOTES) for side in sides.values()]
        self.adata, self._columns = io.combine(sides, **joining), io.gene_columns(sides, **joining)
        del self.adata.X
        self.quality = pd.concat([note["quality"] for note in notes], ignore_index=True)
        self.nonzeros = sum(int(note["nonzeros"]) for note in notes)
        self.content = fingerprint([note["content"] for note in notes], joining)

    @property
    def at_once(self) -> int:
        """How many steps or pairs to run side by side. Large ones fill the cores, and their memory must not add up."""
        return min(n_threads(), 2) if self.nonzeros < _LARGE else 1

    def check_memory(self) -> None:
        """Refuse a run whose steps on all slices at once cannot fit."""
        io.check_memory(self.adata.n_obs, self.adata.n_vars, self.nonzeros, slices=len(self._paths))

    def _blocks(self) -> Iterator[sparse.csr_matrix]:
        for path, columns in zip(self._paths, self._columns, strict=True):
            with h5py.File(path) as file:
                yield io.into_columns(anndata.io.read_elem(file["result/X"]), columns, self.adata.n_vars)

    @contextmanager
    def counts(self, *, in_memory: bool) -> Iterator[None]:
        """Put all slices' counts in `adata.X`: for good, or for this block as a file that is read on demand."""
        if in_memory and self.adata.X is None:
            self.adata.X = sparse.vstack(list(self._blocks()), format="csr")
        if self.adata.X is not None:
            yield
            return
        path = self._workspace.entry("counts", self.content)
        if not path.exists():
            io.save(AnnData(obs=self.adata.obs[[]], var=self.adata.var[[]]), path, blocks=self._blocks())
        with h5py.File(path) as file:
            self.adata.X = anndata.io.sparse_dataset(file["X"])
            try:
                yield
            finally:
                del self.adata.X

    def save(self, path: Path) -> None:
        """Write `adata`. Counts that no step has loaded pass through memory one slice at a time."""
        io.save(self.adata, path, blocks=self._blocks())


def _park(side: AnnData, source: io.Source, outline_path: Path, counts_path: Path) -> None:
    """Save a slice's checked counts, and apart from them all else that a run keeps of it."""
    try:
        side.X = pp.counts(side) if side.n_vars else sparse.csr_matrix(side.shape, dtype="float32")
        if side.n_vars and not side.X.data.any():
            raise InputError(f"Slice {source.name!r} has no counts. Leave it out.")
        quality = (
            pp.quality(side) if side.n_vars else pd.DataFrame({"slice": [source.name], "spots": side.n_obs})
        )
    except InputError as error:
        raise InputError(f"{source.path}: {error}") from error
    genes = side.var.select_dtypes(exclude="number").to_csv()
    content = fingerprint(source.name, side.X, genes, _access.positions(side))
    uns = {key: value for key, value in side.uns.items() if key != "log1p"}
    uns[_NOTES] = {"quality": quality, "nonzeros": side.X.nnz, "content": content}
    varm = {key: side.varm[key] for key in [keys.MEASURED] if key in side.varm}
    keep(counts_path, {"X": side.X})
    io.save(
        AnnData(io.placeholder(side), side.obs, side.var, uns, obsm=dict(side.obsm), varm=varm), outline_path
    )
