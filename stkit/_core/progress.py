"""Progress bars, in terminals and notebooks but not in logs."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tqdm import tqdm

from stkit._core.threads import Item, Result, spread


# Without ipywidgets, tqdm.auto warns in a notebook and then takes it for a log file.
def progress(title: str, items: Iterable[Any] | None = None, total: int | None = None) -> tqdm:
    """A bar over `items`, or one to update `total` times. Bars share a line, as notebooks have no cursor."""
    in_notebook = "ipykernel.zmqshell" in sys.modules
    return tqdm(items, title, total, leave=False, position=0, disable=False if in_notebook else None)


def tracked(title: str, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`work` on each item, on all cores, with a bar."""
    with progress(title, total=len(items)) as bar:

        def counted(item: Item) -> Result:
            result = work(item)
            bar.update()
            return result

        return spread(counted, items)
