"""From a row's values to its prompt: a text, or a list of chat messages."""

import ast
import json
import math
import re
import string
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from megatron_grpo.config.sections.base import did_you_mean
from megatron_grpo.data.media import media_in_message, why_unseen
from megatron_grpo.records import Demonstration, Message

MAX_PROMPT_BYTES = 4 << 20  # about a million tokens; tokenizing takes some 200 times its size
_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_FORMATTER = string.Formatter()
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")


def fold(column: str) -> str:
    """The spelling that a column is matched by."""
    return column.strip().lower()


def is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def check_printable(value: Any, subject: str) -> None:
    """Refuse what would reach the model as `nan` or as `b'...'`."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            check_printable(item, subject)
    elif is_nan(value):
        raise ValueError(f"{subject} holds NaN, which pandas writes for a missing value; fill it in or drop the row")
    elif isinstance(value, bytes):
        raise ValueError(f"{subject} holds bytes; store it as text")


def parse_cell(text: str) -> Any:
    """The list or object that a table's cell holds as JSON, or as pandas prints it. Any other text is returned."""
    with suppress(ValueError, RecursionError):
        return json.loads(text.strip())
    if len(text) > MAX_PROMPT_BYTES:  # Python's parser is slow, and takes gigabytes
        raise ValueError(f"this prompt is over the limit of {MAX_PROMPT_BYTES >> 20} MiB")
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        return ast.literal_eval(text.strip())
    return text


class PromptFormat:
    """How a row becomes a prompt: one column as it is, or a template over several."""

    def __init__(self, key: str, template: str | None, tools_key: str | None, unseen: Sequence[str] = ()) -> None:
        self._parts = None if template is None else list(_FORMATTER.parse(template))
        names = [key] if self._parts is None else [name for _, name, _, _ in self._parts if name]
        self.columns = tuple(dict.fromkeys(map(fold, names)))
        self.unseen_columns = tuple(map(fold, unseen))
        # Tools that the template writes into the text are shown already.
        self.tools_column = fold(tools_key) if tools_key and fold(tools_key) not in self.columns else None

    def choices(self) -> Sequence["PromptFormat"]:
        """The formats that a file may be in: the first whose columns it has. The last refuses any other."""
        return [self]

    def demonstration(self, values: Sequence[Any]) -> Demonstration | None:
        return None

    def missing(self, column: str, present: Sequence[str]) -> str:
        fix = "set data.prompt_key to the one with the prompts"
        if self._parts is not None:
            fix = "data.prompt_template names it; double a brace to keep it as text"
        return f"no column {column!r} among {', '.join(present)[:300] or 'none'} ({fix}){did_you_mean(column, present)}"

    def build(self, values: Sequence[Any]) -> str | list[Message]:
        """Make the prompt from the values of `columns`. Raises ValueError with the cause."""
        if self._parts is None:
            return checked_content(values[0], self.columns[0])
        pieces = []
        for literal, name, spec, conversion in self._parts:
            pieces.append(literal)
            if name == "":
                pieces.append("{}")  # as in \boxed{}
            elif name is not None:
                value = values[self.columns.index(fold(name))]
                if value is None:
                    raise ValueError(f"the column {name!r}, which data.prompt_template names, is null")
                if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
                    raise ValueError(f"the column {name!r} holds chat messages, which data.prompt_template cannot take")
                check_printable(value, f"the column {name!r}, which data.prompt_template names,")
                pieces.append(format(_FORMATTER.convert_field(value, conversion), spec or ""))
        if all(isinstance(value, str) and not value.strip() for value in values):
            raise ValueError(f"the prompt is empty: nothing in {', '.join(self.columns)}")
        return _checked_text("".join(pieces))


def written_messages(text: str) -> Any:
    """None, unless the text looks like a list of messages. Then that list, or the text if it cannot be parsed."""
    return parse_cell(text) if _WRITTEN_MESSAGES.match(text) and text.rstrip().endswith("]") else None


def checked_content(value: Any, column: str, noun: str = "prompt") -> str | list[Message]:
    if isinstance(value, str):
        if (messages := written_messages(value)) is None:
            return _checked_text(value, noun)
        if isinstance(value := messages, str):
            raise ValueError(f"the {noun} looks like a list of chat messages, but is not valid JSON: {value!r:.80}")
    if value is None or value == []:
        raise ValueError(f"the {noun} is empty")
    if is_nan(value):
        raise ValueError(f"the {noun} is empty: it is NaN, which pandas writes for a missing value")
    if not isinstance(value, list):
        raise ValueError(f"the column {column!r} must hold text or a list of chat messages, not {value!r:.80}")
    messages = [_checked_message(message) for message in value]
    if not any(message.get("content", "").strip() or message.get("tool_calls") for message in messages):
        raise ValueError(f"the {noun} is empty: no message has any text")
    return messages


def _checked_text(text: str, noun: str = "prompt") -> str:
    if not text or text.isspace():
        raise ValueError(f"the {noun} is empty")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the {noun} has half a surrogate pair, {text[error.start]!a}, which is no text") from None
    return text


def _is_text_part(part: Any) -> bool:
    """Qwen's messages give a part no type."""
    return isinstance(part, dict) and (part.get("type") or ("text" in part and "text")) in ("text", "input_text")


def _checked_message(message: Any) -> Message:
    if isinstance(message, dict):  # Parquet gives every message every field, with nulls, and pandas with NaN
        message = {fold(str(key)): value for key, value in message.items() if value is not None and not is_nan(value)}
    if not isinstance(message, dict) or "role" not in message or not message.keys() & {"content", "tool_calls"}:
        raise ValueError(f"a chat message needs a role and a content, unlike {message!r:.80}")
    role = fold(str(message["role"]))
    if role not in _ROLES:  # many templates skip such a message without a word
        raise ValueError(f"the role {message['role']!r} is not one of {', '.join(_ROLES)}")
    message["role"] = role
    if kind := media_in_message(message):
        raise ValueError(f"a message's content has {kind!r}, but {why_unseen(kind)}")
    content = message.get("content", "")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = message["content"] = "".join(str(part.get("text") or "") for part in content)
    if not isinstance(content, str):
        raise ValueError(f"a message's content must be text, not {content!r:.80}")
    if content.strip():
        _checked_text(content)
    if "tool_calls" in message:
        check_printable(message["tool_calls"], "a tool call")
    return message
