"""What a JSON file that is one object holds: a table as pandas writes it, a list of rows under a key, or one row."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from megatron_grpo.data.prompt_format import fold

Record = dict[str, Any]

_NAME_FOR_ROWS = re.compile(
    r"(.*[ _-])?(data|dataset|train|test|eval|validation|entries|queries"
    r"|(row|record|item|sample|example|instance|prompt|question|problem|task|exercise)s)"
)
_PROMPT_COLUMNS = {"prompt", "question", "problem", "q", "query", "instruction"}
_COLUMNS_OF_ROWS = _PROMPT_COLUMNS | {"answer", "messages"}
_ONE_ROW = "If the whole object is one row, put it in [ ]"


def table_rows(document: Record, columns: Sequence[str]) -> Iterable[Record] | None:
    """The rows, if `document` is a table. `columns` make the prompt. Raises ValueError if it is unclear."""
    prompt_values = [value for key, value in document.items() if fold(key) in columns]
    if len(prompt_values) < len(columns):
        return _split_rows(document) or _indexed_rows(document, columns)
    values = list(document.values())
    if _share_an_index(values):  # orient="columns"
        return ({name: column[index] for name, column in document.items()} for index in values[0])
    if not all(isinstance(value, list | dict) and value and not _is_chat(value) for value in prompt_values):
        return None
    has_text = any(_is_prompt(item) for value in prompt_values for item in _items(value))
    if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):  # a dict of lists
        if has_text or len(values) > 1:
            return (dict(zip(document, row, strict=True)) for row in zip(*values, strict=True))
    elif has_text:
        sizes = (f"{key} has {len(value) if isinstance(value, list | dict) else 1}" for key, value in document.items())
        raise ValueError(
            f"this object looks like a table stored by column, but its columns do not match: {', '.join(sizes):.200}. "
            f"Give each column one value for each row. {_ONE_ROW}"
        )
    return None


def key_of_rows(document: Record, columns: Sequence[str]) -> str | None:
    """The key that holds the rows, as in {"data": [...]}. Raises ValueError if `document` could also be one row."""
    if columns[0] not in map(fold, document):
        lists = [key for key, value in document.items() if _is_rows(value)]
        return lists[0] if len(lists) == 1 else None
    for key, value in document.items():
        if fold(key) not in columns and _may_hold_rows(key, value, columns):
            count = len(value) if isinstance(value, list) else max(map(len, _tables(value)))
            raise ValueError(
                f"this object has both the column {columns[0]!r} and {count:,} row(s) under {key!r}. If those are the "
                f"rows, save them alone, as a list of objects; text for all of them goes in data.prompt_template. "
                f"{_ONE_ROW}"
            )
    return None


def may_be_a_row(record: Record, columns: Sequence[str]) -> bool:
    """Whether the only line of a JSON Lines file is a row, as its name says, and not plainly a table."""
    values = {fold(key): value for key, value in record.items()}
    if not values.keys() >= set(columns) or _is_numbered_table(record, columns):
        return False
    for key, value in values.items():
        if key in columns:
            if key in _PROMPT_COLUMNS and isinstance(value, list) and any(map(_is_prompt, value)):
                return False
        elif _NAME_FOR_ROWS.fullmatch(key) and _is_rows(value) and columns[0] in map(fold, value[0]):
            return False
    return True


def require_no_table(record: Record, columns: Sequence[str]) -> None:
    """Refuse a table in place of a row that is one of several, or that stands in [ ]."""
    if _is_numbered_table(record, columns):
        raise ValueError(
            "this row looks like a whole table, as pandas' to_json() writes it; give each table a file of its own, "
            "or write them with orient='records', lines=True. If it is one row, add a column such as an id"
        )


def _is_numbered_table(record: Record, columns: Sequence[str]) -> bool:
    index = next(iter(record.values()), None)
    if not (isinstance(index, dict) and all(map(str.isdigit, index)) and _share_an_index(list(record.values()))):
        return False
    cells = (cell for key, column in record.items() if fold(key) in columns for cell in column.values())
    return any(not isinstance(cell, list | dict) or _is_chat(cell) for cell in cells)


def _share_an_index(values: list[Any]) -> bool:
    return all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values)


def _may_hold_rows(key: str, value: Any, columns: Sequence[str]) -> bool:
    is_named = bool(_NAME_FOR_ROWS.fullmatch(fold(key)))
    if _is_rows(value):
        return is_named or not {*columns, *_COLUMNS_OF_ROWS}.isdisjoint(map(fold, value[0]))
    if isinstance(value, dict):  # a table stored by column, or its splits
        return bool(_tables(value)) and (is_named or columns[0] in map(fold, value))
    return is_named and isinstance(value, list) and any(isinstance(item, str | list) for item in value)


def _tables(value: Record) -> list[Any]:
    return [inner for inner in value.values() if isinstance(inner, list | dict) and inner and not _is_chat(inner)]


def _split_rows(document: Record) -> list[Record] | None:
    """orient="split"."""
    names, rows = document.get("columns"), document.get("data")
    if not (isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows)):
        return None
    names = list(map(str, names))
    if len(set(names)) < len(names):
        raise ValueError("a name is given twice under 'columns'")
    for number, row in enumerate(rows, 1):
        if len(row) != len(names):
            raise ValueError(f"there are {len(names)} names under 'columns', and {len(row)} values in row {number}")
    return [dict(zip(names, row, strict=True)) for row in rows]


def _indexed_rows(document: Record, columns: Sequence[str]) -> list[Record] | None:
    """orient="index"."""
    rows = list(document.values())
    if rows and all(isinstance(row, dict) for row in rows):
        # A list of texts there would be a table in a wrapper, not a row's prompt.
        prompt_values = [value for key, value in rows[0].items() if fold(key) in columns]
        if len(prompt_values) == len(columns) and any(
            not isinstance(value, list | dict) or _is_chat(value) for value in prompt_values
        ):
            return rows
    return None


def _items(value: list[Any] | Record) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or _is_chat(value)


def _is_chat(value: Any) -> bool:
    return _is_objects(value) and "role" in map(fold, value[0])


def _is_rows(value: Any) -> bool:
    return _is_objects(value) and "role" not in value[0]


def _is_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
