"""Tables, as vendors, R and spreadsheets write them."""

import csv
import gzip
import logging
import os
import re
import shutil
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from io import BytesIO, StringIO, TextIOWrapper
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import numpy as np
import pandas as pd
from scipy import sparse

from stkit.errors import InputError
from stkit.io._limits import check_size

PathLike = str | os.PathLike[str]
logger = logging.getLogger("stkit")

MISSING = ("", "NA", "NaN", "nan", "N/A", "n/a", "#N/A", "<NA>")
_BLANK = ' \t\n,;"'
_TYPESET = str.maketrans("−", "-", "\xa0\u202f")  # a minus sign, and spaces between thousands
_GROUPED = r"-?[1-9]\d{0,2}[.,]\d{3}"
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
            f"{path} cannot be read as {kind}: {cause}. Check its type, or export it again."
        ) from error


def open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def open_text(path: Path) -> IO[str]:
    """A file's text. A workbook gives its first sheet of several columns, as CSV."""
    if ".xlsx" not in path.name.lower():
        return TextIOWrapper(open_bytes(path), encoding="utf-8-sig")
    with open_bytes(path) as stream:
        return StringIO(_first_sheet(stream.read(), path))


@lru_cache(maxsize=2)  # workbooks are slow to parse, and a header is looked at several times
def _first_sheet(content: bytes, path: Path) -> str:
    options: dict[str, Any] = {"header": None, "dtype": str, "keep_default_na": False, "na_values": ""}
    sheets = pd.read_excel(BytesIO(content), None, engine="openpyxl", **options)
    filled = {name: sheet.dropna(axis=1, how="all") for name, sheet in sheets.items()}
    tables = [name for name, sheet in filled.items() if sheet.shape[1] > 1] or list(filled)[:1]
    if len(tables) > 1:
        logger.warning("%s: only the sheet %r is read, and not %s.", path, tables[0], tables[1:])
    return filled[tables[0]].to_csv(header=False, index=False, lineterminator="\n")


@contextmanager
def unzipped(path: Path) -> Iterator[Path]:
    """A path that HDF5 can open: GEO gzips such files too."""
    if path.suffix.lower() != ".gz":
        yield path
        return
    with TemporaryDirectory() as folder:
        readable = Path(folder, path.stem)
        with reading(path, "a gzip file"), open_bytes(path) as source, readable.open("wb") as copy:
            shutil.copyfileobj(source, copy)
        yield readable


def plain(name: object) -> str:
    """A heading without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def heading(headings: Iterable[Any], pattern: str) -> Any:
    """The first heading whose `plain` form matches `pattern`, or None."""
    return next((name for name in headings if re.fullmatch(pattern, plain(name))), None)


def examples(names: pd.Index | pd.Series | list[str], most: int = 2) -> str:
    return ", ".join(repr(str(name)) for name in islice(names, most))


def is_number(text: str) -> bool:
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
    rows = [list(map(str.strip, next(_split([line], separator)))) for line in body]
    while len(rows) > 1 and rows[0][0] and not any(rows[0][1:]) and any(rows[-1][1:]):  # a title
        del rows[0], body[0]
    if len(rows) > 1 and all(len(row) == len(rows[0]) + 1 for row in rows[1:]):
        trailing = rows[0][-1] and not any(row[-1] for row in rows[1:])
        rows[0].insert(len(rows[0]) if trailing else 0, "")  # R gives row names no heading
    skipped = lines.index(body[0])
    return separator, skipped, lines[skipped:], rows


def first_rows(path: Path) -> list[list[str]]:
    """A table's header and first few rows."""
    with reading(path, "a table"):
        if ".parquet" in path.suffixes:
            from pyarrow.parquet import read_schema

            with open_bytes(path) as stream:
                return [read_schema(stream).names]
        with open_text(path) as stream:
            return _start(stream, path)[3]


def read_table(
    path: Path, kind: str, *, known: Container[str] = (), keep: Container[str] = (), ragged: bool = False
) -> pd.DataFrame:
    """A table as text, indexed by line number. Without a header, its columns are numbered.

    A first row that holds a number or a `known` name is data. `keep` limits the table to those headings, and
    `ragged` allows rows to stop early.
    """
    with reading(path, kind):
        if ".parquet" in path.suffixes:
            with open_bytes(path) as stream:
                table = pd.read_parquet(
                    stream, columns=[name for name in first_rows(path)[0] if name in keep] or None
                )
            return table.reset_index() if table.index.name else table
        with open_text(path) as stream:
            separator, skipped, top, (first, *_) = _start(stream, path)
            headed = not first[0] or not any(is_number(cell) or cell in known for cell in first)
            names: list[Any] = first if headed else list(range(len(first)))
            wanted = [n for n, name in enumerate(names) if not keep or name in keep]
            reader: Any = _split(chain(top[headed:], stream), separator)
            lines: list[int] = []
            cells: list[str] = []
            for row in reader:
                if not (row and (row[0].strip() or "".join(row).strip())):
                    continue
                lines.append(skipped + headed + reader.line_num)
                if len(row) != len(names):
                    if "".join(row[len(names) :]).strip() or (len(row) < len(names) and not ragged):
                        raise _ragged(path, lines[-1], len(row), len(names))
                    row += [""] * len(names)
                cells += map(str.strip, map(row.__getitem__, wanted))
    if not lines:
        raise InputError(f"{path} has a header but no rows. Export it again.")
    table = _frame(np.array(cells, object).reshape(len(lines), -1), lines, [names[n] for n in wanted], path)
    table.attrs["separator"] = separator
    return table


