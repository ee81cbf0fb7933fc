"""The served runs, as they are on disk now."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Any

import pandas as pd

from stkit import io, pl
from stkit.errors import InputError

Folders = str | Path | Sequence[str | Path]


@dataclass
class _Loaded:
    results: pl.Results
    edits: io.Edits
    run: Any  # the stamps of the files that were read
    edited: Any = None


class Catalog:
    """Runs by name. A cohort's folder stands for the runs in it. All visitors share what has been loaded."""

    def __init__(self, folders: Folders) -> None:
        self._given = [Path(given) for given in ([folders] if isinstance(folders, str | Path) else folders)]
        self._names: dict[Path, str] = {}  # a run keeps its name when others come and go
        self._loaded: dict[str, _Loaded] = {}
        self._lock = Lock()
        if not self._given:
            raise InputError(
                "There is nothing to serve. Name a folder that `stkit run` or `stkit demo` wrote."
            )
        for given in self._given:
            if not _runs(given):
                io.results_file(given)  # says what is wrong

    def folders(self) -> dict[str, Path]:
        """The folder of each run that has results now."""
        found = [folder for given in self._given for folder in _runs(given)]
        for folder in found:
            taken = folder.name in self._names.values()
            self._names.setdefault(
                folder, f"{folder.name} ({len(self._names) + 1})" if taken else folder.name
            )
        return {self._names[folder]: folder for folder in found}

    def version(self, name: str) -> tuple[Any, Any]:
        """Stamps that change with a run's results, and with its edits."""
        folder = next((folder for folder, own in self._names.items() if own == name), None)
        if folder is None:
            return None, None
        results = [_stamp(folder / file) for file in ("results.h5ad", "center.h5ad", "metrics.csv")]
        return results, _stamp(folder / io.Edits.FILE)

    def load(self, name: str) -> tuple[pl.Results, io.Edits]:
        """A run and its edits, read again if their files have changed."""
        with self._lock:
            folders, (run, edited) = self.folders(), self.version(name)
            self._loaded = {
                own: entry for own, entry in self._loaded.items() if entry.run == self.version(own)[0]
            }
            if name not in folders:
                raise InputError(f"No dataset named {name!r} is served, or it has no results any more.")
            if name not in self._loaded:
                results = pl.Results.load(folders[name])
                results.name = name
                self._loaded[name] = _Loaded(results, io.Edits(results.adata, folders[name]), run)
            loaded = self._loaded[name]
            if loaded.edited != edited:
                loaded.edits.refresh()
                loaded.edits.store()
                loaded.edited = edited
            return loaded.results, loaded.edits

    def scores(self) -> pd.DataFrame:
        """The scores of all runs."""
        return pl.read_scores(self.folders())


def _runs(given: Path) -> list[Path]:
    own = given / "results.h5ad"
    return [
        path.resolve().parent for path in ([own] if own.is_file() else sorted(given.glob("*/results.h5ad")))
    ]


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
