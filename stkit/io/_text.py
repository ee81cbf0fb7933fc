"""Tables, as vendors, R and spreadsheets write them."""

import csv
import gzip
import logging
import os
import re
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from io import BytesIO, StringIO, TextIOWrapper
from itertools import chain, compress, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow
from pyarrow import compute
from scipy import sparse

from stkit.errors import InputError
from stkit.io._limits import check_size

PathLike = str | os.PathLike[str]
logger = logging.getLogger("stkit")

MISSING = ("", "NA", "NaN", "nan", "N/A", "n/a", "#N/A", "<NA>")
_BLANK = ' \t\n,;"'
_TITLE = re.compile(r'("[^"]*"|[^\t;,]+|[^\t]+\t|[^\t;]+;)[\s;,"]*')  # a line with its first field alone
_BLOCK = 1_000_000  # fields held as text at a time


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a parser raises into one message about the file."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_file() and not path.stat().st_size:
        raise InputError(f"{path} is empty. Download or export it again.")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(Variable|Observation) names are not unique")
            yield
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, so it is not {kind}. Save it as 'CSV UTF-8'.") from error
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory. Use larger bins or a larger machine.") from error
    except Exception as error:  # each parser has its own, from EOFError to SyntaxError
        cause = " ".join(str(error).split())[:200]
        advice = "Check its type, or export it again."
        raise InputError(f"{path} cannot be read as {kind}: {cause}. {advice}") from error


def unzipped(path: Path) -> Any:
    """What a reader of binary files can open: GEO gzips those too."""
    return BytesIO(gzip.decompress(path.read_bytes())) if path.suffix.lower() == ".gz" else path


