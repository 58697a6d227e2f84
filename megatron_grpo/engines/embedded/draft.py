"""A completion that is being written, and its row while it is in the batch."""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from megatron_grpo.engines.embedded.cache import Slots
from megatron_grpo.engines.embedded.prefixes import PrefixNode
from megatron_grpo.engines.embedded.stop_texts import StopTexts, StopTokens
from megatron_grpo.images import rope_positions, token_keys
from megatron_grpo.records import Completion, FinishReason, Request


class Distribution(NamedTuple):
    """The part of a request's `Sampling` that chooses a token."""

    temperature: float
    top_k: int  # 0 takes all
    top_p: float


class Draft:
    """A request and its tokens so far: all of it that outlasts a change of weights."""

    def __init__(self, request: Request, stop_tokens: StopTokens | None) -> None:
        self.request, sampling = request, request.sampling
        self.most_tokens = sampling.max_new_tokens
        self.distribution = Distribution(sampling.temperature, sampling.top_k or 0, sampling.top_p)
        self.ids: list[int] = []
        self.routing: list[np.ndarray] = []  # of each token that has been an input, as it was first computed
        self._prompt_keys, self.position_shift = (
            request.prompt_ids,
            0,
        )  # the rope position of a new token, less its index
        if request.images:
            self._prompt_keys, length = token_keys(request.prompt_ids, request.images).tolist(), len(request.prompt_ids)
            assert self._prompt_keys[-1] >= 0, "a decoding step takes no image"
            self.position_shift = int(rope_positions(length, request.images)[-1, 0]) + 1 - length
        self._stream = random.Random(request.seed)
        self._uniforms: list[float] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._stop_ids = sampling.stop_ids
        self._stop_texts = None if stop_tokens is None else StopTexts(stop_tokens)
        self._finish_reason: FinishReason = "length"

    def cache_keys(self) -> list[int]:
        """Its tokens as the prefix cache tells them apart: the ids, with a negative key for each placeholder."""
        return self._prompt_keys + self.ids

    def uniform(self, index: int) -> float:
        """The random number of its token `index`, which is the same if that token is drawn again."""
        if index == len(self._uniforms):
            self._uniforms.append(self._stream.random())
        return self._uniforms[index]

    def add(self, token: int, logprob: float, version: int) -> bool:
        """Append a token, and return whether it ends the completion."""
        self.ids.append(token)
        self._logprobs.append(logprob)
        self._versions.append(version)
        if token in self._stop_ids or (self._stop_texts and self._stop_texts.completed_by(token)):
            self._finish_reason = "stop"
            return True
        return len(self.ids) >= self.most_tokens

    def completion(self) -> Completion:
        routing = np.stack(self.routing) if self.routing else None
        return Completion(self.ids, self._logprobs, self._finish_reason, self._versions, routing)


@dataclass(eq=False, slots=True)
class ActiveRow:
    draft: Draft
    context: PrefixNode  # all but the last of the tokens that the draft had when it joined
    context_slots: Slots
    lane: int
    number: int  # in the order of joining
    drawn: int  # tokens of the draft that steps have been launched for. The newest may not have arrived
    slots: list[int] = field(default_factory=list)  # those that its own steps have filled
    has_left: bool = False
    neighbour: PrefixNode | None = None  # the context of the row before it, when that was last compared
    common: int = 0  # the length of the prefix that those two contexts share

    @property
    def steps_left(self) -> int:
        return self.draft.most_tokens - self.drawn

    def order(self) -> bytes:
        """Return a sort key that makes neighbours of the rows that share a prefix."""
        return self.context_slots.tobytes()
