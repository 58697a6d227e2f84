"""Undo what Arrow does to nested values, so that Parquet and hub data give the prompt that JSON Lines would."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

Restore = Callable[[Any], Any]

_JSON = "arrow.json"  # the type under which `datasets` stores values of mixed kinds, as text


class Restorers(NamedTuple):
    """Each gives one column's values as they were written."""

    for_model: Restore
    for_rewards: Restore | None  # keeps null fields, which a reward may index; None if there is nothing to restore


class ArrowRow(dict[str, Any]):
    __slots__ = ("restorers",)
    restorers: dict[str, Restorers]  # by column


def arrow_rows(batches: Iterable[Any]) -> Iterator[ArrowRow]:
    for batch in batches:
        restorers = {}
        for field in batch.schema:
            for_rewards = _restorer(field.type, keep_nulls=True) if _JSON in str(field.type) else None
            restorers[field.name] = Restorers(_restorer(field.type, keep_nulls=False), for_rewards)
        for values in batch.to_pylist():
            row = ArrowRow(values)
            row.restorers = restorers
            yield row


def _restorer(kind: Any, keep_nulls: bool) -> Restore:
    from pyarrow import types

    if types.is_struct(kind):
        # Each object gets the fields of all the others, as nulls. A field of the null type had no value anywhere.
        fields = [(f.name, _restorer(f.type, keep_nulls), keep_nulls or types.is_null(f.type)) for f in kind]

        def restore_object(value: dict[str, Any] | None) -> dict[str, Any] | None:
            if value is None:
                return None
            return {name: restore(value[name]) for name, restore, keep in fields if keep or value[name] is not None}

        return restore_object
    if types.is_map(kind):  # it comes as a list of pairs
        inner = _restorer(kind.item_type, keep_nulls)
        return lambda pairs: None if pairs is None else {key: inner(value) for key, value in pairs}
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        inner = _restorer(kind.value_type, keep_nulls)
        return lambda items: None if items is None else list(map(inner, items))
    if getattr(kind, "extension_name", None) == _JSON:
        return lambda text: None if text is None else json.loads(text)
    return lambda value: value
