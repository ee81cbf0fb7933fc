"""Delimited text, as vendors, R and spreadsheets write it."""

import csv
import gzip
import logging
import os
import re
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import TextIOWrapper
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
from scipy import sparse

from stkit.errors import InputError
from stkit.io._limits import check_size

PathLike = str | os.PathLike[str]
logger = logging.getLogger("stkit")

MISSING = ("", "NA", "NaN", "nan", "N/A", "n/a", "#N/A", "<NA>")
# Column names, after `plain`, that hold names and not measurements
NAME_COLUMN = re.compile(
    r"unnamed0|index|rownames?|v1|(cell|spot|bead|entity|gene|feature)?(barcode|symbol)?(id|name|number)?s?"
)
_BLANK = ' \t\n,;"'
_TYPESET = str.maketrans("−", "-", "\xa0\u202f")  # a minus sign, and spaces between thousands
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
        raise InputError(
            f"{path} cannot be read as {kind}: {cause}. It may be truncated or of another type; "
            "download or export it again."
        ) from error


def open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def open_text(path: Path) -> IO[str]:
    return TextIOWrapper(open_bytes(path), encoding="utf-8-sig")


def plain(name: object) -> str:
    """A column name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+−]?[\d.,\xa0]*\d\.?([eE][-+]?\d+)?", text))


def _split(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _start(stream: IO[str], path: Path) -> tuple[str, int, list[str], list[list[str]]]:
    """The separator, the number of title and comment lines, and the table's first lines and first rows."""
    lines = list(islice(stream, 30))
    if any("\0" in line for line in lines):
        raise InputError(f"{path} is binary, not a text table. Save it as 'CSV UTF-8'.")
    body = [line for line in lines if line.strip(_BLANK) and not line.startswith(("#", "sep="))][:9]
    if not body:
        raise InputError(f"{path} is empty. Download or export it again.")
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in body[-3:]]
    everywhere = [mark for mark in "\t;," if all(mark in line for line in unquoted)]
    separator = [*everywhere, *(mark for mark in "\t;, " if mark in "".join(unquoted)), ","][0]
    rows = [[cell.strip() for cell in next(_split([line], separator))] for line in body]
    while len(rows) > 1 and rows[0][0] and not any(rows[0][1:]) and any(rows[-1][1:]):  # a title
        del rows[0], body[0]
    if len(rows) > 1 and all(len(row) == len(rows[0]) + 1 for row in rows[1:]):
        trailing = rows[0][-1] and not any(row[-1] for row in rows[1:])
        rows[0].insert(len(rows[0]) if trailing else 0, "")  # R gives row names no heading
    skipped = lines.index(body[0])
    return separator, skipped, lines[skipped:], rows


def read_table(
    path: Path, kind: str, *, known: Container[str] = (), keep: re.Pattern | None = None, ragged: bool = False
) -> pd.DataFrame:
    """A table as text, indexed by line number, with `plain` column names, or numbers if it has no header.

    A first row that holds a number or a `known` name is data. `keep` limits a wide table to the matching
    columns, and `ragged` allows rows to stop early.
    """
    with reading(path, kind):
        if ".parquet" in path.suffixes:
            with open_bytes(path) as stream:
                table = pd.read_parquet(stream)
            return (table.reset_index() if table.index.name else table).rename(columns=plain)
        with open_text(path) as stream:
            separator, skipped, top, (first, *_) = _start(stream, path)
            headed = not first[0] or not any(_is_number(cell) or cell in known for cell in first)
            names: list[Any] = [plain(cell) for cell in first] if headed else list(range(len(first)))
            wanted = list(range(len(names)))
            if keep and headed and len(names) > 8:
                wanted = sorted({0, *(names.index(name) for name in names if keep.fullmatch(name))})
            reader: Any = _split(chain(top[headed:], stream), separator)
            lines, cells = [], []
            for row in reader:
                if not (row and (row[0].strip() or "".join(row).strip())):
                    continue
                lines.append(skipped + headed + reader.line_num)
                if len(row) != len(names):
                    if "".join(row[len(names) :]).strip() or (len(row) < len(names) and not ragged):
                        raise _ragged(path, lines[-1], len(row), len(names))
                    row += [""] * len(names)
                cells += [row[n].strip() for n in wanted]
    if not lines:
        raise InputError(f"{path} has a header but no rows. Export it again.")
    table = pd.DataFrame(np.array(cells, object).reshape(len(lines), -1), lines, [names[n] for n in wanted])
    table = table.loc[:, [bool(name and headed) or any(column) for name, column in table.items()]]
    for twice in filter(None, table.columns[table.columns.duplicated()]):
        raise InputError(f"{path} has two columns named {twice!r}. Rename or remove one.")
    table = table.loc[:, ~table.columns.duplicated()]
    table.attrs["separator"] = separator
    return table


def _ragged(path: Path, line: int, found: int, expected: int) -> InputError:
    return InputError(
        f"{path}, line {line}, has {found} fields where {expected} are expected. The file is truncated, or a "
        "value holds the separator without quotes. Export it again."
    )


