"""The tool schemas that a row offers the model."""

import ast
import json
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from megatron_grpo.data.prompt_format import MAX_PROMPT_BYTES, check_printable
from megatron_grpo.records import Message, Prompt

Tool = dict[str, Any]


@dataclass(frozen=True)
class PromptWithTools(Prompt):
    tools: list[Tool]


def tools_of(prompt: Prompt) -> list[Tool] | None:
    return prompt.tools if isinstance(prompt, PromptWithTools) else None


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


def tools_to_show(tools: list[Tool] | None, messages: list[Message]) -> list[Tool] | None:
    """None if the messages describe them all: many data sets do so in the system message, and keep the column too."""
    text = "\n".join(message.get("content", "") for message in messages) if tools else ""
    for tool in map(function_of, tools or ()):
        details = str(tool.get("description") or "parameters")
        spellings = (details, json.dumps(details), json.dumps(details, ensure_ascii=False), repr(details))
        if tool["name"] not in text or not any(spelling in text for spelling in spellings):
            return tools
    return None


def filled_in(tool: Any) -> Any:
    """For gpt-oss's template, which fails on a tool with no description, and on a default that is not text."""
    if not isinstance(tool, dict):
        return tool
    function = function_of(tool) | {"description": function_of(tool).get("description") or ""}
    parameters = function.get("parameters")
    if isinstance(parameters, dict) and isinstance(properties := parameters.get("properties"), dict):
        properties = {name: _with_default_as_text(schema) for name, schema in properties.items()}
        function["parameters"] = parameters | {"properties": properties}
    return {"type": "function", "function": function}


def _with_default_as_text(schema: Any) -> Any:
    if (
        isinstance(schema, dict)
        and schema.keys() & {"enum", "oneOf"}
        and not isinstance(schema.get("default", ""), str)
    ):
        return schema | {"default": json.dumps(schema["default"])}
    return schema


def with_results_in_order(messages: list[Message]) -> list[Message]:
    """Each reply's results in the order of its calls. Most templates show no ids, so only the order pairs them."""
    ordered = list(messages)
    for start, message in enumerate(messages):
        if isinstance(calls := message.get("tool_calls"), list) and len(calls) > 1:
            ranks = {str(call.get("id")): rank for rank, call in enumerate(calls) if isinstance(call, dict)}
            following = takewhile(lambda at: messages[at]["role"] != "assistant", range(start + 1, len(messages)))
            places = [at for at in following if messages[at]["role"] == "tool"]
            results = sorted(places, key=lambda at: ranks.get(str(messages[at].get("tool_call_id")), len(calls)))
            for place, result in zip(places, results, strict=True):
                ordered[place] = messages[result]
    return ordered


def function_of(tool: Tool) -> Tool:
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def _is_schema(item: Any) -> bool:
    if not isinstance(item, dict) or not isinstance(function_of(item).get("name"), str):
        return False
    described = function_of(item).keys() & {"description", "parameters", "input_schema", "inputSchema"}
    return bool(described) or item.get("type") == "function"


def _is_written(value: Any) -> bool:
    """A table's cell holds them as JSON, or as pandas prints them."""
    return isinstance(value, str) and value.lstrip().startswith(("[", "{"))


def _parsed(value: Any) -> Any:
    if _is_written(value):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, RecursionError, TypeError):
                continue
    return value
