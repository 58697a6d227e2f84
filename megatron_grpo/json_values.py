"""Any value of a data set or a reward, as one that strict JSON readers take."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

_MAX_DEPTH = 32  # parsers give up on deep nesting


def _escaped(value: Any) -> str:
    """Bytes that are not UTF-8, and half a surrogate pair, are spelled as escapes."""
    raw = value if isinstance(value, bytes) else str(value).encode(errors="backslashreplace")
    return raw.decode(errors="backslashreplace")


def to_json_value(value: Any, to_text: Callable[[Any], str] = _escaped, depth: int = 0) -> Any:
    """NaN and infinity become null. Dates, decimals and other types that JSON lacks become text.

    The result has only plain types, as another process could not unpickle a user's enum.
    """
    if hasattr(value, "tolist"):  # numpy's and torch's
        value = value.tolist()
    if value is None or type(value) in (bool, int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if not isinstance(value, Mapping | list | tuple):
        return to_text(value)
    if depth == _MAX_DEPTH:
        return "…"
    if isinstance(value, Mapping):
        return {to_text(key): to_json_value(item, to_text, depth + 1) for key, item in value.items()}
    return [to_json_value(item, to_text, depth + 1) for item in value]


def shortened(value: Any, characters: int) -> Any:
    """A JSON value or, if it is longer than that, the start of its text."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return value if len(text) <= characters else text[:characters] + "…"