def numbers(text: pd.Series, path: Path, separator: str | None, *, gaps: bool = True) -> np.ndarray:
    """Text indexed by line number as floats, NaN in gaps. A decimal comma is read where it is unambiguous."""
    if pd.api.types.is_numeric_dtype(text):
        return text.to_numpy(float)

    def refuse(wrong: Any, cause: str) -> None:
        if wrong.any():
            at = np.argmax(wrong)
            raise InputError(f"{path}, line {text.index[at]}: {text.iloc[at]!r} {cause}.")

    values = text.mask(text.isin(MISSING), "nan")
    joined = "".join(values)
    if "," in joined or (separator == ";" and "." in joined):
        comma, point = values.str.contains(",", regex=False), values.str.contains(".", regex=False)
        grouped = values.str.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}")
        doubt = values.str.fullmatch(r"\d{3}").any() or not gaps or (comma.any() and separator != ";")
        if values.str.fullmatch(r"-?\d{1,3}(,\d{3})+\.\d+").any():
            values = values.str.replace(r",(?=\d{3})", "", regex=True)
        elif values.str.fullmatch(r"-?\d{1,3}(\.\d{3})+,\d+").any():
            values = values.str.replace(r"\.(?=\d{3})", "", regex=True)
        elif (comma.any() and point.any()) or (doubt and (grouped == (comma | point)).all()):
            refuse(comma | point, "may hold a thousands separator. Write numbers without one, like 1234.5")
        values = values.str.replace(",", ".")
    try:
        result = values.to_numpy(float)
    except ValueError:
        result = pd.to_numeric(values.str.translate(_TYPESET), errors="coerce").to_numpy(float)
    refuse(~np.isfinite(result) & ~(gaps & (values == "nan")), "is not a finite number. Correct it")
    return result


def read_matrix(
    path: Path, notes: Callable[[Container[str]], list[str]]
) -> tuple[sparse.csr_matrix, pd.Index, pd.DataFrame]:
    """A table of numbers, a block at a time: its values, their headings, and its text columns.

    A first column of names is text, and so are the columns that `notes` picks from the `plain` headings.
    """
    with reading(path, "a count table"), open_text(path) as stream:
        separator, skipped, top, (head, *sample) = _start(stream, path)
        if not sample:
            raise InputError(f"{path} has a header but no rows. Export it again.")
        check_size(str(path), spots=len(head))
        names = [plain(name) for name in head]
        picked = {"", *notes(set(names))}

        def holds_text(n: int) -> bool:
            words = (not _is_number(row[n]) for row in sample if n < len(row) and row[n] not in MISSING)
            if n == 0:
                return bool(NAME_COLUMN.fullmatch(names[0])) or any(words)
            return next(words, False) and all(words)

        is_text = np.array([name in picked or holds_text(n) for n, name in enumerate(names)])
        headings = pd.Index(head, dtype=object)[~is_text]
        if headings.empty or (headings.has_duplicates and all(map(_is_number, headings))):
            raise InputError(f"{path} is not a count table. It needs one row of names, and numbers below it.")
        lines = (item for item in enumerate(chain(top[1:], stream), skipped + 2) if item[1].strip(_BLANK))
        blocks, texts, stored = [], [], 0
        while block := dict(islice(lines, max(1, _BLOCK // len(head)))):
            values, text = _parse_block(block, is_text, separator, path)
            blocks.append(values)
            texts.append(text)
            stored += values.nnz
            check_size(str(path), spots=sum(map(len, texts)), nonzeros=stored)
        table = pd.DataFrame(np.vstack(texts), columns=np.array(names)[is_text].tolist())
        table = table.loc[:, ~table.columns.duplicated()].map(lambda cell: cell.strip(' "'))
        return sparse.vstack(blocks, format="csr"), headings, table


def _parse_block(
    block: dict[int, str], is_text: np.ndarray, separator: str, path: Path
) -> tuple[sparse.csr_matrix, np.ndarray]:
    """The numbers and the text of some numbered lines. Most fields are "0", and those are never converted."""
    import pyarrow
    from pyarrow import compute

    lines, width = np.array(list(block)), len(is_text)
    rows = compute.split_pattern(pyarrow.array([line.rstrip("\n") for line in block.values()]), separator)
    if (rows.value_lengths().to_numpy() != width).any():  # perhaps quotes hold a separator
        rows = pyarrow.array(_split(block.values(), separator))
        for line, found in zip(lines, rows.value_lengths().to_numpy(), strict=False):
            if found != width:
                raise _ragged(path, line, found, width)
    fields = rows.flatten()
    filled = compute.not_equal(fields, "0").to_numpy(zero_copy_only=False).reshape(-1, width)
    at = np.flatnonzero(filled & ~is_text)
    digits, values = compute.ascii_trim(fields.take(at), ' "'), np.array([np.nan])
    with suppress(ValueError):
        values = digits.cast(pyarrow.float32()).to_numpy(zero_copy_only=False, writable=True)
    if not np.isfinite(values).all() or (separator == ";" and (values % 1).any()):
        # The slow way reads decimal commas, and otherwise names the place.
        values = numbers(digits.to_pandas().set_axis(lines[at // width]), path, separator, gaps=False)
    starts, columns = np.searchsorted(at, np.arange(len(rows) + 1) * width), np.cumsum(~is_text) - 1
    matrix = sparse.csr_matrix(
        (values, columns[at % width], starts), (len(rows), columns[-1] + 1), np.float32
    )
    matrix.eliminate_zeros()
    text = fields.take(np.flatnonzero(np.tile(is_text, len(rows))))
    return matrix.copy(), text.to_numpy(zero_copy_only=False).reshape(len(rows), is_text.sum())
