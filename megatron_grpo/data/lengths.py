"""Find the prompts that the model cannot take, before step 1 and without tokenizing a million that it plainly can."""

import logging
import math
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.image_files import size_of
from megatron_grpo.chat.image_parts import IMAGES
from megatron_grpo.chat.template import has_thought
from megatron_grpo.chat.tools import tools_of
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.data.loading import Data
from megatron_grpo.data.overlap import shared_rows
from megatron_grpo.data.prompt_format import MAX_PROMPT_BYTES
from megatron_grpo.data.prompts import PromptSet
from megatron_grpo.errors import InputError
from megatron_grpo.parallel import heartbeat
from megatron_grpo.records import Demonstration, Message, Prompt

logger = logging.getLogger(__name__)

_EXACT_ROWS = 10_000  # a set up to this size is tokenized whole, for a tight bound
_BATCH_ROWS, _BATCH_BYTES = 512, 1 << 20
_PATIENCE = 2 << 20  # overlong tokens counted, after which a refusal does not wait for the rest
_SEAM_TOKENS = 8  # what a template's tokens may gain where a message's text meets them
_IMAGE_FRAME_TOKENS = 32  # what a template may write around an image's mark


@dataclass
class _Measured:
    longest: int = 0  # among the prompts that fit
    overlong: list[tuple[int, float]] = field(default_factory=list)  # row, tokens; infinite if too long to count
    is_complete: bool = True
    warnings: dict[str, str] = field(default_factory=dict)
    error: str | None = None


def check_lengths(
    data: Data,
    codec: Codec,
    config: DataConfig,
    room: int | Callable[[str | None, str | None], int | None],
    shard: tuple[int, int] = (0, 1),
    gather: Callable[[Any], list[Any]] = lambda value: [value],
    vocab_size: float = math.inf,
    longest_row: Callable[[Prompt], list[int]] | None = None,
) -> tuple[Data, int]:
    """The data without overlong prompts, and an upper bound on the tokens of the longest one left.

    `room` is the most tokens that fit, or a function of the evaluation set's name and the source's that gives them,
    or None for rows that are not to be measured. With `longest_row`, each prompt is measured with its demonstration.
    `shard` is (this leader, leaders). All leaders return the same, or raise the same error.
    """
    sets = dict([(None, data.train), *data.eval.items()])
    labels = ["data.train", *(f"the evaluation set {name}" for name in data.eval)]

    def limit_of(name: str | None, source: str | None) -> float:
        if (tokens := room(name, source) if callable(room) else room) is None:
            return math.inf
        if tokens < 1:
            raise InputError("the model's context leaves no room for a prompt; lower rollout.max_new_tokens")
        return min(tokens, config.max_prompt_tokens or tokens)

    limits = [{source: limit_of(name, source) for source in prompts.spans} for name, prompts in sets.items()]
    meters = (_Meter(codec, each, vocab_size, not config.drop_overlong, longest_row) for each in limits)
    own_rows = [(prompts, range(shard[0], len(prompts), shard[1])) for prompts in sets.values()]
    shards = gather([meter.measure(*rows) for meter, rows in zip(meters, own_rows, strict=True)])

    kept, longest, with_repeats = [], 0, data.with_repeats
    warnings: dict[str, str] = {}
    for prompts, label, of_set, parts in zip(sets.values(), labels, limits, zip(*shards, strict=True), strict=True):
        if errors := [part.error for part in parts if part.error]:
            raise InputError(errors[0])
        longest = max(longest, *(part.longest for part in parts))
        for part in parts:
            warnings = part.warnings | warnings
        if rows := [row for part in parts for row, _ in part.overlong]:
            limit = of_set[prompts[min(rows)].source]
            cause = "the model's context" + ("" if longest_row else " less the longest completion")
            cause = "data.max_prompt_tokens" if limit == config.max_prompt_tokens else cause
            message = _describe_overlong(
                prompts, label, parts, f"{limit:,} ({cause})", "row" if longest_row else "prompt"
            )
            if len(rows) == len(prompts):
                raise InputError(f"{message}. No prompt fits")
            if not config.drop_overlong:
                raise InputError(f"{message}. Set data.drop_overlong=true to train without them")
            warnings[label] = f"{message}. Dropped, as data.drop_overlong asks."
            if with_repeats:
                dropped = prompts.select(rows)
                with_repeats = with_repeats.without(shared_rows(with_repeats, dropped, config.system_prompt))
            prompts = prompts.without(rows)
        kept.append(prompts)
    if shard[0] == 0:
        for warning in warnings.values():
            logger.warning("%s", warning)
    return Data(kept[0], dict(zip(data.eval, kept[1:], strict=True)), with_repeats, data.weights), longest


