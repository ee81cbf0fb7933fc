"""A run's slices, read one at a time and parked on disk until a step needs their counts."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd
from anndata import AnnData
from scipy import sparse
from tqdm import tqdm

from stkit import _access, io, keys, pp
from stkit.errors import InputError
from stkit.pipeline._workspace import Workspace, fingerprint


@dataclass(frozen=True)
class Parked:
    """One slice's file. Slices with the same counts, genes, positions and units are equal."""

    content: str
    path: Path = field(compare=False)

    def __call__(self) -> AnnData:
        return io.load(self.path)


class Slices:
    """`adata` has every slice's spots and the shared genes, and counts only after `load_counts`."""

    def __init__(self, sources: Sequence[io.Source], workspace: Workspace) -> None:
        self.parked: dict[str, Parked] = {}
        self.keys = []
        hollow, quality, self._nonzeros = {}, [], 0
        for source in tqdm(sources, "Reading", unit="slice", delay=2, leave=False, disable=None):
            places = {"path": Path(source.path.absolute().name), "coordinates": None, "labels": None}
            self.keys.append(fingerprint(source.digest(), replace(source, **places)))  # type: ignore[arg-type]
            side = _park(source, path := workspace.entry("slice", self.keys[-1]))
            genes = side.var.select_dtypes(exclude="number").to_csv()
            arrays = side.X.data, side.X.indices, side.X.indptr, _access.positions(side)
            self.parked[source.name] = Parked(fingerprint(arrays, genes, _access.um_per_unit(side)), path)
            quality.append(side.uns[keys.UNS].pop("quality"))
            self._nonzeros += side.X.nnz
            side.X = io.placeholder(side)
            hollow[source.name] = side
        self.adata, self.quality = io.combine(hollow), pd.concat(quality, ignore_index=True)
        self._columns = io.gene_columns(hollow)
        del self.adata.X

    def check_memory(self) -> None:
        """Refuse a run whose steps on all slices at once cannot fit."""
        io.check_memory(self.adata.n_obs, self.adata.n_vars, self._nonzeros, slices=len(self.parked))

    def _blocks(self) -> Iterator[sparse.csr_matrix]:
        for load, columns in zip(self.parked.values(), self._columns, strict=True):
            yield io.into_columns(load().X, columns, self.adata.n_vars)

    def load_counts(self) -> None:
        """Put all slices' counts in `adata.X`."""
        if self.adata.X is None:
            self.adata.X = sparse.vstack(list(self._blocks()), format="csr")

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
