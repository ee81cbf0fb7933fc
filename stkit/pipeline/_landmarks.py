"""Landmarks from a file, stored with the folder's edits so that later runs use them too."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from anndata import AnnData

from stkit import _access, io
from stkit.errors import InputError
from stkit.io._text import numbers, plain, read_table
from stkit.tl._align_pair import LANDMARK_COLUMNS, check_landmarks

_EDITOR = "stkit run --landmarks"


def add_landmarks(adata: AnnData, folder: Path, path: Path) -> None:
    """Put the file's landmarks in the place of those from any earlier file. Clicked ones stay."""
    table = read_table(path, "a table of landmarks").rename(columns=plain)
    a, b, *columns = (_access.lookup(table, plain(name), str(path)) for name in LANDMARK_COLUMNS)
    places = np.column_stack([numbers(column, path) for column in columns])
    marks = [{first: xy[:2], second: xy[2:]} for first, second, xy in zip(a, b, places, strict=True)]
    links = _access.consecutive(adata)
    edits, is_stored = io.Edits(adata, folder), True
    for link in {tuple(sorted(mark)) for mark in marks}:
        if link not in links and link[::-1] not in links:
            raise InputError(f"{path} has landmarks on {link}. Name two consecutive slices of one specimen.")
        given = check_landmarks([[mark[name] for mark in marks if set(mark) == set(link)] for name in link])
        stored = np.hstack(edits.landmarks(*link)).tolist()
        is_stored &= all(row in stored for row in np.hstack(list(given)).tolist())
    history = edits.history()
    earlier = np.sum((history["who"] == _EDITOR) & (history["status"] == "current"))
    if not (is_stored and earlier == len(marks)):
        for link in links:
            with suppress(InputError):  # nothing is left to undo
                while True:
                    edits.undo(who=_EDITOR, pair=link)
        for mark in marks:
            edits.add_landmark(mark, who=_EDITOR)
