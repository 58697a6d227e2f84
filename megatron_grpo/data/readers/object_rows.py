"""Rows that were passed to `train` as a `datasets.Dataset` or a list of dicts. Their numbers stand in for lines."""

import json
from collections.abc import Container, Mapping
from functools import partial
from typing import Any

from megatron_grpo.chat.image_files import is_picture
from megatron_grpo.data.media import require_no_media
from megatron_grpo.data.prompt_format import fold
from megatron_grpo.data.prompts import Rows
from megatron_grpo.data.readers.table_rows import read_dataset
from megatron_grpo.errors import InputError
from megatron_grpo.usercode.passed_objects import load_data_object


def read_object(name: str, with_images: Container[str] = ()) -> Rows:
    rows = load_data_object(name)
    if hasattr(rows, "with_format") and rows.format["type"] != "custom":  # Arrow would skip a `with_transform`
        return read_dataset(rows, name)
    return ((number, _checked(rows[number - 1], f"{name}:{number}", with_images)) for number in range(1, len(rows) + 1))


def _checked(row: Any, origin: str, with_images: Container[str]) -> dict[str, Any]:
    if not isinstance(row, Mapping) or not all(isinstance(column, str) for column in row):
        raise InputError(f"{origin}: a row is a dict of named columns, not {row!r:.60}")
    try:
        row = _without_arrays(dict(row))
        for column, value in row.items():
            try:
                json.dumps(value, sort_keys=True, default=partial(_lasting_text, fold(column) in with_images))
            except (TypeError, ValueError):  # a picture gets the better message
                require_no_media({fold(column): value}, sees_images=bool(with_images))
                raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{origin}: {error}") from None
    return dict(row)


def _without_arrays(value: Any) -> Any:
    """pandas gives an array for each list in a Parquet file, at any depth."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if type(value) is dict:
        return {key: _without_arrays(item) for key, item in value.items()}
    return list(map(_without_arrays, value)) if type(value) is list else value


def _lasting_text(takes_images: bool, value: Any) -> str:
    """A run knows its rows by their text, which for these would differ at a resume."""
    if takes_images and (is_picture(value) or isinstance(value, bytes)):
        return ""
    if isinstance(value, set | frozenset) or " at 0x" in (text := str(value)):
        raise ValueError(f"a resume could not recognise a {type(value).__name__}; use lists, dicts, numbers and text")
    return text
