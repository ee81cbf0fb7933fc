"""Run independent tasks in this process or on Dask, and skip the pairs that an earlier run finished."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from tqdm import tqdm

from stkit.errors import InputError
from stkit.pipeline._workspace import Workspace, fingerprint, keep, recall
from stkit.registration.pair import PairAlignment
from stkit.registration.transform import Transform

Pool = Callable[[Sequence[partial]], Iterator[tuple[int, Any]]]  # yields numbered results as they finish


def in_process(tasks: Sequence[partial]) -> Iterator[tuple[int, Any]]:
    """One task after another."""
    return enumerate(task() for task in tasks)


@contextmanager
def connect(workers: int | None, scheduler: str | None) -> Iterator[Pool]:
    """This process, a new local cluster of `workers` processes, or the cluster at `scheduler`."""
    if workers is None and scheduler is None:
        yield in_process
        return
    if workers is not None and (scheduler or workers < 1):
        raise InputError("Give either a positive number of workers or a scheduler's address.")
    try:
        from distributed import Client, KilledWorker, LocalCluster, as_completed
    except ImportError:
        raise InputError("Workers need Dask. In stkit's folder, run: pip install '.[cluster]'") from None

    def on_cluster(tasks: Sequence[partial]) -> Iterator[tuple[int, Any]]:
        futures = {client.submit(task, pure=False): number for number, task in enumerate(tasks)}
        for future in as_completed(futures, loop=client.loop):
            try:
                yield futures.pop(future), future.result()
            except KilledWorker:
                raise InputError(
                    "One task killed several workers, probably for lack of memory. Give them more."
                ) from None

    with ExitStack() as stack:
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
            raise InputError(
                f"No Dask scheduler answers at {scheduler}. Start one with `dask scheduler`."
            ) from error
        yield on_cluster


def resumable(pool: Pool, workspace: Workspace, tasks: Sequence[partial]) -> list[Any]:
    """Results of alignment tasks, each saved as soon as it is known."""
    paths = [workspace.entry("pair", fingerprint(task)) for task in tasks]
    results = [recall(path) for path in paths]
    missing = [number for number, result in enumerate(results) if result is None]
    finished = pool([tasks[number] for number in missing])
    for position, result in tqdm(
        finished, "Aligning", len(missing), unit="pair", delay=2, leave=False, disable=None
    ):
        parts = (
            vars(result)
            if isinstance(result, PairAlignment)
            else {"transform": result[0], "agreement": result[1]}
        )
        results[missing[position]] = stored = parts | {"transform": parts["transform"].to_arrays()}
        keep(paths[missing[position]], stored)
    return [_restore(result or {}) for result in results]


def _restore(stored: dict[str, Any]) -> Any:
    parts: dict[str, Any] = {**stored, "transform": Transform.from_arrays(stored["transform"])}
    return PairAlignment(**parts) if "plan" in parts else (parts["transform"], parts["agreement"])
