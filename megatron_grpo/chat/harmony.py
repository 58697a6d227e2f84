"""gpt-oss's replies, which are several messages, each with a header that names its channel and perhaps a tool."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

_FRAME = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
_STOPS = ("<|call|>", "<|return|>")


class HarmonyMessage(NamedTuple):
    channel: str  # empty where the header is in the prompt
    recipient: str  # of a call
    text: str

    @property
    def is_thought(self) -> bool:
        return self.channel == "analysis" and not self.recipient


class Harmony:
    def __init__(self, vocabulary: Mapping[str, int], decode: Callable[[list[int]], str]) -> None:
        self._frame, self._decode = {vocabulary[token]: token for token in _FRAME}, decode
        self.stop_ids = frozenset(vocabulary[token] for token in _STOPS)

    @staticmethod
    def is_in(vocabulary: Mapping[str, int]) -> bool:
        return all(token in vocabulary for token in _FRAME + _STOPS)

    def parts(self, ids: Sequence[int], decode: Callable[[list[int]], str] | None = None) -> list[HarmonyMessage]:
        """Split at token ids, so that text that spells a header stays text. A cut-off header gives no message."""
        parts: list[HarmonyMessage] = []
        decode = decode or self._decode
        header, since = "", list[int]()
        is_body = None  # at the start it is unknown, as a prompt may have opened the message
        for token in map(int, ids):
            if (frame := self._frame.get(token)) is None:
                since.append(token)
                continue
            text, since = decode(since), []
            if is_body or (is_body is None and frame == "<|end|>"):
                parts.append(_parse_message(header if is_body else "<|channel|>analysis", text))
                header = text = ""
            header, is_body = header + text + frame, frame == "<|message|>"
        return parts if is_body is False else [*parts, _parse_message(header, decode(since))]

    def text(self, ids: Sequence[int]) -> str:
        """The reply with its analysis in <think>, as other models write it. An analysis that never ends stays open."""
        parts = self.parts(ids)
        text = "".join(f"<think>{part.text}</think>" if part.is_thought else said([part]) for part in parts)
        return text.removesuffix("</think>") if parts and parts[-1].is_thought else text


def said(parts: Iterable[HarmonyMessage]) -> str:
    """All but the thoughts. A preamble keeps a line of its own, so that it does not run into the answer."""
    return "".join(_as_text(part) for part in parts if not part.is_thought)


def _as_text(part: HarmonyMessage) -> str:
    if part.recipient:
        return f"to={part.recipient} {part.text}"
    return part.text + "\n" if part.channel == "commentary" else part.text


def _parse_message(header: str, text: str) -> HarmonyMessage:
    channel, recipient = (re.search(lead + r"([^\s<]+)", header) for lead in (r"<\|channel\|>\s*", r"\bto="))
    return HarmonyMessage(channel[1] if channel else "", recipient[1] if recipient else "", text)
