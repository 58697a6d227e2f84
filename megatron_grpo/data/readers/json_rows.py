"""Rows from JSON Lines, a JSON list of objects, or one object that holds a table."""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from megatron_grpo.chat.parsing.arguments import is_nested_beyond, without_repeats
from megatron_grpo.data.prompts import Rows
from megatron_grpo.data.readers.json_layouts import require_no_table, rows_of
from megatron_grpo.data.readers.text_files import MAX_FILE_BYTES, read_lines
from megatron_grpo.errors import InputError

MAX_LINE = 256 << 20  # characters; a .json file is often one line, so it has only the limit on files
MAX_DEPTH = 64
_TOO_DEEP = f"a row may nest {MAX_DEPTH} levels at most"
_BLANK = " \t\r\n\ufeff\x1a"  # joined files have a byte-order mark in the middle; DOS ends with Ctrl-Z
_FILLED = re.compile(f"[^{_BLANK}]")
_DECODER = json.JSONDecoder(object_pairs_hook=without_repeats, strict=False)


def read_json(path: Path, columns: Sequence[str]) -> Rows:
    """The content decides between the layouts, since .json and .jsonl are both used for both."""
    suffixes = set(map(str.lower, path.suffixes))
    lines = partial(read_lines, path, MAX_FILE_BYTES if ".json" in suffixes else MAX_LINE)
    head = list(itertools.islice(filter(None, (line.strip(_BLANK) for line in lines())), 2))
    if len(head) == 2 and all(line.startswith("{") for line in head) and not head[0].endswith("["):
        return _read_lines(path, lines(), columns)
    return _read_document(path, "".join(lines()), columns, is_a_line=len(head) == 1 and ".json" not in suffixes)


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


def _read_document(path: Path, text: str, columns: Sequence[str], is_a_line: bool) -> Rows:
    """Walks the outer list itself, so that each row has a line. The rows within one object are numbered from 1."""
    first = position = _skip_blanks(text, 0)
    line, counted, is_in_list = 1, 0, False
    try:
        while position < len(text) or is_in_list:
            if text.startswith("]" if is_in_list else "[", position):
                position, is_in_list = _skip_blanks(text, position + 1), not is_in_list
                continue
            start = position
            line, counted = line + text.count("\n", counted, start), start
            record, end = _DECODER.raw_decode(text, start)
            _check_row(record, text[start:end])
            position = _skip_blanks(text, end)
            if start == first and position == len(text):
                for line, row in enumerate(rows_of(record, columns, is_a_line), 1):
                    _check_row(row, "")
                    yield line, row
                return
            require_no_table(record, columns)
            yield line, record
            if is_in_list and text.startswith(",", position):
                position = _skip_blanks(text, position + 1)
            elif is_in_list and not text.startswith("]", position):
                raise json.JSONDecodeError("Expecting ','", text, position)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}:{getattr(error, 'lineno', line)}: {_cause(error)}") from None


def _skip_blanks(text: str, start: int) -> int:
    return filled.start() if (filled := _FILLED.search(text, start)) else len(text)


def _check_row(record: Any, text: str) -> None:
    if not isinstance(record, dict):
        raise ValueError(f'a row must be an object such as {{"prompt": "..."}}, not {record!r:.60}')
    if text.count("[") + text.count("{") > MAX_DEPTH and is_nested_beyond(record, MAX_DEPTH):
        raise ValueError(_TOO_DEEP)


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 20, error.pos - error.colno + 1) : error.pos + 20].partition("\n")[0]
        return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}, near {near!r}"
    return _TOO_DEEP if isinstance(error, RecursionError) else str(error)