def _describe_overlong(prompts: PromptSet, label: str, parts: Sequence[_Measured], limit: str, noun: str) -> str:
    overlong = sorted(pair for part in parts for pair in part.overlong)
    row, tokens = overlong[0]
    size = f"has {tokens:,} tokens, over the limit of {limit}"
    if tokens == math.inf:
        size = f"is over the limit of {MAX_PROMPT_BYTES >> 20} MiB"
    count = f"{len(overlong):,}" if all(part.is_complete for part in parts) else f"at least {len(overlong):,}"
    message = f"{prompts[row].origin}: this {noun} {size}. Overlong in {label}: {count} of {len(prompts):,}"
    if len(overlong) > 1:
        if (most := max(tokens for _, tokens in overlong)) < math.inf:
            message += f", up to {most:,} tokens"
        message += f"; the next: {', '.join(prompts[row].origin for row, _ in overlong[1:4])}"
    return message


@dataclass(frozen=True)
class _Meter:
    codec: Codec
    limits: dict[str | None, float]  # by source
    vocab_size: float
    stops_early: bool
    longest_row: Callable[[Prompt], list[int]] | None

    def measure(self, prompts: PromptSet, rows: Sequence[int]) -> _Measured:
        result = _Measured(warnings=self.codec.warnings)
        limits = [self.limits[source] for source, span in prompts.spans.items() for _ in span]
        doubtful = rows = [row for row in rows if limits[row] < math.inf]
        try:
            if rows and (len(prompts) > _EXACT_ROWS or self.longest_row):  # SFT needs no tight bound
                bound = TokenBound(self.codec, self.vocab_size)
                bounds = {row: bound(self._whole(prompts[row])) for row in rows}
                doubtful = [row for row in rows if bounds[row] > limits[row]]
                result.longest = int(max((bounds[row] for row in rows if bounds[row] <= limits[row]), default=0))
            counted = 0.0
            for row, tokens in self._count(prompts, doubtful):
                if tokens <= limits[row]:
                    result.longest = max(result.longest, int(tokens))
                    continue
                result.overlong.append((row, tokens))
                counted += min(tokens, MAX_PROMPT_BYTES)
                if self.stops_early and counted > _PATIENCE and len(result.overlong) < len(doubtful):
                    result.is_complete = False
                    break
        except InputError as error:  # the other leaders are waiting in `gather`
            result.error = str(error)
        return result

    def _count(self, prompts: PromptSet, rows: Sequence[int]) -> Iterator[tuple[int, float]]:
        batch: list[int] = []
        batch_bytes = 0
        for row in rows:
            prompt = self._whole(prompts[row])
            if (size := _bytes(prompt.content) + _bytes(tools_of(prompt))) > MAX_PROMPT_BYTES:
                yield row, math.inf
                continue
            batch.append(row)
            batch_bytes += size
            if len(batch) == _BATCH_ROWS or batch_bytes > _BATCH_BYTES:
                yield from self._tokenize(prompts, batch)
                batch, batch_bytes = [], 0
        if batch:
            yield from self._tokenize(prompts, batch)

    def _tokenize(self, prompts: PromptSet, rows: list[int]) -> Iterator[tuple[int, int]]:
        heartbeat.beat()
        batch = [prompts[row] for row in rows]
        encoded = map(self.longest_row, batch) if self.longest_row else self.codec.encode_batch(batch)
        for row, ids in zip(rows, encoded, strict=True):
            if not ids:
                raise InputError(f"{prompts[row].origin}: this prompt is empty once it is tokenized")
            if len(ids) <= max(self.limits.values()) and (largest := max(ids)) >= self.vocab_size:
                raise InputError(
                    f"{prompts[row].origin}: this prompt has the token "
                    f"{self.codec.tokenizer.convert_ids_to_tokens(largest)!r} (id {largest}), past the model's "
                    f"{self.vocab_size} embeddings; resize the model's embeddings, or use its own tokenizer"
                )
            yield row, len(ids)

    def _whole(self, prompt: Prompt) -> Prompt:
        return replace(prompt, content=self.codec.with_demonstration(prompt)) if self.longest_row else prompt


