"""Find the prompts that two sets share."""

import hashlib
import json
from collections.abc import Iterable

from megatron_grpo.chat.tools import tools_of
from megatron_grpo.data.prompts import PromptSet
from megatron_grpo.records import Message, Prompt


def shared_rows(prompts: PromptSet, others: PromptSet, system_prompt: str | None) -> list[int]:
    """The rows of `prompts` whose prompt is also in `others`, whatever the other columns hold.

    A text equals a lone user message, and spaces around a text do not count.
    """
    smaller, larger = sorted((prompts, others), key=len)
    if not (common := set(_last_texts(smaller)).intersection(_last_texts(larger))):  # a cheap first sieve
        return []

    def candidates(rows: PromptSet) -> Iterable[tuple[int, str]]:
        found = (row for row, text in enumerate(_last_texts(rows)) if text in common)
        return ((row, _identity(rows[row], system_prompt)) for row in found)

    known = {identity for _, identity in candidates(others)}
    return [row for row, identity in candidates(prompts) if identity in known]


def row_keys(prompts: PromptSet, row: int) -> list[int]:
    """Hashes of its prompt and of its values. One or the other knows it again in another file or template."""
    texts = _identity(prompts[row], None), json.dumps(prompts.stored(row), sort_keys=True, default=str)
    return [int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") for text in texts]


def _last_texts(prompts: PromptSet) -> Iterable[str]:
    for content in prompts.contents():
        yield (content if isinstance(content, str) else content[-1].get("content", "")).strip()


def _identity(prompt: Prompt, system_prompt: str | None) -> str:
    content = prompt.content
    messages: list[Message] = [{"role": "user", "content": content}] if isinstance(content, str) else content
    if system_prompt is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system_prompt}, *messages]
    trimmed = [message | {"content": message.get("content", "").strip()} for message in messages]
    return json.dumps([trimmed, tools_of(prompt)], sort_keys=True, default=str)
