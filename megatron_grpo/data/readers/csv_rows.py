"""Rows from CSV and TSV, as spreadsheets save them. Every value stays text."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from megatron_grpo.data.prompt_format import fold
from megatron_grpo.data.prompts import Rows
from megatron_grpo.data.readers.csv_header import Header
from megatron_grpo.data.readers.text_files import read_lines
from megatron_grpo.errors import InputError

MAX_CELL_CHARACTERS = 16 << 20
MAX_LINE = 64 << 20  # characters
_HEADER_WITHIN = 50  # lines
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_NUMBER = re.compile(r"-?\d++(?:[.,]\d++)*+")
_DELIMITERS = ",;\t|"


def read_csv(path: Path, columns: Sequence[str], usual_delimiter: str) -> Rows:
    """The header is the first line that has all of `columns`, which also settles the delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    head = list(islice(_lines(path), _HEADER_WITHIN))
    if not any(line.strip() for line in head):
        return
    skipped, delimiter = _find_header(path, head, columns, usual_delimiter)
    quotes_are_text = delimiter == "\t" and _has_plain_quotes(path, skipped)
    last, read = head[skipped], skipped  # the last line that was read, and its number

    def counted() -> Iterator[str]:
        nonlocal last, read
        for last in islice(_lines(path), skipped, None):
            read += 1
            yield last

    def open_table() -> Iterator[list[str]]:
        """Each of several joined tables is spaced as its own header is."""
        return csv.reader(
            lines,
            delimiter=delimiter,
            skipinitialspace=_is_spaced(last, delimiter),
            quoting=csv.QUOTE_NONE if quotes_are_text else csv.QUOTE_MINIMAL,
            strict=True,
        )

    line, lines = read + 1, counted()
    try:
        reader = open_table()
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


def _is_spaced(header: str, delimiter: str) -> bool:
    """Whether the space in a header such as `a, b` belongs to the delimiter."""
    header = _QUOTED.sub('""', header).rstrip().rstrip(delimiter)
    if not header.startswith(f"{delimiter} "):
        header = header.lstrip(delimiter)  # pandas puts its index before a spaced header, with no space
    if 0 < (spaces := header.count(f"{delimiter} ")) < header.count(delimiter):
        raise ValueError(
            f"only some of this header's {delimiter!r} have a space after them, so it is unclear whether such a space "
            "is part of a cell; write the header with a space after all of them, or after none"
        )
    return spaces > 0


def _has_plain_quotes(path: Path, skipped: int) -> bool:
    """Whether quotes are text in a TSV file. Spreadsheets quote a cell as they do in CSV, and scripts do not.

    A file that reads both ways is refused.
    """
    numbered = islice(enumerate(_lines(path), 1), skipped, None)
    header = next(numbered)[1].rstrip().split("\t")
    if any(name.lstrip().startswith('"') for name in header):
        return False
    is_text, needless, with_comma, bare_commas = False, [], [], set()
    for number, line in numbered:
        cells = line.rstrip("\n").split("\t")
        if line.strip() and (len(cells) < len(header) or "".join(cells[len(header) :]).strip()):
            return False  # a quoted cell spans tabs or lines
        for column, cell in enumerate(cells):
            if not cell.startswith('"'):
                if "," in cell and "," in _NUMBER.sub("", cell):
                    bare_commas.add(column)
            elif (quoted := _QUOTED.match(cell)) and quoted.end() < len(cell):
                is_text = True  # as in `"Hi" means?`
            elif quoted and '"' in quoted[1]:
                return False  # only a program that encloses cells doubles a quote
            elif not quoted and len(header) == 1:
                return False  # with no tabs to count, this is the only sign of a cell that spans lines
            elif quoted and "," in cell:
                with_comma.append((number, column, cell))
            elif cell != '""':
                needless.append((number, column, cell))
    # Excel quotes a cell for its comma, but then it quotes all such cells.
    needless += [place for place in with_comma if place[1] in bare_commas]
    if needless and not is_text:
        number, _, cell = min(needless)
        raise InputError(
            f"{path}:{number}: the quotes in {cell!r:.60} may be text, or may enclose the cell. If they enclose it, "
            'put the names in the header in quotes too. To keep them, write """Hi""" for "Hi", or use JSON Lines'
        )
    return is_text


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
