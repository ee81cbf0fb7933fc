"""Spread work that releases the GIL over the cores."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ContextDecorator, ExitStack, contextmanager
from functools import cached_property
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")
_NAME = "stkit-worker"


class _OneBlasThread(ContextDecorator):
    """Small products gain nothing from BLAS threads, and their rounding would depend on how many there are."""

    def __init__(self) -> None:
        self._lock, self._users, self._restore = threading.Lock(), 0, ExitStack()

    @cached_property
    def _controller(self) -> ThreadpoolController:
        return ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._restore.enter_context(self._controller.limit(limits=1, user_api="blas"))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._restore.close()


one_blas_thread = _OneBlasThread()


def n_threads() -> int:
    """The cores that this process may use, or `NUMBA_NUM_THREADS`."""
    import numba

    return numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]


def spread(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`work` on each item, in order. Nested calls add no threads."""
    if min(len(items), n_threads()) < 2 or threading.current_thread().name.startswith(_NAME):
        return [work(item) for item in items]
    with ThreadPoolExecutor(n_threads(), _NAME) as pool:
        return list(pool.map(work, items))


def blocks(length: int, size: int) -> list[slice]:
    """Consecutive slices of at most `size` that cover `length`."""
    return [slice(start, min(start + size, length)) for start in range(0, length, max(size, 1))]


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Small batches gain little from threads, which slow training tenfold when other work holds a core."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
