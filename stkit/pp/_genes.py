"""Match genes between slices by ID and symbol."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access
from stkit.errors import InputError

ENSEMBL = re.compile(r"^(ENS[A-Z]*G\d+)(?:\.\d+)?$")
_ID_COLUMN = re.compile(r"(?i)(gene|feature|ensembl)[ ._]?ids?|ensembl|accession")
_SYMBOL_COLUMN = re.compile(r"(?i)(.*gene|feature)[ ._]?(symbol|name)s?|symbols?")


def shared_genes(a: AnnData, b: AnnData) -> tuple[np.ndarray, np.ndarray]:
    """Column numbers in `a` and in `b` of the genes that both measure, in the order of `a`.

    Genes match by ID, then by symbol, then by symbol in any letter case, wherever the match is one to one.
    """
    of_a, of_b = _access.common_genes(a), _access.common_genes(b)
    tables = [a.var.iloc[of_a], b.var.iloc[of_b]]
    in_a, in_b = match_genes(tables, names=["the first slice", "the second slice"])
    return of_a[in_a], of_b[in_b]


def match_genes(tables: Sequence[pd.DataFrame], *, names: Sequence[str]) -> list[np.ndarray]:
    """Row numbers, in each of several `var` tables, of the genes in all. `names` is for error messages."""
    places = union_columns(tables, names)
    shared = np.flatnonzero(np.bincount(np.concatenate(places)) == len(tables))
    return [pd.Index(columns).get_indexer(shared) for columns in places]


def union_columns(
    tables: Sequence[pd.DataFrame], names: Sequence[str], *, allow_disjoint: bool = False
) -> list[np.ndarray]:
    """For each `var` table, its genes' places in the union of all, which is in order of first appearance."""
    if all(table.index.equals(tables[0].index) for table in tables):
        return [np.arange(len(table)) for table in tables]
    if not allow_disjoint and all(
        is_row_numbers(table.index) and not symbol_column(table) for table in tables
    ):
        raise InputError(f"The genes of {names[0]} are numbered, so they cannot be matched. Give them names.")
    spellings = [_spellings(table) for table in tables]
    # A slice that has both IDs and symbols links those that have only one of them.
    hub = int(np.argmax([(spelling != "").any(axis=1).sum() for spelling in spellings]))
    union, places = spellings[hub], []
    shared = np.arange(len(tables[hub]))
    for number, spelling in enumerate(spellings):
        columns = np.arange(len(tables[hub])) if number == hub else _match(spelling, union)
        new = columns < 0
        columns[new] = union.shape[1] + np.arange(new.sum())
        union = np.hstack([union, spelling[:, new]])
        places.append(columns)
        shared = np.intersect1d(shared, columns)
        if not (len(shared) or allow_disjoint):
            some, others = (", ".join(map(str, tables[i].index[:3])) for i in (hub, number))
            raise InputError(
                f"No gene is shared by all slices: {names[hub]} has {some}, and {names[number]} has "
                f"{others}. Use one kind of name, or add var['gene_ids'] or var['gene_symbols']."
            )
    renumbered = pd.factorize(np.concatenate(places))[0]
    return np.split(renumbered, np.cumsum([len(table) for table in tables[:-1]]))


def symbol_column(var: pd.DataFrame) -> str | None:
    """The column of `var` that holds gene symbols, if there is one."""
    return next((name for name in var if _SYMBOL_COLUMN.fullmatch(str(name))), None)


def is_row_numbers(names: pd.Index | pd.Series) -> bool:
    """Whether the names only count up from 0 or 1, as pandas and R name rows."""
    return len(names) > 0 and any(
        all(str(name) == str(n) for n, name in enumerate(names, start)) for start in (0, 1)
    )


def _spellings(var: pd.DataFrame) -> np.ndarray:
    """Rows of each gene's ID, symbol, name and symbol in any case: most certain first, empty where unknown."""
    own = var.index.astype(str).tolist()

    def filled(column: str | None, defaults: list[str]) -> list[str]:
        if column is None:
            return defaults
        texts = var[column].astype("string").fillna("").tolist()
        return [text or default for text, default in zip(texts, defaults, strict=True)]

    ensembl = [name if name[:3] == "ENS" and ENSEMBL.match(name) else "" for name in own]
    id_column = next((name for name in var if _ID_COLUMN.fullmatch(str(name))), None)
    ids = [text and ENSEMBL.sub(r"\1", text) for text in filled(id_column, ensembl)]
    plain_names = ["" if is_id else name for name, is_id in zip(own, ensembl, strict=True)]
    symbols = filled(symbol_column(var), plain_names)
    return np.array([ids, symbols, own, [symbol.casefold() for symbol in symbols]], object)


def _match(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The column of `theirs` for each column of `ours`, or -1: one to one, by each spelling in turn."""
    match, free = np.full(ours.shape[1], -1), np.ones(theirs.shape[1], bool)
    for our_names, their_names in zip(ours, theirs, strict=True):
        left, right = _unambiguous(our_names, match < 0), _unambiguous(their_names, free)
        found = pd.Index(their_names[right], object).get_indexer(pd.Index(our_names[left], object))
        match[left[found >= 0]] = right[found[found >= 0]]
        free[match[match >= 0]] = False
    return match


def _unambiguous(names: np.ndarray, unmatched: np.ndarray) -> np.ndarray:
    """The unmatched genes whose name no other unmatched gene has."""
    genes = np.flatnonzero(unmatched & (names != ""))
    return genes[~pd.Index(names[genes], object).duplicated(keep=False)]
