"""Rows from CSV and TSV, as spreadsheets save them. Every value stays text."""

import copy
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron_grpo.data.prompt_format import fold
from megatron_grpo.data.prompts import Rows
from megatron_grpo.data.readers.csv_header import Header
from megatron_grpo.data.readers.text_files import read_lines
from megatron_grpo.data.readers.tsv_quotes import has_plain_quotes
from megatron_grpo.errors import InputError

MAX_CELL_CHARACTERS = 16 << 20
MAX_LINE = 64 << 20  # characters
_HEADER_WITHIN = 50  # lines
_QUOTED = re.compile(r'"[^"]*"')
_DELIMITERS = ",;\t|"


def read_csv(path: Path, columns: Sequence[str], usual_delimiter: str) -> Rows:
    """The header is the first line that has all of `columns`, which also settles the delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    lines = _lines(path)
    head = list(itertools.islice(lines, _HEADER_WITHIN))
    if not any(line.strip() for line in head):
        return
    skipped, delimiter = _find_header(path, head, columns, usual_delimiter)
    quotes_are_text = delimiter == "\t" and has_plain_quotes(path, _lines(path), skipped)
    (lines,) = itertools.tee(itertools.chain(head[skipped:], lines), 1)  # a copy of it looks ahead
    last, read = head[skipped], skipped  # the last line that was read, and its number

    def counted() -> Iterator[str]:
        nonlocal last, read
        for last in lines:
            read += 1
            yield last

    def open_table() -> Iterator[list[str]]:
        """Each of several joined tables is spaced as its own header is."""
        spaced = _is_spaced(last, itertools.islice(copy.copy(lines), _HEADER_WITHIN), delimiter)
        return csv.reader(
            counted(),
            delimiter=delimiter,
            skipinitialspace=spaced,
            quoting=csv.QUOTE_NONE if quotes_are_text else csv.QUOTE_MINIMAL,
            strict=True,
        )

    line, reader = read + 1, open_table()
    try:
        header = Header(next(reader), columns)
        line = read + 1
        while (cells := next(reader, None)) is not None:
            if "".join(cells).strip():
                if header.follow(cells):
                    reader = open_table()
                else:
                    yield line, _record(header.names, cells, delimiter)
            line = read + 1
    except csv.Error as error:
        if "field limit" in str(error):
            cause = f"a cell may hold {MAX_CELL_CHARACTERS:,} characters at most; is a quote left open?"
        else:
            hint = 'a cell that starts with " must end with one, and double those inside'
            cause = f"cannot read this row ({error}); {hint}"
        raise InputError(f"{path}:{line}: {cause}") from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{path}:{line}: {error}") from None


def _lines(path: Path) -> Iterator[str]:
    return (line.lstrip("\ufeff\x1a") for line in read_lines(path, MAX_LINE))


def _record(names: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
        hint = f"; put a cell that has {delimiter!r} in it in double quotes" if len(cells) > len(names) else ""
        raise ValueError(f"the header has {len(names)} cells, and this row {len(cells)}{hint}")
    record = dict(zip(names, cells, strict=False))
    record.pop("", None)  # an index column
    return record


def _is_spaced(first: str, later: Iterator[str], delimiter: str) -> bool:
    """Whether the space in a header such as `a, b` belongs to the delimiter, in every row."""
    rows = (_QUOTED.sub('""', line).rstrip().rstrip(delimiter) for line in itertools.chain([first], later))
    header = next(rows)
    spaces = header.count(f"{delimiter} ")
    if 0 < spaces < header.count(delimiter):  # a slip in one name, unless the rows have it too
        return all(f"{delimiter} " in row for row in rows if row)
    return spaces > 0


def _find_header(path: Path, head: list[str], columns: Sequence[str], usual: str) -> tuple[int, str]:
    widest: tuple[int, list[str]] = (0, [])
    for index, line in enumerate(head):
        splits = {delimiter: _split(line, delimiter) for delimiter in usual + _DELIMITERS}
        fitting = [delimiter for delimiter, cells in splits.items() if set(columns) <= set(map(fold, cells))]
        if fitting:
            return index, max(fitting, key=lambda delimiter: len(splits[delimiter]))
        names = max(([cell for cell in cells if cell.strip()] for cells in splits.values()), key=len)
        if len(widest[1]) < min(len(names), 2):  # the first line that looks like a table
            widest = index, names
    raise InputError(
        f"{path}:{widest[0] + 1}: found no header with the column {' and '.join(map(repr, columns))}; this line has "
        f"{', '.join(widest[1]):.200}. Add a header, or set data.prompt_key to the column with the prompts"
    )


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
