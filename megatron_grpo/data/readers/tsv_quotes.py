"""Spreadsheets quote a tab-separated cell as they do in CSV. Scripts do not, and there a quote is just text."""

import itertools
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from megatron_grpo.errors import InputError

logger = logging.getLogger(__name__)

_CLOSED = re.compile(r'"((?:[^"]|"")*+)"')
_MARK = re.compile(r"\W")  # what a program may quote a cell for
_NUMBER = re.compile(r"-?\d++(?:[.,]\d++)*+")  # which a spreadsheet leaves bare
_SAMPLED_LINES = 10_000  # for what the cells without quotes hold
_KEEP = 'To keep them, double each and enclose the cell, as in """Hi""", or use JSON Lines'


def has_plain_quotes(path: Path, lines: Iterator[str], skipped: int) -> bool:
    """Whether quotes are text in the table that starts after `skipped` lines.

    One that reads both ways gets a warning if a program may have quoted it so, and is refused otherwise.
    """
    numbered = itertools.islice(enumerate(lines, 1), skipped, None)
    header = next(numbered)[1].rstrip().split("\t")
    if any(name.lstrip().startswith('"') for name in header):
        return False
    is_text = False
    bare: dict[int, set[str]] = defaultdict(set)  # by column, the characters of its text without quotes
    quoted: dict[tuple[int, frozenset[str]], tuple[int, str]] = {}  # the first cell with each column and marks
    opened: dict[int, tuple[int, str]] = {}  # by column, the first cell whose quote does not close in it
    for number, line in numbered:
        cells = line.rstrip("\n").split("\t")
        if line.strip() and (len(cells) < len(header) or "".join(cells[len(header) :]).strip()):
            return False  # a quoted cell spans tabs or lines
        for column, cell in enumerate(cells):
            if not cell.startswith('"'):
                if number <= _SAMPLED_LINES and (text := _NUMBER.sub("", cell)):
                    bare[column].update(text)
            elif not (closed := _CLOSED.match(cell)):
                if len(header) == 1:
                    return False  # with no tabs to count, this is the only sign of a cell that spans lines
                opened.setdefault(column, (number, cell))
            elif closed.end() < len(cell):
                is_text = True
            elif '"' in closed[1]:
                return False
            elif closed[1]:
                quoted.setdefault((column, frozenset(_MARK.findall(closed[1]))), (number, cell))
    if is_text:
        return True
    # Only in the last column does a cell of several lines, such as indented code, look like whole rows.
    unexplained = [place for column, place in opened.items() if column < len(header) - 1]
    unexplained += [place for (column, marks), place in quoted.items() if column in bare and marks <= bare[column]]
    if unexplained:
        raise InputError(f"{_doubt(path, *min(unexplained))}. {_KEEP}; otherwise remove them")
    if unusual := [*opened.values(), *(place for (_, marks), place in quoted.items() if "," not in marks)]:
        logger.warning("%s. They are taken to enclose it. %s.", _doubt(path, *min(unusual)), _KEEP)
    return False


def _doubt(path: Path, number: int, cell: str) -> str:
    return f"{path}:{number}: the quotes in {cell!r:.60} may be text, or may enclose the cell"
