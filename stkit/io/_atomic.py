"""Write a file whole or not at all."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anndata
import h5py

from stkit.errors import InputError
from stkit.io._text import PathLike


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Give a temporary path, and rename it to `path` once the block has written it without an error.

    Examples
    --------
    >>> with atomic("out/report.html") as temporary:
    ...     temporary.write_text(page)
    """
    path = Path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".stkit-", dir=path.parent) as folder:
            temporary = Path(folder, path.name)
            yield temporary
            if temporary.is_file():
                with temporary.open("rb+") as written:
                    os.fsync(written.fileno())  # a full disk may only show now
            temporary.replace(path)
    except OSError as error:
        if not error.errno:
            raise
        raise InputError(
            f"Cannot write {path}: {os.strerror(error.errno)}. Free some space or choose another place."
        ) from error


class _NeverFull(FileIO):
    """A file that goes on in memory once the disk refuses a write.

    HDF5 can crash the process if a write fails, or if it reads back anything but what it wrote.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self._error: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def check(self) -> None:
        """Raise the error that HDF5 was spared."""
        if self._error:
            raise self._error

    def write(self, data: Any) -> int:
        start, rest = self.tell(), memoryview(data).cast("B")
        try:
            while len(rest) and not self._error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._error = error.with_traceback(None)
        if self._error:
            self._unwritten.append((start, bytes(data)))
        return len(data)

    def readinto(self, buffer: Any) -> int:
        start, view = self.tell(), memoryview(buffer).cast("B")
        found = super().readinto(view) or 0
        view[found:] = bytes(len(view) - found)
        for offset, data in self._unwritten:
            low, high = max(start, offset), min(start + len(view), offset + len(data))
            if low < high:
                view[low - start : high - start] = data[low - offset : high - offset]
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = self._error or error.with_traceback(None)
            return 0


@contextmanager
def atomic_h5(path: PathLike) -> Iterator[tuple[h5py.File, Callable[[], None]]]:
    """`atomic` for a new HDF5 file. Also gives a check to call between large writes, which raises on a full disk."""
    with atomic(path) as temporary, _NeverFull(temporary) as stream:
        lenient = anndata.settings.override(
            allow_write_nullable_strings=True, disallow_forward_slash_in_h5ad=False
        )
        with lenient, h5py.File(stream, "w") as file:
            yield file, stream.check
        stream.check()
