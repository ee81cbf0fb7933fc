"""What the topics of a report share.

A topic is a module with `findings` and `methods`, which yield sentences, and sections, which yield items for
`pl.show`. Sentences come from the stored record, never from the options. `findings` reads neither X nor `obsm`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import wraps
from typing import Any

import numpy as np
import pandas as pd

from stkit import keys, pl
from stkit.errors import InputError
from stkit.pl import Results, page

Items = Iterator[Any]


class Concern(str):
    """A finding that needs a look."""


def section(build: Callable[..., Items]) -> Callable[..., list[Any]]:
    """Collect a section's items. Where a result is missing, the section ends with a note that says why."""

    @wraps(build)
    def built(*data: Any, **options: Any) -> list[Any]:
        items: list[Any] = []
        try:
            items.extend(build(*data, **options))
        except InputError as missing:
            items.append(page.text(missing, "note"))
        return items

    return built


def listed(names: Iterable[Any], noun: str = "") -> str:
    """Names in a sentence, such as "3 and 5" or, with a noun, "domains 3 and 5"."""
    words = [str(name) for name in names]
    noun += "s " if noun and len(words) > 1 else " "
    words[6:] = [f"{len(words) - 6} more"] if len(words) > 7 else words[6:]
    return noun.lstrip() + " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def counted(count: int, noun: str) -> str:
    """Such as "1 pair", or "1,200 genes"."""
    return f"{count:,} {noun}{'s' * int(count != 1)}"


def heading(title: str, badge: str = "") -> page.Html:
    """A heading within a section."""
    return page.text(page.Html(f"{page.text(title, 'name', 'span')} {badge}"), "heading", "h3")


def table(frame: pd.DataFrame, name: str, **options: Any) -> Items:
    """A table, and what its methods and columns mean."""
    yield page.table(frame.reset_index(drop=True), name=name, **options)
    if meaning := pl.explain([*frame.get("method", ()), *frame.columns]):
        yield meaning


def maps(results: Results, color: Any, most: int, *, among: Sequence[str] = (), **options: Any) -> Items:
    """Every slice, or `most` of them spread along the series."""
    names = list(among or results.slices)
    places = np.linspace(0, len(names) - 1, np.clip(most, 1, len(names))).round().astype(int)
    shown = [names[place] for place in places]
    columns = {1: 2, 2: 2, 3: 3, 6: 3, 4: 4, 7: 4, 8: 4}.get(len(shown), 5)
    size = {2: 340, 3: 285, 4: 215, 5: 172}[columns]
    yield pl.spatial(results.adata, color, slices=shown, columns=columns, size=size, **options)
    if len(shown) < len(names):
        yield f"{len(shown)} of {len(names)} slices, spread along the series. The dashboard shows any slice."


def is_first_release(results: Results) -> bool:
    """Whether stkit 0.2 made the stored tables. It ran other tests, and its runs record no count of edits."""
    return "edits" not in results.run


def edits(results: Results, status: str = "current", *, since_run: bool = False) -> pd.DataFrame:
    """People's edits of the domains, or only those that the stored tables do not take in."""
    log = results.record.get("edits", pd.DataFrame(columns=["kind", "status"]))
    log = log.iloc[results.run.get("edits", 0) if since_run else 0 :]
    return log[(log["status"] == status) & (log["kind"] != "landmark")]


def set_aside(results: Results) -> list[str]:
    """Slices that were compared with others, and joined to none."""
    if not len(pairs := results.record.get(keys.ALIGNMENT, {}).get("pairs", ())):
        return []
    compared, joined = ({*own["a"], *own["b"]} for own in (pairs, pairs[pairs["stacked"]]))
    return [name for name in results.slices if name in compared - joined]
