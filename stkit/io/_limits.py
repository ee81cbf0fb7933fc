"""How much stkit takes on, and whether it fits in memory."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil

from stkit.errors import InputError

LIMITS = {"spots": 20_000_000, "genes": 250_000, "slices": 2_000}
_ADVICE = (
    "Use larger bins, keep fewer genes, split the slices into several datasets, or use a larger machine."
)


def free_memory() -> int:
    """Bytes that this process can still take, within the caps of its container and its address space."""
    free = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        if (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            free.append(cap - used.vms)
        for name in ("memory.max", "memory/memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # no such file, or "max"
                free.append(int(Path("/sys/fs/cgroup", name).read_text()) - used.rss)
    return max(min(free), 0)


def estimate_memory(spots: int, genes: int, nonzeros: int) -> int:
    """Bytes that a whole run needs at its peak, counts included."""
    return 1_400_000_000 + 1_400 * int(spots) + 4_000 * int(genes) + 44 * int(nonzeros)


def check_memory(spots: int, genes: int, nonzeros: int, *, slices: int = 1, what: str = "The run") -> None:
    """Refuse, with advice, a run that is past a limit or cannot fit in the free memory."""
    check_size(what, spots=spots, genes=genes, slices=slices)
    _require(what, estimate_memory(spots, genes, nonzeros))


def check_size(what: str, *, nonzeros: int = 0, **sizes: int) -> None:
    """Refuse input that is past a limit, or whose counts cannot even be held."""
    for name, size in sizes.items():
        if size > LIMITS[name]:
            raise InputError(f"{what} has {size:,} {name}, and the limit is {LIMITS[name]:,}. {_ADVICE}")
    _require(what, 8 * int(nonzeros))


def _require(what: str, needed: int) -> None:
    if needed and needed > (free := free_memory()):
        raise InputError(
            f"{what} needs about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free. {_ADVICE}"
        )
