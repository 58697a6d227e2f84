"""Find stop strings in a completion as it grows."""

from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import Any

_BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_MOST_BYTES = 4  # of a character


class _Kind(Enum):
    TEXTLESS = auto()  # a model's vocabulary may be padded
    PLAIN = auto()  # whole characters, of which none ends a stop string
    SUSPECT = auto()


class StopTokens(dict[int, _Kind]):
    """What each token can do to some stop strings. All completions share it, so that most tokens are not decoded."""

    def __init__(self, tokenizer: Callable[[], Any], texts: Sequence[str]) -> None:
        """The tokenizer is loaded at the first token, as that would hold up the event loop."""
        self.texts, self._tokenizer = texts, tokenizer
        self._endings = {_BROKEN_CHARACTER, *(text[-1] for text in texts)}

    def decode(self, tokens: list[int]) -> str:
        """Return their text as it reads after a prompt. SentencePiece would strip the space that begins a text."""
        ids, text = self._stand_in_prompt
        return self._decode(ids + tokens).removeprefix(text)

    def __missing__(self, token: int) -> _Kind:
        kind = _Kind.TEXTLESS
        if self._tokenizer().convert_ids_to_tokens(token) is not None:
            kind = _Kind.PLAIN if self._endings.isdisjoint(self.decode([token])) else _Kind.SUSPECT
        self[token] = kind
        return kind

    @cached_property
    def _stand_in_prompt(self) -> tuple[list[int], str]:
        """The ids and the text of one letter. The real prompt's last token may be only a part of a character."""
        ids = self._tokenizer().encode("a", add_special_tokens=False)
        return ids, self._decode(ids)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer().decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)


class StopTexts:
    """Decodes only the last few tokens, from the start of a character: some decoders garble all after a broken one."""

    def __init__(self, tokens: StopTokens) -> None:
        self._tokens = tokens
        # Each run of tokens holds a character or more. The first is spare, as it may end within a character.
        self._runs: deque[list[int]] = deque([[]], maxlen=max(map(len, tokens.texts)) + 1)

    def completed_by(self, token: int) -> bool:
        """Call it with each token in turn."""
        if (kind := self._tokens[token]) is _Kind.TEXTLESS:
            return False
        self._runs[-1].append(token)
        if kind is _Kind.PLAIN and len(self._runs[-1]) == 1:
            self._runs.append([])
            return False
        text = self._tokens.decode([token for run in self._runs for token in run])
        if not text.endswith(_BROKEN_CHARACTER) or len(self._runs[-1]) == _MOST_BYTES:
            self._runs.append([])
        return any(stop in text for stop in self._tokens.texts)