def _bytes(value: Any) -> int:
    if isinstance(value, dict):
        return sum(len(str(key)) + _bytes(item) for key, item in value.items())
    if isinstance(value, list):
        return sum(map(_bytes, value)) + len(value)
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode(errors="replace"))
    return int(value is not None)


def _shape(messages: list[Message], demonstration: Demonstration | None) -> Hashable:
    completion, covers_prompt = demonstration or ("", False)
    each = ((message["role"], has_thought(message), message["content"].count("</think>")) for message in messages)
    return covers_prompt, len(completion) if isinstance(completion, list) else 1, *each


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
        self._templates: dict[tuple[str | None, ...], float] = {}
        self._shapes: set[Hashable] = set()
        self._has_seen_images = False

    def __call__(self, prompt: Prompt) -> float:
        if tools_of(prompt):
            return float("inf")
        roles: tuple[str, ...] = ()
        if isinstance(text := prompt.content, list):
            if any(message.keys() - {IMAGES} != {"role", "content"} for message in text):  # tool calls, for one
                return float("inf")
            roles = tuple(message["role"] for message in text)
            # One of each shape is rendered, to see whether the template drops its think block, or SFT refuses it.
            is_doubtful = prompt.demonstration or any(map(has_thought, text))
            if is_doubtful and (shape := _shape(text, prompt.demonstration)) not in self._shapes:
                self._shapes.add(shape)
                return float("inf")
            text = "".join(message["content"] for message in text)
        if self._beyond and self._beyond.search(text):
            return float("inf")
        if (key := (prompt.source, *roles)) not in self._templates:  # each source's agent has its own tools
            self._templates[key] = self._template_tokens(roles, prompt)
        frame = self._templates[key] + (self._image_tokens(prompt) if prompt.images else 0)
        if text.isascii():
            return frame + len(text)
        # A tokenizer may normalise first, and that can lengthen text.
        return frame + max(len(form.encode()) for form in (text, unicodedata.normalize("NFKD", text)))

    def _image_tokens(self, prompt: Prompt) -> float:
        if not self._has_seen_images:  # the first is rendered, to see whether the template shows them
            self._has_seen_images = True
            return float("inf")
        measure = self._codec.image_processor.expansion_of_equal_length
        try:
            return sum(measure(size_of(each)).tokens + _IMAGE_FRAME_TOKENS for each in prompt.images)
        except InputError:  # tokenizing names the row
            return float("inf")

    def _template_tokens(self, roles: tuple[str, ...], prompt: Prompt) -> float:
        marks = [f'Q{index}"Z' for index in range(max(len(roles), 1))]
        messages = [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=False)]
        probe = Prompt(messages or marks[0], {}, prompt.origin, source=prompt.source)
        try:
            rendered, ids = self._codec.render(probe), self._codec.encode(probe)
        except InputError:  # the real prompt decides
            return float("inf")
        if any(rendered.count(mark) != 1 for mark in marks):  # it repeats or escapes a message
            return float("inf")
        if max(ids, default=0) >= self._vocab_size:
            return float("inf")
        return len(ids) + _SEAM_TOKENS * len(marks)
