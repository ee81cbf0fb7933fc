"""Run independent tasks in this process or on Dask, and skip the pairs that an earlier run finished."""

import logging
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from itertools import islice
from operator import call
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from stkit._core.threads import spread
from stkit.errors import InputError
from stkit.pipeline._cache import fingerprint, keep, recall, source_hashes
from stkit.pipeline._workspace import Workspace
from stkit.registration import pair
from stkit.registration.transform import Transform

logger = logging.getLogger(__name__)

Task = Callable[[], Any]


class ClusterError(InputError):
    """The cluster cannot do the work."""


class Pool:
    """Runs tasks in this process."""

    def check(self, folder: Path) -> None:
        """Refuse to go on unless tasks can run and see `folder`."""

    def finished(self, tasks: Iterable[Task], at_once: int = 1) -> Iterator[tuple[int, Any]]:
        """Each task's number and result, as they finish. One that kills its workers gives a `ClusterError`.

        This process runs `at_once` tasks side by side; a cluster runs one on each of its threads.
        """
        waiting = enumerate(tasks)
        while batch := dict(islice(waiting, at_once)):
            results = dict(zip(batch, spread(call, list(batch.values())), strict=True))
            batch.clear()  # before the next tasks load their counts
            yield from results.items()


class _DaskPool(Pool):
    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address, self._checked = client, address, set[str]()

    def check(self, folder: Path) -> None:
        self._folder = folder
        with self._watching():
            self._threads()

    def finished(self, tasks: Iterable[Task], at_once: int = 1) -> Iterator[tuple[int, Any]]:
        from distributed import KilledWorker

        waiting, running = enumerate(tasks), dict[Any, int]()
        changed = threading.Event()
        while True:
            with self._watching():
                free = self._threads() - len(running)
            # No task queues behind another, so none is blamed for a worker that another killed.
            for number, task in islice(waiting, max(free, 0)):
                running[future := self._submit(task)] = number
                future.add_done_callback(lambda _: changed.set())
            if not running:
                return
            changed.wait(1)
            changed.clear()
            for future in [future for future in running if future.done()]:
                try:
                    with self._watching():
                        result = future.result()
                except KilledWorker:
                    result = ClusterError("It killed its workers. They probably need more memory.")
                yield running.pop(future), result

    def _submit(self, task: Task) -> Any:
        """Tasks travel as bytes, so that the scheduler needs no stkit. A pair's are as large as its counts."""
        import cloudpickle
        import dask

        sent = cloudpickle.dumps(task)
        with self._watching(), dask.config.set({"distributed.admin.large-graph-warning-threshold": "1PB"}):
            return self._client.submit(lambda sent: pickle.loads(sent)(), sent, pure=False)

    def _threads(self) -> int:
        """How many tasks can run at once. Waits for a first worker, and checks each new one."""
        import dask

        patience = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        deadline = time.monotonic() + patience
        if not (threads := self._client.nthreads()):
            logger.info("Waiting up to %.0f s for a worker at %s", patience, self._address)
        while not (threads := threads or self._client.nthreads()):
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"The Dask scheduler at {self._address} has no workers. Start some with `dask worker`, or wait "
                    "longer by setting DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT, for example to 1h."
                )
            time.sleep(0.2)
        if new := threads.keys() - self._checked:
            self._check_workers(list(new))
        return sum(threads.values())

    def _check_workers(self, workers: list[str]) -> None:
        def fault(marker: str, expected: list[str]) -> str:  # local, so that Dask sends its code
            from importlib import import_module
            from pathlib import Path

            try:
                same = import_module("stkit.pipeline._cache").source_hashes() == expected
            except ImportError:
                same = False
            if not same:
                return "does not have this stkit. Install the same version there"
            return "" if Path(marker).exists() else "cannot see the output folder. Choose one that all share"

        with NamedTemporaryFile(dir=self._folder / ".stkit") as marker:
            found = self._client.run(fault, marker.name, source_hashes(), workers=workers, on_error="ignore")
        for worker, message in found.items():
            if message:
                raise ClusterError(f"The Dask worker {worker} {message}.")
        self._checked |= found.keys()

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._client.status == "running" and not isinstance(error, CancelledError | OSError):
                raise
            raise ClusterError(
                f"The Dask scheduler at {self._address} was lost. Start it again; the same command resumes."
            ) from error


@contextmanager
def connect(workers: int | None, scheduler: str | None) -> Iterator[Pool]:
    """This process, a new local cluster of `workers` processes, or the cluster at `scheduler`."""
    if workers is None and scheduler is None:
        yield Pool()
        return
    if workers is not None and (scheduler or workers < 1):
        raise InputError("Give either a positive number of workers or a scheduler's address.")
    try:
        from distributed import Client, LocalCluster
    except ImportError:
        raise InputError("Workers need Dask. In stkit's folder, run: pip install '.[cluster]'") from None

    def is_news(record: logging.LogRecord) -> bool:
        return not record.exc_info  # Dask logs a traceback for a lost scheduler, which ClusterError explains

    with ExitStack() as stack:
        logging.getLogger("distributed.client").addFilter(is_news)
        stack.callback(logging.getLogger("distributed.client").removeFilter, is_news)
        if workers:
            local = LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                memory_limit=0,
            )
            scheduler = stack.enter_context(local).scheduler_address
        try:
            client = stack.enter_context(Client(scheduler, timeout=15, set_as_default=False))
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at {scheduler}. Run `dask scheduler`.") from error
        yield _DaskPool(client, str(scheduler))


def resumable(pool: Pool, workspace: Workspace, at_once: int, tasks: Iterable[partial]) -> Iterator[Any]:
    """The results of alignment tasks in order, each saved as soon as it is known."""
    paths: list[Path] = []
    missing: list[Path] = []

    def unfinished() -> Iterator[partial]:
        for task in tasks:
            paths.append(workspace.entry("pair", fingerprint(task)))
            if recall(paths[-1]) is None:
                missing.append(paths[-1])
                yield task

    pool.check(workspace.folder)
    given = 0
    for number, result in pool.finished(unfinished(), at_once):
        if isinstance(result, ClusterError):
            raise ClusterError(f"A pair of slices could not be aligned. {result}")
        keep(missing[number], _to_arrays(result))
        while given < len(paths) and (stored := recall(paths[given])) is not None:
            given += 1
            yield _from_arrays(stored)
    yield from (_from_arrays(recall(path)) for path in paths[given:])


def _to_arrays(value: Any) -> Any:
    """A result of `stkit.registration.pair` as nested dictionaries that HDF5 can hold."""
    if isinstance(value, Transform):
        return {"type": "Transform", "parts": value.to_arrays()}
    if is_dataclass(value):
        parts = {field.name: _to_arrays(getattr(value, field.name)) for field in fields(value)}
        return {"type": type(value).__name__, "parts": parts}
    return value


def _from_arrays(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    if stored["type"] == "Transform":
        return Transform.from_arrays(stored["parts"])
    parts = {name: _from_arrays(part) for name, part in stored["parts"].items()}
    return getattr(pair, stored["type"])(**parts)
