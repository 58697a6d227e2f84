"""A call's arguments as values: from JSON, or from text that only the tool's schema gives a type."""

import ast
import json
import warnings
from collections.abc import Iterator
from typing import Any

MAX_DEPTH = 100  # templates, pickle and clients all recurse over a value

_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array"}
_TOO_DEEP = f"a value is nested more than {MAX_DEPTH} deep"


class _TooDeepError(ValueError):
    pass


def read_json_at(text: str, start: int) -> tuple[Any, int]:
    """The value that begins there, and where it ends."""
    try:
        value, end = json.JSONDecoder(object_pairs_hook=without_repeats).raw_decode(text, start)
    except RecursionError:
        raise _TooDeepError(_TOO_DEEP) from None
    if is_nested_beyond(value, MAX_DEPTH):
        raise _TooDeepError(_TOO_DEEP)
    return value, end


def read_json(text: str) -> Any:
    value, end = read_json_at(text := text.strip(), 0)
    if end < len(text):
        raise ValueError(f"{text[end:].strip()!r:.40} follows the JSON")
    return value


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Keeping the last of two values would let one call take another's argument."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key!r:.60} is given twice")
        mapping[key] = value
    return mapping


def is_nested_beyond(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth + 1):
        containers = [each for each in level if isinstance(each, list | dict)]
        if not containers:
            return False
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    return True


def typed(text: str, name: str, parameters: Any) -> Any:
    """The value of the argument `name`, for formats that write a string without quotes.

    `parameters` is the tool's JSON schema. Text that spells no value stays text, for the tool to refuse.
    """
    allowed = list(_alternatives(_property(parameters, name), parameters))
    kinds = {kind for kind, _ in allowed}
    if ("string", text) in allowed or kinds == {"string"}:
        return text
    takes_any_text = not allowed or ("string", None) in allowed
    try:
        value = _literal(text)
    except _TooDeepError:
        if takes_any_text:
            return text
        raise
    except ValueError:
        return text
    if not takes_any_text:
        return value
    # It may be either, so it is a value only if a template would have written that value in just this way.
    kind = _TYPES.get(type(value))
    fits = kind and (not allowed or kind in kinds or (kind == "integer" and "number" in kinds))
    return value if fits and (isinstance(value, list | dict) or text in (str(value), json.dumps(value))) else text


def _literal(text: str) -> Any:
    """Read a value as JSON, or as Python prints it, which is how some templates write booleans, None and lists."""
    try:
        return read_json(text)
    except json.JSONDecodeError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            return read_json(json.dumps(ast.literal_eval(text.strip())))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(error) from None


def _property(parameters: Any, name: str) -> dict[str, Any]:
    """All that the schema says of one argument."""
    parts = list(_parts(parameters, parameters))
    named = [part["properties"].get(name) for part in parts if isinstance(part.get("properties"), dict)]
    return {"anyOf": list(filter(None, named)) or [part.get("additionalProperties") for part in parts]}


def _alternatives(schema: Any, root: Any) -> Iterator[tuple[str, str | None]]:
    """Each JSON type that the schema allows, with the one string that it allows of that type, if it lists them."""
    for part in _parts(schema, root):
        members = [part["const"]] if "const" in part else part.get("enum")
        if isinstance(members, list):
            yield from ((_TYPES.get(type(each), "string"), each if isinstance(each, str) else None) for each in members)
        else:
            stated = part.get("type") or [kind for key, kind in _IMPLIED_TYPES.items() if key in part]
            yield from ((str(kind), None) for kind in (stated if isinstance(stated, list) else [stated]))
        if part.get("nullable"):
            yield "null", None


def _parts(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """The schema, and those that it refers to or combines."""
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(part := waiting.pop(), dict) or id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        waiting.append(_referred(part.get("$ref"), root))
        waiting += [
            each for key in ("allOf", "anyOf", "oneOf") if isinstance(part.get(key), list) for each in part[key]
        ]


def _referred(pointer: Any, root: Any) -> Any:
    if not isinstance(pointer, str) or not pointer.startswith("#"):
        return None
    for key in pointer.split("/")[1:]:
        root = root.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root
