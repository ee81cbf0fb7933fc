"""Spread work that releases the GIL over the cores."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numba

Item = TypeVar("Item")
Result = TypeVar("Result")
_NAME = "stkit-worker"


def spread(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`work` on each item, in order. `NUMBA_NUM_THREADS` caps the threads, and nested calls add none."""
    if len(items) < 2 or threading.current_thread().name.startswith(_NAME):
        return [work(item) for item in items]
    with ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS, _NAME) as pool:  # type: ignore[attr-defined]
        return list(pool.map(work, items))


def blocks(length: int, size: int) -> list[slice]:
    """Consecutive slices of at most `size` that cover `length`."""
    return [slice(start, min(start + size, length)) for start in range(0, length, max(size, 1))]
