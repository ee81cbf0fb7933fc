"""A run's slices, read one at a time and parked on disk until a step needs their counts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import anndata
import h5py
import pandas as pd
from anndata import AnnData
from scipy import sparse
from tqdm.auto import tqdm

from stkit import _access, io, keys, pp
from stkit.errors import InputError
from stkit.pipeline._cache import fingerprint
from stkit.pipeline._workspace import Workspace


def source_key(source: io.Source) -> str:
    """A key for the content of a slice's files and for how they are read, wherever they lie."""
    places = {"path": Path(source.path.absolute().name), "coordinates": None, "labels": None}
    return fingerprint(source.digest(), replace(source, **places))  # type: ignore[arg-type]


class Slices:
    """`adata` has every slice's spots and genes, and no counts until they are asked for.

    `content` is a key for the slices' names, counts, genes and positions.
    """

    def __init__(self, sources: Sequence[io.Source], workspace: Workspace) -> None:
        self._workspace, self._paths, self._nonzeros = workspace, [], 0
        hollow, quality, content = {}, [], []
        for source in tqdm(sources, "Reading", unit="slice", delay=1, leave=False, disable=None):
            self._paths.append(workspace.entry("slice", source_key(source)))
            side = _park(source, self._paths[-1])
            genes = side.var.select_dtypes(exclude="number").to_csv()
            content.append(fingerprint(source.name, side.X, genes, _access.positions(side)))
            quality.append(side.uns[keys.UNS].pop("quality"))
            self._nonzeros += side.X.nnz
            side.X = io.placeholder(side)
            hollow[source.name] = side
        self.adata, self.quality = io.combine(hollow, min_slices=2), pd.concat(quality, ignore_index=True)
        self.content, self._columns = fingerprint(content), io.gene_columns(hollow, min_slices=2)
        del self.adata.X

    def check_memory(self) -> None:
        """Refuse a run whose steps on all slices at once cannot fit."""
        io.check_memory(self.adata.n_obs, self.adata.n_vars, self._nonzeros, slices=len(self._paths))

    def _blocks(self) -> Iterator[sparse.csr_matrix]:
        for path, columns in zip(self._paths, self._columns, strict=True):
            with h5py.File(path) as file:
                yield io.into_columns(anndata.io.read_elem(file["X"]), columns, self.adata.n_vars)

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


def _park(source: io.Source, path: Path) -> AnnData:
    """The slice, checked and with its quality; from `path` if an earlier run left it there."""
    with suppress(InputError):
        return io.load(path)
    side = source.read()
    try:
        side.X = pp.counts(side)
        if not side.X.data.any():
            raise InputError(f"Slice {source.name!r} has no counts. Leave it out.")
        _access.record(side)["quality"] = pp.quality(side)
    except InputError as error:
        raise InputError(f"{source.path}: {error}") from error
    del side.layers, side.obsp, side.varm, side.varp, side.raw
    side.uns.pop("log1p", None)
    io.save(side, path)
    return io.load(path)
