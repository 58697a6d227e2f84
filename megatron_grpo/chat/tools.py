"""Tool schemas and their results, in the form that chat templates need."""

import json
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from megatron_grpo.records import Message, Prompt

Tool = dict[str, Any]


@dataclass(frozen=True)
class PromptWithTools(Prompt):
    tools: list[Tool]


def tools_of(prompt: Prompt) -> list[Tool] | None:
    return prompt.tools if isinstance(prompt, PromptWithTools) else None


def tools_to_show(tools: list[Tool] | None, messages: list[Message]) -> list[Tool] | None:
    """The tools, or None if the messages describe them all already, as the system messages of many data sets do."""
    text = "\n".join(message.get("content", "") for message in messages) if tools else ""
    for tool in map(function_of, tools or ()):
        details = str(tool.get("description") or "parameters")
        spellings = (details, json.dumps(details), json.dumps(details, ensure_ascii=False), repr(details))
        if tool["name"] not in text or not any(spelling in text for spelling in spellings):
            return tools
    return None


def filled_in(tool: Any) -> Any:
    """Complete a tool for gpt-oss's template, which fails without a description and on a default that is not text."""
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
