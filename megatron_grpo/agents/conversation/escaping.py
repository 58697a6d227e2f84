"""Tokenize a conversation so that text which spells a control token stays text.

A mark between the token's characters hides it from the tokenizer's search for added tokens. The normalizer, which runs
after that search, removes the marks.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer

from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.control_tokens import is_tag
from megatron_grpo.records import Message

_MARK = "\ufdd0"  # a noncharacter, which Unicode keeps for such uses


class Escaper:
    """Any text may use tags such as <think>, but what comes back to the model from outside is trusted less."""

    def __init__(self, codec: Codec) -> None:
        description = json.loads(codec.tokenizer.backend_tokenizer.to_str())
        added = [token for token in description["added_tokens"] if len(token["content"].strip()) > 1]
        plain_chat = codec.template.plain_chat()
        framing = {
            token["content"]
            for token in added
            if not codec.without_control_tokens([token["id"]])
            or (token["content"] in plain_chat and not is_tag(token["content"]))
        }
        self._framing = _any_of(framing)
        self._special = _any_of(framing | {token["content"] for token in added if token["special"]})
        self._added = _any_of(token["content"] for token in added)

        for token in added:
            token["normalized"] = False  # or it would be looked for again once the marks are gone
        unmark = {"type": "Replace", "pattern": {"String": _MARK}, "content": ""}
        normalizer = {"type": "Sequence", "normalizers": list(filter(None, [unmark, description["normalizer"]]))}
        changes = {"normalizer": normalizer, "truncation": None, "padding": None}
        self._tokenizer = Tokenizer.from_str(json.dumps(description | changes))
        self._anchor = next((token["content"] for token in added if token["special"] and not token["rstrip"]), "")

    def message(self, message: Message, follows_reply: bool) -> Message:
        is_observation = message["role"] != "assistant" and follows_reply
        tokens = self._added if message["role"] == "tool" else self._special if is_observation else self._framing
        return dict(_escaped(message, tokens))

    def tools(self, tools: Any) -> Any:
        return _escaped(tools, self._framing)

    def encode(self, text: str, is_start: bool) -> list[int]:
        """SentencePiece adds a space to the start of a text, so a later piece is put behind a token."""
        anchor = "" if is_start else self._anchor
        return list(self._tokenizer.encode(anchor + text, add_special_tokens=False).ids[bool(anchor) :])


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _escaped(value: Any, tokens: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        text = value.encode(errors="replace").decode()  # half a surrogate pair cannot be tokenized
        return tokens.sub(lambda match: _MARK.join(match[0]) + _MARK, text)
    if isinstance(value, dict):
        return {_escaped(key, tokens): _escaped(item, tokens) for key, item in value.items()}
    return [_escaped(item, tokens) for item in value] if isinstance(value, list) else value
