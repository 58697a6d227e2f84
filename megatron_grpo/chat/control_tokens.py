"""Tell the special tokens that frame a conversation from the tags that a model writes in its answer."""

import re
from collections.abc import Collection
from typing import Any

_TAG = re.compile(
    r"think|thought|reason|answer|solution|final|result|search|tool|function|python|box|\bargs\b|call_id"
    r"|<\|channel>|<channel\|>",  # Gemma 4 thinks between these
    re.IGNORECASE,
)
_CONTROL = re.compile(
    r"""(?<![a-z])(s|[be]o[dstm]|pad|unk|sep|cls|g?mask|inst|sys|system|user|assistant|turn|im|fim|header)(?![a-z])
      | (begin|start|end).?of.?(text|sentence|prompt) | ^<\|(start|end)\|>
      | unused|reserved|special|extra_|control|placeholder|dummy|vision|image|video|audio""",
    re.IGNORECASE | re.VERBOSE,
)


def control_ids(tokenizer: Any, stop_ids: frozenset[int], plain_chat: str) -> frozenset[int]:
    """The tokens that have no place in a completion's text. `plain_chat` shows the chat template's turn markers."""
    special = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    named = {getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad", "unk", "sep", "cls", "mask")}
    ids = set()
    for index, text in special.items():
        if index in named or index in stop_ids:
            is_control = not is_closing_tag(text)
        else:
            is_control = not is_tag(text) and bool(_CONTROL.search(text) or text in plain_chat)
        if is_control:
            ids.add(index)
    return frozenset(ids)


def defused(value: Any, tokens: Collection[str]) -> Any:
    """A copy of a text or of messages, with a zero-width space in each of `tokens`, so that a tokenizer sees text."""
    if isinstance(value, list):
        return [defused(item, tokens) for item in value]
    if isinstance(value, dict):
        return {key: defused(item, tokens) for key, item in value.items()}
    for token in tokens if isinstance(value, str) else ():
        value = value.replace(token, f"{token[0]}\u200b{token[1:]}")
    return value


def is_tag(token: str) -> bool:
    return bool(_TAG.search(token))


def is_closing_tag(token: str) -> bool:
    """A model may be set to stop at `</answer>`, and a reward still has to see it."""
    return token.startswith(("</", "[/")) and is_tag(token)
