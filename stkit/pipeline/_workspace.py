"""An output folder: its lock, the files that runs wrote there, and their finished steps."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
from filelock import FileLock, Timeout

import stkit
from stkit import io
from stkit.errors import InputError
from stkit.io._store import file_hash

_LIBRARIES = (
    "anndata",
    "igraph",
    "numba",
    "numpy",
    "pandas",
    "scikit-learn",
    "scipy",
    "torch",
    "torch-geometric",
)
_WRITING = "being written"


@cache
def versions() -> dict[str, str]:
    """Versions of stkit and of the libraries that shape its results."""
    return {"stkit": stkit.__version__} | {name: version(name) for name in _LIBRARIES}


@cache
def _code() -> list[Any]:
    return [versions(), [file_hash(path) for path in sorted(Path(stkit.__file__).parent.rglob("*.py"))]]


def fingerprint(*inputs: Any) -> str:
    """A key for whatever is computed from `inputs` by this version of the code."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return [
                value.shape,
                value.dtype.str,
                hashlib.sha256(np.ascontiguousarray(value).data).hexdigest(),
            ]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if is_dataclass(value):
            return [getattr(value, field.name) for field in fields(value) if field.compare]
        return getattr(value, "__qualname__", None) or str(value)

    return hashlib.sha256(json.dumps([_code(), inputs], default=plain).encode()).hexdigest()[:32]


class Workspace:
    """Everything that a run keeps for later runs is under `.stkit` in its folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._own = folder, folder / ".stkit"
        self._used: set[Path] = set()
        self._written: dict[str, dict[str, str]] = {}

    @classmethod
    @contextmanager
    def open(cls, folder: Path) -> Iterator["Workspace"]:
        """Take the folder for one run. The lock ends with the process, however that ends."""
        workspace = cls(folder)
        lock = FileLock(workspace._own / "lock", timeout=0)
        try:
            (workspace._own / "steps").mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another run is writing to {folder}. Wait for it, or choose another folder."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from error
        try:
            for place in (folder, workspace._own, workspace._own / "steps"):
                for abandoned in place.glob(".stkit-" + "?" * 8):  # from `io.atomic` in a run that was killed
                    shutil.rmtree(abandoned, ignore_errors=True)
            if (record := workspace._own / "files.json").exists():
                workspace._written = json.loads(record.read_text())
            yield workspace
        finally:
            lock.release()

    def entry(self, kind: str, key: str) -> Path:
        """Where a step's result is, or will be."""
        self._used.add(path := self._own / "steps" / f"{kind}.{key}.h5")
        return path

    def prune(self) -> None:
        """Delete outdated results of the kinds of step that this run used."""
        for kind in {path.name.split(".")[0] for path in self._used}:
            for path in set((self._own / "steps").glob(f"{kind}.*.h5")) - self._used:
                path.unlink()

    def check_free(self, *names: str) -> None:
        """Refuse to go on if any of these files is someone else's, or has been edited."""
        for name in names:
            path, known = self.folder / name, self._written.get(name, {}).get("hash")
            if path.is_symlink() or (
                path.exists() and not (path.is_file() and known in (_WRITING, file_hash(path)))
            ):
                cause = "has changed since stkit wrote it" if known else "was not written by a stkit run"
                raise InputError(
                    f"{path} {cause}, and a run would replace it. Move it, or choose another folder."
                )

    def is_current(self, key: str, *names: str) -> bool:
        """Whether these files, already checked, were all written from `key`."""
        found = [(self._written.get(name, {}), (self.folder / name).exists()) for name in names]
        return all(record.get("key") == key and exists == ("hash" in record) for record, exists in found)

    @contextmanager
    def writing(self, key: str, *names: str) -> Iterator[None]:
        """Replace these files, or remove those that the block does not write, and record them as ours."""
        self.check_free(*names)
        paths = {name: self.folder / name for name in names}
        before = {path: _stamp(path) for path in paths.values() if path.exists()}
        self._record({name: {"hash": _WRITING} for name in names})
        finished = {}
        try:
            yield
            for path, stamp in before.items():
                if _stamp(path) == stamp:
                    path.unlink()
            finished = {"key": key}
        finally:
            self._record(
                {
                    name: finished | ({"hash": file_hash(path)} if path.exists() else {})
                    for name, path in paths.items()
                }
            )

    def _record(self, files: dict[str, dict[str, str]]) -> None:
        self._written |= files
        with io.atomic(self._own / "files.json") as temporary:
            temporary.write_text(json.dumps(self._written, indent=1))


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_ino, path.stat().st_mtime_ns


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
