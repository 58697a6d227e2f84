"""Read the tool schemas that a row offers the model."""

from typing import Any

from megatron_grpo.chat.tools import Tool, function_of
from megatron_grpo.data.prompt_format import MAX_PROMPT_BYTES, check_printable, parse_cell


def read_tools(value: Any) -> list[Tool] | None:
    """A list of schemas, perhaps written as text. Anything else, such as a list of names, holds none."""
    if sum(map(len, filter(_is_written, value if isinstance(value, list) else [value]))) > MAX_PROMPT_BYTES:
        raise ValueError(
            f"the tools are over the limit of {MAX_PROMPT_BYTES >> 20} MiB; "
            "set data.tools_key=null if the column is only for rewards"
        )
    value = _parsed(value)
    items = [_parsed(item) for item in value] if isinstance(value, list) else [value]
    schemas = [item for item in items if _is_schema(item)]
    if schemas and len(schemas) < len(items):
        odd = next(item for item in items if not _is_schema(item))
        raise ValueError(
            f"a tool needs a name, and a description or parameters, unlike {odd!r:.80}; "
            "set data.tools_key=null if the column is only for rewards"
        )
    check_printable(schemas, "a tool")
    return schemas or None


def read_tool_names(value: Any) -> list[str] | None:
    """A list of names, perhaps written as text."""
    names = _parsed(value)
    return names if isinstance(names, list) and all(isinstance(name, str) for name in names) else None


def _is_schema(item: Any) -> bool:
    if not isinstance(item, dict) or not isinstance(function_of(item).get("name"), str):
        return False
    described = function_of(item).keys() & {"description", "parameters", "input_schema", "inputSchema"}
    return bool(described) or item.get("type") == "function"


def _is_written(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith(("[", "{"))


def _parsed(value: Any) -> Any:
    return parse_cell(value) if _is_written(value) else value
