"""How the families write a tool call, as fields of transformers' response templates."""

from typing import Any

# In this form, transformers casts the arguments to the types in the tool's schema.
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}

# By a text that shows the format in a chat template's source. The first that is found counts.
CALL_FORMATS: dict[str, dict[str, Any]] = {
    "<function=": {  # Qwen3-Coder
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
            "value_parser": {"name": "text", "args": {"strip": False}},
        },
        "transform": _NAMED,
    },
    "<tool_call>": {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},  # Qwen, Granite 4, Hermes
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
