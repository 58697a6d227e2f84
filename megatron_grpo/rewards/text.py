"""Built-in rewards that look at a completion's text."""

import re
from collections.abc import Sequence
from typing import Any

from megatron_grpo.records import Message

Completions = Sequence[str | list[Message]]

_THINK_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_OPENING = r"<(?:seed:)?think(?:ing)?>|\[THINK\]|◁think▷|<\|begin_of_thought\|>|<\|channel>thought"
_CLOSING = r"</(?:seed:)?think(?:ing)?>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>|<channel\|>"


def text_of(completion: str | list[Message], with_thinking: bool = False) -> str:
    """A completion's text. Of an agent's messages it is the last reply, and never what a tool said."""
    if isinstance(completion, str):
        return completion
    reply = next((message for message in reversed(completion) if message.get("role") == "assistant"), completion[-1])
    thought = reply.get("reasoning_content") if with_thinking else None
    return str(reply["content"]) if thought is None else f"<think>{thought}</think>{reply['content']}"


def opens_thinking(prompt: str | list[Message]) -> bool:
    """Whether a completion of this prompt starts inside thinking. A tag inside a line only mentions it."""
    if not isinstance(prompt, str) and not (prompt and prompt[-1]["role"] == "assistant"):
        return False
    unclosed = re.split(_CLOSING, prompt if isinstance(prompt, str) else str(prompt[-1]["content"]))[-1]
    return bool(re.search(rf"(?:^|[\n>])(?:{_OPENING})|(?:{_OPENING}) *(?:\n|$)", unclosed))


def without_thinking(text: str, opened: bool = False) -> str:
    """What follows the last thinking. Thinking that never ends leaves nothing."""
    *thoughts, rest = re.split(_CLOSING, text)
    return "" if opened and not thoughts else re.split(_OPENING, rest, maxsplit=1)[0]


def tagged_answer(text: str) -> str | None:
    """What the last <answer> </answer> pair holds."""
    before, closed, _ = text.rpartition("</answer>")
    _, opened, answer = before.rpartition("<answer>")
    return answer.strip() if opened and closed else None


def exact_match(completions: Completions, answer: Sequence[Any], **columns: Any) -> list[float | None]:
    """1 if the completion is the answer, or one of a list of answers, apart from the whitespace around it."""
    scores: list[float | None] = []
    for completion, gold in zip(completions, answer, strict=True):
        accepted = {str(one).strip() for one in (gold if isinstance(gold, list) else [gold]) if one is not None} - {""}
        scores.append(float(text_of(completion).strip() in accepted) if accepted else None)
    return scores


def regex_format(completions: Completions, pattern: str, **columns: Any) -> list[float]:
    """1 if the whole completion, less the whitespace around it, matches `pattern`. A dot matches newlines too."""
    patterns = pattern if isinstance(pattern, list) else [pattern] * len(completions)  # a column, or from kwargs
    return [
        float(re.fullmatch(str(one), text_of(completion).strip(), re.DOTALL) is not None)
        for completion, one in zip(completions, patterns, strict=True)
    ]


def think_answer_format(completions: Completions, **columns: Any) -> list[float]:
    """1 for exactly <think>…</think> <answer>…</answer>; otherwise 0.1 for the first part and 0.5 for the second.

    The prompt may have opened <think> already.
    """
    scores = []
    for completion in completions:
        text = "<think>" + text_of(completion, with_thinking=True).strip().removeprefix("<think>")
        between = text.partition("</think>")[2].lstrip()
        once = all(text.count(tag) == 1 for tag in _THINK_TAGS)
        if once and between.startswith("<answer>") and text.endswith("</answer>"):
            scores.append(1.0)
        else:
            for_thinking = 0.1 if "</think>" in text else 0.0
            for_answer = 0.5 if tagged_answer(text) is not None else 0.0
            scores.append(for_thinking + for_answer)
    return scores


def addition_sentence(
    completions: Completions, answer: Sequence[str], finish_reasons: Sequence[str], **columns: Any
) -> list[float]:
    """1 for exactly the answer, with or without a final period, and then EOS."""
    return [
        float(reason == "stop" and text_of(completion) in (gold, f"{gold}."))
        for completion, gold, reason in zip(completions, answer, finish_reasons, strict=True)
    ]
