"""From a row of SFT data to a prompt and what the model is to say: `messages`, or a prompt with a completion."""

from collections.abc import Sequence
from typing import Any

from megatron_grpo.data.prompt_format import PromptFormat, checked_content, fold
from megatron_grpo.records import Demonstration, Message

_MESSAGES = "messages"


class DemonstrationFormat(PromptFormat):
    """A prompt and a completion, in columns of their own."""

    def __init__(self, prompt: PromptFormat, completion_key: str) -> None:
        self._prompt = prompt
        self.columns = (*prompt.columns, fold(completion_key))
        self.unseen_columns, self.tools_column = prompt.unseen_columns, prompt.tools_column

    def choices(self) -> Sequence[PromptFormat]:
        conversation = PromptFormat(_MESSAGES, None, self.tools_column, self.unseen_columns)
        return [self, _ConversationFormat(conversation), _ConversationFormat(self._prompt)]

    def build(self, values: Sequence[Any]) -> str | list[Message]:
        return self._prompt.build(values[:-1])

    def demonstration(self, values: Sequence[Any]) -> Demonstration:
        value = values[-1]
        completion = checked_content(str(value) if type(value) is int else value, self.columns[-1], "completion")
        if isinstance(completion, list) and not _has_reply(completion):
            raise ValueError("the completion has no assistant message")
        return Demonstration(completion)


class _ConversationFormat(PromptFormat):
    """All in one column. Its prompt, which an evaluation samples from, ends with the last user message."""

    def __init__(self, whole: PromptFormat) -> None:
        self._whole = whole
        self.columns, self.unseen_columns, self.tools_column = whole.columns, whole.unseen_columns, whole.tools_column

    def missing(self, column: str, present: Sequence[str]) -> str:
        return f"{self._whole.missing(column, present)}. SFT data has messages, or a prompt with a completion"

    def build(self, values: Sequence[Any]) -> str | list[Message]:
        content = self._whole.build(values)
        return content if isinstance(content, str) else content[: _prompt_length(content)]

    def demonstration(self, values: Sequence[Any]) -> Demonstration | None:
        if isinstance(content := self._whole.build(values), str):
            return None
        completion = content[_prompt_length(content) :]
        # A column of prompts may have replies as examples, in a file whose completions are under another name.
        is_taught = _has_reply(content if self.columns == (_MESSAGES,) else completion)
        return Demonstration(completion, covers_prompt=True) if is_taught else None


def _prompt_length(messages: list[Message]) -> int:
    return 1 + max((index for index, each in enumerate(messages) if each["role"] == "user"), default=0)


def _has_reply(messages: list[Message]) -> bool:
    return any(message["role"] == "assistant" for message in messages)
