"""An upper bound on a prompt's tokens, which is much cheaper than counting them."""

import re
import unicodedata

from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.template import has_thought
from megatron_grpo.chat.tools import tools_of
from megatron_grpo.errors import InputError
from megatron_grpo.records import Prompt

_SEAM_TOKENS = 8  # what a template's tokens may gain where a message's text meets them


class TokenBound:
    """A token covers at least one byte, so a prompt is no longer than its bytes plus its template's tokens.

    The bound is infinite for a prompt that has to be tokenized, such as one that may hold an id past `vocab_size`.
    """

    def __init__(self, codec: Codec, vocab_size: float) -> None:
        self._codec, self._vocab_size = codec, vocab_size
        added = codec.tokenizer.get_added_vocab()
        beyond = [token for token, index in codec.tokenizer.get_vocab().items() if index >= vocab_size]
        # Only an added token is spelled in the text as it is in the vocabulary. Any text may hold another.
        patterns = {re.escape(token) if token in added else "" for token in beyond}
        self._beyond = re.compile("|".join(patterns), re.IGNORECASE) if patterns else None
        self._templates: dict[tuple[str, ...], float] = {}
        self._thinking: set[tuple[str, ...]] = set()

    def __call__(self, prompt: Prompt) -> float:
        if tools_of(prompt):
            return float("inf")
        roles: tuple[str, ...] = ()
        if isinstance(text := prompt.content, list):
            if any(len(message) > 2 or "content" not in message for message in text):  # tool calls, for one
                return float("inf")
            roles = tuple(message["role"] for message in text)
            if roles not in self._thinking and any(map(has_thought, text)):
                self._thinking.add(roles)  # one is rendered, to see whether the template drops its think block
                return float("inf")
            text = "".join(message["content"] for message in text)
        if self._beyond and self._beyond.search(text):
            return float("inf")
        if roles not in self._templates:
            self._templates[roles] = self._template_tokens(roles, prompt.origin)
        if text.isascii():
            return self._templates[roles] + len(text)
        # A tokenizer may normalise first, and that can lengthen text.
        return self._templates[roles] + max(len(form.encode()) for form in (text, unicodedata.normalize("NFKD", text)))

    def _template_tokens(self, roles: tuple[str, ...], origin: str) -> float:
        marks = [f'Q{index}"Z' for index in range(max(len(roles), 1))]
        messages = [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=False)]
        probe = Prompt(messages or marks[0], {}, origin)
        try:
            rendered, ids = self._codec.render(probe), self._codec.encode(probe)
        except InputError:  # the real prompt decides
            return float("inf")
        if any(rendered.count(mark) != 1 for mark in marks):  # it repeats or escapes a message
            return float("inf")
        if max(ids, default=0) >= self._vocab_size:
            return float("inf")
        return len(ids) + _SEAM_TOKENS * len(marks)
