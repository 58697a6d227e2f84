"""The rows of a JSON file that is one object: a table as pandas writes it, a list of rows under a key, or one row."""

from collections.abc import Iterable, Sequence
from typing import Any

from megatron_grpo.data.prompt_format import fold

Record = dict[str, Any]


def rows_of(document: Record, columns: Sequence[str], is_a_line: bool) -> Iterable[Record]:
    """Raises ValueError if the object could be either one row or a table.

    `columns` make the prompt. `is_a_line` means that it is the only line of a file whose name says JSON Lines.
    """
    values, prompts = list(document.values()), _prompt_values(document, columns)
    if len(prompts) < len(columns):
        return _split_rows(document) or _indexed_rows(values, columns) or _wrapped_rows(values) or [document]
    if _is_numbered_table(document, columns) if is_a_line else _share_an_index(values):  # pandas' orient="columns"
        return ({name: column[index] for name, column in document.items()} for index in values[0])
    has_many_prompts = any(isinstance(item, str) or _is_chat(item) for value in prompts for item in _items(value))
    are_columns = all(isinstance(value, list) and len(value) == len(values[0]) for value in values)
    is_table = are_columns and all(map(_items, prompts)) and (has_many_prompts or len(values) > 1)
    if is_table and not is_a_line:
        return (dict(zip(document, row, strict=True)) for row in zip(*values, strict=True))
    if is_a_line:
        may_hold_rows = any(_is_rows(value) and _prompt_values(value[0], columns) for value in values)
    else:
        may_hold_rows = any(map(_could_be_rows, values))
    if is_table or has_many_prompts or may_hold_rows:
        sizes = ", ".join(f"{key} has {len(_items(value)) or 1}" for key, value in document.items())
        raise ValueError(
            f"this object could be one row or a table (of its values, {sizes:.200}). If it is one row, put it in [ ]. "
            "Otherwise save the rows as a list of objects; text for all of them goes in data.prompt_template"
        )
    return [document]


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
    return any(not _items(cell) for column in _prompt_values(record, columns) for cell in column.values())


def _share_an_index(values: list[Any]) -> bool:
    return all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values)


def _split_rows(document: Record) -> list[Record] | None:
    """The rows of pandas' orient="split"."""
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


def _indexed_rows(values: list[Any], columns: Sequence[str]) -> list[Record] | None:
    """The rows of pandas' orient="index". A list of texts for a prompt would be a table in a wrapper, and no row."""
    if not (values and all(isinstance(row, dict) for row in values)):
        return None
    prompts = _prompt_values(values[0], columns)
    return values if len(prompts) == len(columns) and not all(map(_items, prompts)) else None


def _wrapped_rows(values: list[Any]) -> list[Record] | None:
    """The rows of an object such as {"data": [...]}."""
    lists = list(filter(_is_rows, values))
    return lists[0] if len(lists) == 1 else None


def _prompt_values(record: Record, columns: Sequence[str]) -> list[Any]:
    return [value for key, value in record.items() if fold(key) in columns]


def _items(value: Any) -> list[Any]:
    """What a list or an object holds. A list of chat messages counts as one value, and holds nothing."""
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) and not _is_chat(value) else []


def _could_be_rows(value: Any) -> bool:
    """A list of numbers could not, nor could an object of single values."""
    kinds = (str, list, dict) if isinstance(value, list) else (list, dict)
    return any(isinstance(item, kinds) for item in _items(value))


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in map(fold, value[0])


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" not in value[0]