def open_text(path: Path) -> IO[str]:
    """A file's text. A workbook gives its first sheet of several columns, as CSV."""
    if ".xlsx" in path.name.lower():
        return StringIO(_first_sheet(path, path.read_bytes()))
    return TextIOWrapper(gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb"), "utf-8-sig")


@lru_cache(maxsize=2)  # workbooks are slow to parse, and a header is looked at several times
def _first_sheet(path: Path, _content: bytes) -> str:
    sheets = pd.read_excel(unzipped(path), None, engine="openpyxl", header=None, dtype=str, na_filter=False)
    filled = {name: sheet.loc[:, (sheet != "").any()] for name, sheet in sheets.items()}
    first, *others = [name for name, sheet in filled.items() if sheet.shape[1] > 1] or list(filled)[:1]
    if others:
        logger.warning("%s: only the sheet %r is read, and not %s.", path, first, others)
    return filled[first].to_csv(header=False, index=False, lineterminator="\n")


def plain(name: object) -> str:
    """A heading without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def composed(text: Any) -> Any:
    """A column or index of text in one spelling for what looks alike: composed accents and plain spaces."""
    return text.str.normalize("NFC").str.replace("\xa0", " ")


def heading(headings: Iterable[Any], pattern: str) -> Any:
    """The first heading whose `plain` form matches `pattern`, or None."""
    return next((name for name in headings if re.fullmatch(pattern, plain(name))), None)


def examples(names: Iterable[Any], most: int = 2) -> str:
    return ", ".join(repr(str(name)) for name in islice(names, most))


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+−]?[\d.,\xa0]*\d\.?([eE][-+]?\d+)?", text))


def _split(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


@contextmanager
def _open_table(path: Path, kind: str) -> Iterator[tuple[str, list[list[str]], int, Iterator[str]]]:
    """A table's separator and first rows, the number of its first line, and its lines from that one on."""
    with reading(path, kind), open_text(path) as stream:
        top = list(islice(stream, 30))
        filled = [line for line in top if line.strip(_BLANK) and not line.startswith("#")]
        if not filled:
            raise InputError(f"{path} is empty. Download or export it again.")
        if "\0" in "".join(top):
            raise InputError(f"{path} is binary, not a text table. Save it as 'CSV UTF-8'.")
        start = next((n for n, line in enumerate(filled) if not _TITLE.fullmatch(line)), 0)
        sniffer = csv.Sniffer()
        sniffer.preferred = list("\t;, ")
        separator = sniffer.sniff(filled[start][:1000], "\t;, ").delimiter
        head, *rows = (list(map(str.strip, row)) for row in _split(filled[start : start + 9], separator))
        if rows and all(len(row) == len(head) + 1 for row in rows):
            trailing = head[-1] and not any(row[-1] for row in rows)
            head.insert(len(head) if trailing else 0, "")  # R gives row names no heading
        skipped = top.index(filled[start])
        yield separator, [head, *rows], skipped + 1, chain(top[skipped:], stream)


def first_rows(path: Path) -> list[list[str]]:
    """A text table's header and first few rows."""
    with _open_table(path, "a table") as (_, rows, _, _):
        return rows


def read_table(
    path: Path, kind: str, *, known: Container[str] = (), keep: Callable = list, ragged: bool = False
) -> pd.DataFrame:
    """A table as text, indexed by line number. Without a header, its columns are numbered.

    A first row that holds a number or a `known` name is data. `keep` picks from the list of headings, and
    `ragged` allows rows to stop early.
    """
    if ".parquet" in path.suffixes:
        with reading(path, kind):
            table = pd.read_parquet(unzipped(path))
        table = table.reset_index() if table.index.name else table
        return table[keep(list(table))]
    with _open_table(path, kind) as (separator, (first, *_), start, lines):
        headed = not first[0] or not any(is_number(cell) or cell in known for cell in first)
        names: list[Any] = first if headed else list(range(len(first)))
        wanted = np.flatnonzero(pd.Index(names).isin(keep(names))).tolist()
        reader, numbered, cells = _split(lines, separator), [], []
        for row in islice(reader, headed, None):
            if "".join(row).strip():
                numbered.append(start - 1 + reader.line_num)
                if len(row) != len(names):
                    row = _fitted(row, len(names), ragged, f"{path}, line {numbered[-1]}")
                cells += [row[n].strip() for n in wanted]
    return _frame(cells, numbered, [names[n] for n in wanted], path, separator)


def _fitted(row: list[str], width: int, ragged: bool, place: str) -> list[str]:
    """A row of exactly `width` fields."""
    if "".join(row[width:]).strip() or (len(row) < width and not ragged):
        raise InputError(
            f"{place}, has {len(row)} fields where {width} are expected. Complete the row, and put quotes "
            "around values that hold the separator."
        )
    return row[:width] + [""] * (width - len(row))


def _frame(cells: list[str], lines: list[int], headings: list[Any], path: Path, sep: str) -> pd.DataFrame:
    """Text without the columns that are empty and unnamed."""
    if not lines:
        raise InputError(f"{path} has a header but no rows. Export it again.")
    table = pd.DataFrame(np.array(cells, object).reshape(len(lines), -1), lines, headings, object)
    table = table.loc[:, [bool(isinstance(name, str) and name) or any(text) for name, text in table.items()]]
    for twice in filter(None, table.columns[table.columns.duplicated()]):
        raise InputError(f"{path} has two columns named {twice!r}. Rename or remove one.")
    table.attrs["separator"] = sep
    return table.loc[:, ~table.columns.duplicated()]


def read_matrix(path: Path, is_text: np.ndarray) -> tuple[sparse.csr_matrix, pd.DataFrame]:
    """The numbers of a wide table, read a block at a time, and the columns that `is_text` marks."""
    with _open_table(path, "a count table") as (separator, (head, *_), start, lines):
        rest = (item for item in islice(enumerate(lines, start), 1, None) if item[1].strip(_BLANK))
        blocks, cells = [], []
        numbered: list[int] = []
        while block := dict(islice(rest, 1 + _BLOCK // len(head))):
            values, text = _parse(block, is_text, separator, path)
            blocks.append(values)
            cells.extend(text)
            numbered.extend(block)
            check_size(str(path), spots=max(len(numbered), len(head)), nonzeros=sum(b.nnz for b in blocks))
        notes = _frame(cells, numbered, list(compress(head, is_text)), path, separator)
        return sparse.vstack(blocks, format="csr"), notes


def _parse(block: dict[int, str], is_text: np.ndarray, separator: str, path: Path) -> tuple[Any, list[str]]:
    """The numbers and the text of some numbered lines. numpy's and Python's parsers take 2 to 5 times as long."""
    width, columns = len(is_text), np.cumsum(~is_text) - 1
    rows = compute.split_pattern(pyarrow.array([line.rstrip("\n") for line in block.values()]), separator)
    if (rows.value_lengths().to_numpy() != width).any():  # quotes may hold a separator
        quoted = zip(block, _split(block.values(), separator), strict=False)
        rows = pyarrow.array(_fitted(row, width, False, f"{path}, line {n}") for n, row in quoted)
        if len(rows) < len(block):
            line = next(n for n, text in block.items() if text.count('"') % 2)
            raise InputError(f"{path}, line {line}, has a line break inside a cell. Remove it.")
    fields, in_text = rows.flatten(), np.tile(is_text, len(rows))
    at = np.flatnonzero(np.asarray(compute.not_equal(fields, "0")) & ~in_text)
    starts = np.searchsorted(at, np.arange(len(rows) + 1) * width)
    filled = pd.Series(fields.take(at), np.repeat(list(block), np.diff(starts)), "string[pyarrow]")
    stored = numbers(filled, path, counts=True), columns[at % width], starts
    values = sparse.csr_matrix(stored, (len(rows), columns[-1] + 1), np.float32)
    values.eliminate_zeros()
    return values.copy(), compute.ascii_trim(fields.take(np.flatnonzero(in_text)), ' "').to_pylist()


def numbers(column: pd.Series, path: Path, *, counts: bool = False) -> np.ndarray:
    """A column of `read_table` as floats. A decimal comma is read where it is unambiguous.

    Gaps are NaN, but `counts` may have none.
    """
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(float)
    codes, distinct = column.astype("string[pyarrow]").array.factorize(use_na_sentinel=False)
    text = compute.utf8_trim(pyarrow.array(distinct).fill_null(""), ' "')
    text = compute.replace_substring_regex(compute.replace_substring(text, "−", "-"), "[\xa0\u202f]", "")

    def has(pattern: str) -> np.ndarray:
        return np.asarray(compute.match_substring_regex(text, pattern))

    def refuse(wrong: np.ndarray, cause: str) -> None:
        for at in np.flatnonzero(wrong[codes]) if wrong.any() else ():
            raise InputError(f"{path}, line {column.index[at]}: {column.iloc[at]!r} {cause}.")

    comma, point, semicolons = has(","), has(r"\."), column.attrs.get("separator") == ";"
    if comma.any() or (point.any() and (counts or semicolons)):
        doubt = counts or has(r"^\d{3}$").any() or (comma.any() and not semicolons)
        grouped = has(r"^-?[1-9]\d{0,2}[.,]\d{3}$") == comma | point  # each could be a fraction, or thousands
        if both := [a for a, b in (",.", ".,") if has(rf"^-?\d{{1,3}}([{a}]\d{{3}})+[{b}]\d+$").any()]:
            text = compute.replace_substring_regex(text, rf"[{both[0]}](\d{{3}})", r"\1")
        elif (comma.any() and point.any()) or (doubt and grouped.all()):
            refuse(comma | point, "may hold a thousands separator. Write numbers without one, like 1234.5")
        text = compute.replace_substring(text, ",", ".")
    valid = has(r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$")
    refuse(~valid & (counts | ~has(f"^({'|'.join(MISSING)})$")), "is not a finite number. Correct it")
    return np.asarray(compute.if_else(valid, text, "nan").cast(pyarrow.float64()))[codes]
