"""Find the prompts that do not fit, before step 1 and without tokenizing a million that plainly do."""

import logging
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from megatron_grpo.config.inputs import DataConfig
from megatron_grpo.data.codec import Codec
from megatron_grpo.data.loading import Data
from megatron_grpo.errors import InputError
from megatron_grpo.parallel import heartbeat
from megatron_grpo.records import Prompt

logger = logging.getLogger(__name__)

_EXACT_ROWS = 10_000  # a set up to this size is tokenized whole, for a tight bound
_BATCH = 512
_SEAM_TOKENS = 8  # what a template's tokens may gain where a message's text meets them


@dataclass
class _Measured:
    longest: int = 0  # among the prompts that fit
    overlong: list[tuple[int, int]] = field(default_factory=list)  # row, tokens
    error: str | None = None


def check_lengths(
    data: Data,
    codec: Codec,
    config: DataConfig,
    limit: int,
    shard: tuple[int, int] = (0, 1),
    gather: Callable[[Any], list[Any]] = lambda value: [value],
) -> tuple[Data, int]:
    """The data without overlong prompts, and an upper bound on the tokens of the longest one left.

    `shard` is (this leader, leaders). All leaders return the same, or raise the same error.
    """
    if limit < 1:
        raise InputError("the model's context leaves no room for a prompt; lower rollout.max_new_tokens")
    own_limit = config.max_prompt_tokens is not None and config.max_prompt_tokens <= limit
    limit = min(limit, config.max_prompt_tokens or limit)
    sets = [data.train, *data.eval.values()]
    labels = ["data.train", *(f"the evaluation set {name}" for name in data.eval)]
    shards = gather([_measure(prompts, range(shard[0], len(prompts), shard[1]), codec, limit) for prompts in sets])

    kept, longest = [], 0
    for prompts, label, parts in zip(sets, labels, zip(*shards, strict=True), strict=True):
        if errors := [part.error for part in parts if part.error]:
            raise InputError(errors[0])
        longest = max(longest, *(part.longest for part in parts))
        if overlong := sorted(pair for part in parts for pair in part.overlong):
            row, tokens = overlong[0]
            source = "data.max_prompt_tokens" if own_limit else "the model's context less the longest completion"
            message = (
                f"{prompts[row].origin}: this prompt has {tokens:,} tokens, over the limit of {limit:,} ({source}). "
                f"Overlong in {label}: {len(overlong):,} of {len(prompts):,}"
            )
            if len(overlong) > 1:
                others = ", ".join(prompts[row].origin for row, _ in overlong[1:4])
                message += f", up to {max(tokens for _, tokens in overlong):,} tokens; the next: {others}"
            if len(overlong) == len(prompts):
                raise InputError(f"{message}. No prompt fits")
            if not config.drop_overlong:
                raise InputError(f"{message}. Set data.drop_overlong=true to train without them")
            if shard[0] == 0:
                logger.warning("%s. Dropped, as data.drop_overlong asks.", message)
            prompts = prompts.without([row for row, _ in overlong])
        kept.append(prompts)
    return Data(kept[0], dict(zip(data.eval, kept[1:], strict=True))), longest


def _measure(prompts: Sequence[Prompt], rows: range, codec: Codec, limit: int) -> _Measured:
    result = _Measured()
    try:
        doubtful: Sequence[int] = rows
        if len(prompts) > _EXACT_ROWS:
            bound = _Bound(codec)
            bounds = [bound(prompts[row]) for row in rows]
            doubtful = [row for row, tokens in zip(rows, bounds, strict=True) if tokens > limit]
            result.longest = int(max((tokens for tokens in bounds if tokens <= limit), default=0))
        for start in range(0, len(doubtful), _BATCH):
            heartbeat.beat()
            batch = doubtful[start : start + _BATCH]
            for row, ids in zip(batch, codec.encode_batch([prompts[row] for row in batch]), strict=True):
                if not ids:
                    raise InputError(f"{prompts[row].origin}: this prompt is empty once it is tokenized")
                if len(ids) > limit:
                    result.overlong.append((row, len(ids)))
                else:
                    result.longest = max(result.longest, len(ids))
    except InputError as error:  # the other leaders are waiting in `gather`
        result.error = str(error)
    return result


class _Bound:
    """A token covers at least one byte, so a prompt is no longer than its bytes plus its template's tokens."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._templates: dict[tuple[str, ...], float] = {}

    def __call__(self, prompt: Prompt) -> float:
        roles: tuple[str, ...] = ()
        if isinstance(text := prompt.content, list):
            if any(len(message) > 2 or "content" not in message for message in text):  # tool calls, for one
                return float("inf")
            roles = tuple(message["role"] for message in text)
            text = "".join(message["content"] for message in text)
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
        rendered = self._codec.render(probe)
        if any(rendered.count(mark) != 1 for mark in marks):  # it repeats or escapes a message
            return float("inf")
        return len(self._codec.encode(probe)) + _SEAM_TOKENS * len(marks)
