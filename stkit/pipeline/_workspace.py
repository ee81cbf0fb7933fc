"""An output folder: its lock, and the ledger of the files that runs wrote there."""

import json
import logging
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from stkit import io
from stkit._core.threads import spread
from stkit.errors import InputError
from stkit.io._store import file_hash

logger = logging.getLogger(__name__)

_WRITING = "being written"


class Workspace:
    """Everything that a run keeps for later runs is under `.stkit` in its folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._own = folder, folder / ".stkit"
        self._used: set[Path] = set()
        self.ledger: dict[str, dict[str, Any]] = {}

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
            raise InputError(f"Another run is writing to {folder}. Wait, or choose another folder.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from error
        try:
            for place in (folder, workspace._own, workspace._own / "steps"):
                for abandoned in place.glob(".stkit-" + "?" * 8):  # from `io.atomic` in a run that was killed
                    shutil.rmtree(abandoned, ignore_errors=True)
            workspace.ledger = _read_ledger(workspace._own / "files.json")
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
            if not self._is_free(name):
                is_known = "hash" in self.ledger.get(name, {})
                cause = "has changed since stkit wrote it" if is_known else "was not written by a stkit run"
                raise InputError(
                    f"{self.folder / name} {cause}, and a run would replace it. Move it, or choose another folder."
                )

    def _is_free(self, name: str) -> bool:
        path, known = self.folder / name, self.ledger.get(name, {}).get("hash")
        if path.is_symlink() or path.is_dir():
            return False
        return not path.exists() or known in (_WRITING, file_hash(path))

    def withdraw(self, *, but: Collection[str] = ()) -> None:
        """Remove what earlier runs wrote, in their datasets' folders too. Edited files are only set aside."""
        for name, entry in list(self.ledger.items()):
            if name in but:
                continue
            if entry.get("dataset"):
                self.withdraw_dataset(name)
            elif "hash" in entry and self._is_free(name):
                (self.folder / name).unlink(missing_ok=True)
            elif "hash" in entry:
                self.set_aside(name)
            self._record(name, key=None, hash=None, dataset=None)

    def withdraw_dataset(self, name: str) -> None:
        """Remove the results of one of a cohort's datasets. Its edits and finished steps stay."""
        if (self.folder / name / ".stkit").is_dir():
            with Workspace.open(self.folder / name) as dataset:
                dataset.withdraw()

    def add_dataset(self, name: str) -> None:
        """Note that the folder `name` belongs to this cohort."""
        self._record(name, dataset=True)

    def set_aside(self, name: str) -> None:
        """Rename a file that shows earlier results, but may hold someone's work."""
        targets = (self.folder / f"outdated{number if number > 1 else ''}_{name}" for number in count(1))
        target = (self.folder / name).rename(next(path for path in targets if not path.exists()))
        logger.warning("%s shows earlier results. It is now %s.", name, target.name)

    def is_current(self, key: str, *names: str) -> bool:
        """Whether these files, already checked, were all written from `key`."""
        found = [(self.ledger.get(name, {}), (self.folder / name).exists()) for name in names]
        return all(record.get("key") == key and exists == ("hash" in record) for record, exists in found)

    @contextmanager
    def writing(self, key: str, *names: str, **notes: Any) -> Iterator[None]:
        """Replace these files, or remove those that the block does not write, and record them as ours.

        `notes` stay in the ledger, also when the files are written again or withdrawn.
        """
        self.check_free(*names)
        paths = [self.folder / name for name in names]
        before = {path: _stamp(path) for path in paths if path.exists()}
        for name in names:
            self._record(name, key=None, hash=_WRITING)
        finished = {}
        try:
            yield
            for path, stamp in before.items():
                if _stamp(path) == stamp:
                    path.unlink()
            finished = {"key": key, **notes}
        finally:
            hashes = spread(lambda path: file_hash(path) if path.exists() else None, paths)
            for name, digest in zip(names, hashes, strict=True):
                self._record(name, hash=digest, **finished)

    def _record(self, name: str, **changes: Any) -> None:
        """Change a name's entry in the ledger. None removes a field."""
        entry = self.ledger.get(name, {}) | changes
        self.ledger[name] = {field: value for field, value in entry.items() if value is not None}
        with io.atomic(self._own / "files.json") as temporary:
            temporary.write_text(json.dumps(self.ledger, indent=1))


def _read_ledger(path: Path) -> dict[str, dict[str, Any]]:
    """The entries that name something directly in the folder."""
    try:
        entries = json.loads(path.read_text()).items() if path.exists() else ()
    except (ValueError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged. Delete it and the earlier results, or choose another folder."
        ) from error
    return {name: entry for name, entry in entries if Path(name).name == name != ".."}


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_ino, path.stat().st_mtime_ns
