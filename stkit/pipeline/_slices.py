"""A run's slices, read one at a time and parked on disk until a step needs their counts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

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

    def __init__(self, sources: Sequence[io.Source], workspace: Workspace, **joining: Any) -> None:
        """`joining` are options of `io.combine`."""
        self._workspace, self.nonzeros = workspace, 0
        self._paths = [workspace.entry("slice", source_key(source)) for source in sources]
        is_new = [not h5py.is_hdf5(path) for path in self._paths]
        new = io.read_each(list(compress(sources, is_new)))
        hollow, quality, content = {}, [], []
        for number, source in enumerate(
            tqdm(sources, "Reading", unit="slice", delay=1, leave=False, disable=None)
        ):
            if is_new[number]:
                io.save(_checked(next(new), source), self._paths[number])
            side = io.load(self._paths[number])
            genes = side.var.select_dtypes(exclude="number").to_csv()
            content.append(fingerprint(source.name, side.X, genes, _access.positions(side)))
            quality.append(side.uns[keys.UNS].pop("quality"))
            self.nonzeros += side.X.nnz
            side.X = io.placeholder(side)
            hollow[source.name] = side
        self.adata, self._columns = io.combine(hollow, **joining), io.gene_columns(hollow, **joining)
        self.quality, self.content = pd.concat(quality, ignore_index=True), fingerprint(content, joining)
        del self.adata.X

    def check_memory(self) -> None:
        """Refuse a run whose steps on all slices at once cannot fit."""
        io.check_memory(self.adata.n_obs, self.adata.n_vars, self.nonzeros, slices=len(self._paths))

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


def _checked(side: AnnData, source: io.Source) -> AnnData:
    """The slice with its counts in X, its quality, and nothing that a run leaves out."""
    try:
        side.X = pp.counts(side) if side.n_vars else sparse.csr_matrix(side.shape, dtype="float32")
        if side.n_vars and not side.X.data.any():
            raise InputError(f"Slice {source.name!r} has no counts. Leave it out.")
        spots = pd.DataFrame({"slice": [source.name], "spots": side.n_obs})
        _access.record(side)["quality"] = pp.quality(side) if side.n_vars else spots
    except InputError as error:
        raise InputError(f"{source.path}: {error}") from error
    return AnnData(
        side.X,
        obs=side.obs,
        var=side.var,
        obsm=dict(side.obsm),
        varm={key: side.varm[key] for key in [keys.MEASURED] if key in side.varm},
        uns={key: value for key, value in side.uns.items() if key != "log1p"},
    )
