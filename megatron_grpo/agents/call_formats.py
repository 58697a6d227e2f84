"""How the families write a tool call, as fields of transformers' response templates."""

from typing import Any

# In this form, transformers casts the arguments to the types in the tool's schema.
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}

# By a text that shows the format in a chat template's source. The first that is found counts.
CALL_FORMATS: dict[str, dict[str, Any]] = {
    "<function=": {  # Qwen3-Coder, Qwen3.5
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
            "value_parser": {"name": "text", "args": {"strip": False}},
        },
        "transform": _NAMED,
    },
    "<arg_key>": {  # GLM
        "open_pattern": r"<tool_call>\s*(?P<name>[^\s<{]+)\s*(?=<arg_key>|</tool_call>)",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
            "value_parser": {"name": "text", "args": {"strip": False}},
        },
        "transform": _NAMED,
    },
    "<tool_call>": {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},  # Qwen, Granite 4, SmolLM3
    "<｜tool▁call▁begin｜>": {  # DeepSeek-V3 fences the arguments, and V3.1 does not
        "open_pattern": r"(?:<｜tool▁calls▁begin｜>\s*)?<｜tool▁call▁begin｜>"
        r"(?:function<｜tool▁sep｜>(?P<name>[^\s<]+)\s*```json|(?P<name>[^\s<]+)<｜tool▁sep｜>)",
        "close_pattern": r"(?:```\s*)?<｜tool▁call▁end｜>\s*(?:<｜tool▁calls▁end｜>)?",
        "content": "json",
        "transform": _NAMED,
    },
    "<|tool_call_argument_begin|>": {  # Kimi K2: the name is part of the call's id
        "open_pattern": r"(?:<\|tool_calls_section_begin\|>\s*)?<\|tool_call_begin\|>\s*"
        r"(?P<id>functions\.(?P<name>[^\s<:]+):\d+)\s*<\|tool_call_argument_begin\|>",
        "close_pattern": r"<\|tool_call_end\|>\s*(?:<\|tool_calls_section_end\|>)?",
        "content": "json",
        "transform": _NAMED | {"id": "{id}"},
    },
    "<|tool_call|>": {"open": "<|tool_call|>", "content": "json"},  # Granite 3: a list
    "[ARGS]": {  # Mistral, from tokenizer version 11
        "open_pattern": r"\[TOOL_CALLS\]\s*(?P<name>[^\[]*)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "content": "json",
        "transform": _NAMED,
    },
    "[TOOL_CALLS]": {"open": "[TOOL_CALLS]", "content": "json"},  # earlier Mistral: a list
    '"parameters": ': {  # Llama 3: the whole reply is one object
        "open_pattern": r'\s*<\|python_tag\|>|\A(?=\s*\{\s*"(?:name|type)".*"(?:parameters|arguments)")',
        "content": "json",
    },
}
