"""Join an episode's calls into rows. A call that extends a row continues it, and any other starts a new one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from megatron_grpo.chat.codec import Codec
from megatron_grpo.records import Completion, Row


@dataclass(eq=False)
class Chain:
    """The calls of one row."""

    ids: list[int]  # of the last call's prompt and reply
    calls: list[tuple[int, Completion]]  # each with the length of its prompt

    def leads_to(self, prompt_ids: list[int], completion: Completion) -> bool:
        """Whether a call continues these ids and their routing. Recomputing a context can change its routing."""
        start, last = self.calls[-1]
        if prompt_ids[start : len(self.ids)] != last.ids:  # quick, and rules out most
            return False
        before, now = last.routing, completion.routing
        is_routed_alike = before is None or now is None or np.array_equal(before, now[: len(before)])
        return is_routed_alike and prompt_ids[: len(self.ids)] == self.ids


def add_call(chains: list[Chain], prompt_ids: list[int], completion: Completion) -> None:
    """Add a call to the longest chain that it continues, or to a new one. That chain becomes the last."""
    extended = (chain for chain in chains if chain.leads_to(prompt_ids, completion))
    if chain := max(extended, key=lambda chain: chain.calls[-1][0], default=None):
        chains.remove(chain)
    chain = chain or Chain([], [])
    chain.ids = prompt_ids + completion.ids
    chain.calls.append((len(prompt_ids), completion))
    chains.append(chain)


def to_rows(chains: Sequence[Chain], codec: Codec, ran_out: bool) -> tuple[Row, ...]:
    """The last row holds the last call, and counts as cut off if the episode `ran_out` of turns or context."""
    rows = [_join(chain, codec) for chain in chains]
    return (*rows[:-1], replace(rows[-1], finish_reason="length")) if rows and ran_out else tuple(rows)


def _join(chain: Chain, codec: Codec) -> Row:
    prompt = chain.ids[: chain.calls[0][0]]
    logprobs: list[float] = []
    versions: list[int] = []
    texts, spans, end = [], list[tuple[int, int]](), 0
    for prompt_length, completion in chain.calls:
        context = chain.ids[len(prompt) + len(logprobs) : prompt_length]
        logprobs += [math.nan] * len(context) + completion.logprobs
        versions += completion.versions[:1] * len(context) + completion.versions
        texts += [codec.spell(context), codec.decode(completion.ids)]
        spans.append((start := end + len(texts[-2]), end := start + len(texts[-1])))
    joined = replace(chain.calls[-1][1], ids=chain.ids[len(prompt) :], logprobs=logprobs, versions=versions)
    loss_mask, text = np.isfinite(logprobs), "".join(texts)
    return Row.from_completion(np.array(prompt, np.int32), joined, loss_mask, codec.spell(prompt), text, tuple(spans))