def _frame(cells: np.ndarray, lines: Any, headings: list[Any], path: Path) -> pd.DataFrame:
    """Text without the columns that are empty and unnamed."""
    used = [bool(isinstance(name, str) and name) or any(cells[:, n]) for n, name in enumerate(headings)]
    table = pd.DataFrame(cells, lines, pd.Index(headings, object), object).loc[:, used]
    for twice in filter(None, table.columns[table.columns.duplicated()]):
        raise InputError(f"{path} has two columns named {twice!r}. Rename or remove one.")
    return table.loc[:, ~table.columns.duplicated()]


def _ragged(path: Path, line: int, found: int, expected: int) -> InputError:
    return InputError(
        f"{path}, line {line}, has {found} fields where {expected} are expected. Complete the row, and put "
        "quotes around values that hold the separator."
    )


def numbers(text: pd.Series, path: Path, separator: str | None, *, counts: bool = False) -> np.ndarray:
    """Text indexed by line number as floats. A decimal comma is read where it is unambiguous.

    Gaps are NaN, but `counts` may have none.
    """
    if pd.api.types.is_numeric_dtype(text):
        return text.to_numpy(float)

    def refuse(wrong: Any, cause: str) -> None:
        if wrong.any():
            at = np.argmax(wrong)
            raise InputError(f"{path}, line {text.index[at]}: {text.iloc[at]!r} {cause}.")

    values = text.astype(object).mask(text.isin(MISSING) | text.isna(), "nan").astype(str).astype(object)
    joined = "".join(values)
    if "," in joined or ((separator == ";" or counts) and "." in joined):
        comma, point = values.str.contains(",", regex=False), values.str.contains(".", regex=False)
        doubt = counts or values.str.fullmatch(r"\d{3}").any() or (comma.any() and separator != ";")
        if values.str.fullmatch(r"-?\d{1,3}(,\d{3})+\.\d+").any():
            values = values.str.replace(r",(?=\d{3})", "", regex=True)
        elif values.str.fullmatch(r"-?\d{1,3}(\.\d{3})+,\d+").any():
            values = values.str.replace(r"\.(?=\d{3})", "", regex=True)
        elif (comma.any() and point.any()) or (
            doubt and (values.str.fullmatch(_GROUPED) == (comma | point)).all()
        ):
            refuse(comma | point, "may hold a thousands separator. Write numbers without one, like 1234.5")
        values = values.str.replace(",", ".")
    try:
        result = values.to_numpy(float)
    except ValueError:
        result = pd.to_numeric(values.str.translate(_TYPESET), errors="coerce").to_numpy(float)
    refuse(~np.isfinite(result) & (counts | (values != "nan")), "is not a finite number. Correct it")
    return result


def read_matrix(
    path: Path, as_text: Callable[[list[str]], Container[str]]
) -> tuple[sparse.csr_matrix, list[str], np.ndarray, pd.DataFrame]:
    """A wide table, a block at a time: its numbers, all headings, which of them are text, and that text.

    The first column is text, and so are those that start with words and those that `as_text` picks.
    """
    with reading(path, "a count table"), open_text(path) as stream:
        separator, skipped, top, (head, *sample) = _start(stream, path)
        if not sample:
            raise InputError(f"{path} has a header but no rows. Export it again.")
        check_size(str(path), spots=len(head))

        def holds_words(n: int) -> bool:
            if n < len(sample[0]) and sample[0][n].isdigit():
                return False
            cells = [row[n] for row in sample if n < len(row) and row[n] not in MISSING]
            return bool(cells) and not any(map(is_number, cells))

        picked = as_text(head)
        is_text = np.array(
            [not n or not name or name in picked or holds_words(n) for n, name in enumerate(head)]
        )
        rest = (item for item in enumerate(chain(top[1:], stream), skipped + 2) if item[1].strip(_BLANK))
        lines: list[int] = []
        blocks, texts, stored = [], [], 0
        while block := dict(islice(rest, max(1, _BLOCK // len(head)))):
            values, text = _parse_block(block, is_text, separator, path)
            blocks.append(values)
            texts.append(text)
            lines += block
            stored += values.nnz
            check_size(str(path), spots=len(lines), nonzeros=stored)
        notes = _frame(np.vstack(texts), lines, [head[n] for n in np.flatnonzero(is_text)], path)
        notes.attrs["separator"] = separator
        return sparse.vstack(blocks, format="csr"), head, is_text, notes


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
    has_points = len(digits) and b"." in digits.buffers()[2].to_pybytes()
    pointed = digits.filter(compute.match_substring(digits, "."))[:100].to_pylist() if has_points else []
    maybe_thousands = pointed and all(re.fullmatch(_GROUPED, text) for text in pointed)
    if maybe_thousands or not np.isfinite(values).all():
        # The slow way reads decimal commas, and otherwise names the place.
        values = numbers(digits.to_pandas().set_axis(lines[at // width]), path, separator, counts=True)
    starts, columns = np.searchsorted(at, np.arange(len(rows) + 1) * width), np.cumsum(~is_text) - 1
    shape = len(rows), columns[-1] + 1
    matrix = sparse.csr_matrix((values, columns[at % width], starts), shape, np.float32)
    matrix.eliminate_zeros()
    text = compute.ascii_trim(fields.take(np.flatnonzero(np.tile(is_text, len(rows)))), ' "')
    return matrix.copy(), text.to_numpy(zero_copy_only=False).reshape(len(rows), is_text.sum())
