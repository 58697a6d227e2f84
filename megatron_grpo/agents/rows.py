"""Join an episode's calls into rows. A call that extends a row continues it, and any other starts a new one."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from megatron_grpo.data import Codec
from megatron_grpo.records import Completion, Row

Call = tuple[list[int], Completion]  # the prompt's ids, and what was sampled after them


def to_rows(calls: Iterable[Call], codec: Codec, ran_out: bool) -> tuple[Row, ...]:
    """The last row holds the last call, and counts as cut off if the episode `ran_out` of turns or context."""
    chains: list[list[Call]] = []
    for call in calls:
        extended = [index for index, chain in enumerate(chains) if _extends(call, chain[-1])]
        longest = max(extended, key=lambda index: len(chains[index][-1][0]), default=None)
        chains.append([call] if longest is None else [*chains.pop(longest), call])
    rows = [_join(chain, codec) for chain in chains]
    return (*rows[:-1], replace(rows[-1], finish_reason="length")) if rows and ran_out else tuple(rows)


def _extends(call: Call, earlier: Call) -> bool:
    """Whether the call continues the earlier one's ids and routing. Recomputing a context can change its routing."""
    earlier_ids, before, now = earlier[0] + earlier[1].ids, earlier[1].routing, call[1].routing
    is_routed_alike = before is None or now is None or np.array_equal(before, now[: len(before)])
    return call[0][: len(earlier_ids)] == earlier_ids and is_routed_alike


def _join(chain: list[Call], codec: Codec) -> Row:
    prompt, (last_prompt, last) = chain[0][0], chain[-1]
    logprobs: list[float] = []
    versions: list[int] = []
    text, spans = "", []
    for prompt_ids, completion in chain:
        context = prompt_ids[len(prompt) + len(logprobs) :]
        logprobs += [math.nan] * len(context) + completion.logprobs
        versions += completion.versions[:1] * len(context) + completion.versions
        start = len(text := text + codec.spell(context))
        text += codec.decode(completion.ids)
        spans.append((start, len(text)))
    joined = replace(last, ids=last_prompt[len(prompt) :] + last.ids, logprobs=logprobs, versions=versions)
    loss_mask = np.isfinite(logprobs)
    return Row.from_completion(np.array(prompt, np.int32), joined, loss_mask, codec.spell(prompt), text, tuple(spans))
