"""Rows from JSON Lines, a JSON list of objects, or one object that holds a table."""

import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_grpo.data.prompts import Rows
from megatron_grpo.data.readers.json_layouts import key_of_rows, may_be_a_row, require_no_table, table_rows
from megatron_grpo.data.readers.text_files import MAX_FILE_BYTES, read_lines
from megatron_grpo.errors import InputError

logger = logging.getLogger(__name__)

MAX_LINE = 256 << 20  # characters; a .json file is often one line, so it has only the limit on files
MAX_DEPTH = 64
_TOO_DEEP = f"a row may nest {MAX_DEPTH} levels at most"
_BLANK = " \t\r\n\ufeff\x1a"  # joined files have a byte-order mark in the middle; DOS ends with Ctrl-Z
_SPACE = re.compile(f"[{_BLANK}]*")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {key!r} is given twice")
            seen.add(key)
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, strict=False)


def read_json(path: Path, columns: Sequence[str]) -> Rows:
    """The content decides between the layouts, since .json and .jsonl are both used for both."""
    lines = read_lines(path, MAX_FILE_BYTES if ".json" in map(str.lower, path.suffixes) else MAX_LINE)
    head: list[str] = []
    filled: list[str] = []
    for line in lines:
        head.append(line)
        filled += [stripped] if (stripped := line.strip(_BLANK)) else []
        if len(filled) == 2:
            break
    if len(filled) == 2 and all(line.startswith("{") for line in filled) and not filled[0].endswith("["):
        return _read_lines(path, itertools.chain(head, lines), columns)
    is_one_line = len(filled) == 1 and not {".jsonl", ".ndjson"}.isdisjoint(map(str.lower, path.suffixes))
    return _Document(path, "".join(itertools.chain(head, lines)), columns, is_one_line).rows()


def _read_lines(path: Path, lines: Iterable[str], columns: Sequence[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        if text := line.strip(_BLANK):
            try:
                record, end = _DECODER.raw_decode(text)
                if end < len(text) and text[end:].strip() != ",":
                    raise json.JSONDecodeError("text after the row", text, end)
                _check_row(record, text)
                require_no_table(record, columns)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}:{number}: {_cause(error)}") from None
            yield number, record


def _check_row(record: Any, text: str) -> None:
    if not isinstance(record, dict):
        raise ValueError(f'a row must be an object such as {{"prompt": "..."}}, not {text:.60}')
    if text.count("[") + text.count("{") > MAX_DEPTH:
        level: list[Any] = [record]
        for _ in range(MAX_DEPTH):
            children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
            level = [child for child in children if isinstance(child, dict | list)]
        if level:
            raise ValueError(_TOO_DEEP)


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 20, error.pos - error.colno + 1) : error.pos + 20].partition("\n")[0]
        return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}, near {near!r}"
    return _TOO_DEEP if isinstance(error, RecursionError) else str(error)


def _is_plainly_a_row(record: dict[str, Any], columns: Sequence[str]) -> bool:
    try:
        return table_rows(record, columns) is None and key_of_rows(record, columns) is None
    except ValueError:
        return False


class _Document:
    """Walks the outer brackets itself, so that each row has a line number."""

    def __init__(self, path: Path, text: str, columns: Sequence[str], is_one_line: bool) -> None:
        """`is_one_line`: of a file whose name says JSON Lines."""
        self._path, self._text, self._columns, self._is_one_line = path, text, columns, is_one_line
        self._position = self._counted = 0
        self._line = 1

    def rows(self) -> Rows:
        try:
            while mark := self._peek():
                yield from self._list() if mark == "[" else self._object()
        except json.JSONDecodeError as error:
            raise InputError(f"{self._path}:{error.lineno}: {_cause(error)}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self._path}:{self._line}: {_cause(error)}") from None

    def _object(self) -> Iterator[tuple[int, Any]]:
        start = self._position
        line, record = self._row()
        if self._peek() or _SPACE.fullmatch(self._text, 0, start) is None:  # one of several
            require_no_table(record, self._columns)
            yield line, record
            return
        if self._is_one_line and may_be_a_row(record, self._columns):
            if not _is_plainly_a_row(record, self._columns):
                logger.warning("%s: its one line is read as one row; if it holds a table, name it .json.", self._path)
            yield line, record
            return
        if (table := table_rows(record, self._columns)) is not None:
            yield from enumerate(table, 1)
            return
        if (key := key_of_rows(record, self._columns)) is None:
            yield line, record
            return
        self._position, self._counted, self._line = start, start, line  # {"data": [...]}: go back for the list
        while self._take("{,") and self._value() != key:
            self._take(":")
            self._value()
        self._take(":")
        yield from self._list()
        self._position = len(self._text)

    def _list(self) -> Iterator[tuple[int, Any]]:
        self._take("[")
        while self._peek() != "]":
            line, record = self._row()
            require_no_table(record, self._columns)
            yield line, record
            if self._peek() != "]":
                self._take(",")
        self._take("]")

    def _row(self) -> tuple[int, Any]:
        self._peek()
        start = self._position
        self._line += self._text.count("\n", self._counted, start)
        self._counted = start
        record = self._value()
        _check_row(record, self._text[start : self._position])
        return self._line, record

    def _value(self) -> Any:
        self._peek()
        value, self._position = _DECODER.raw_decode(self._text, self._position)
        return value

    def _peek(self) -> str:
        space = _SPACE.match(self._text, self._position)
        self._position = space.end() if space else self._position
        return self._text[self._position : self._position + 1]

    def _take(self, marks: str) -> str:
        if not (mark := self._peek()) or mark not in marks:
            raise json.JSONDecodeError(f"Expecting {marks!r}", self._text, self._position)
        self._position += 1
        return mark
