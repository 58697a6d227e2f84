"""The records that pass between data, engines, rewards and the learner."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Message = dict[str, Any]
FinishReason = Literal["stop", "length"]
# The experts of each token but a sequence's last, prompt included, sorted: [tokens, expert layers, per token].
Choices = NDArray[np.int16]

MAX_REWARD = 1e38  # in magnitude: beyond float32, means and variances overflow
ENGINE = "the engine"  # in `Score.failures`, for an episode that could not be sampled
AGENT = "the agent"  # and for one whose agent raised, crashed or hung


@dataclass(frozen=True)
class Prompt:
    """One row of a data set."""

    content: str | list[Message]
    columns: Mapping[str, Any]  # the row's other values, which reward functions get by keyword
    origin: str  # file:line
    rendered: str | None = field(default=None, kw_only=True)  # the text that the model continued, once it is drawn
    source: str | None = field(default=None, kw_only=True)  # its name in `data.mixture`, or its evaluation set's


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float  # 0 is greedy, with log-probs taken at 1
    stop_ids: frozenset[int]
    top_p: float = 1.0
    top_k: int | None = None
    stop_texts: tuple[str, ...] = ()  # the token that completes one of them is the last


@dataclass(frozen=True)
class Request:
    """One call of the model."""

    label: str  # names it in error messages
    prompt_ids: list[int]
    sampling: Sampling
    seed: int  # below 2**63


@dataclass(frozen=True)
class Completion:
    """An engine's answer: ids up to and including the stop token, with a log-prob and a version for each."""

    ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason
    versions: list[int]  # the steps that the weights had been trained for
    routing: Choices | None = None  # only for `router_replay: sampler`


Sample = Callable[[Request], Awaitable[Completion]]


@dataclass(frozen=True)
class Score:
    reward: float | None  # None masks the episode
    parts: Mapping[str, float | None] = field(default_factory=dict)  # unweighted, by reward name
    failures: Mapping[str, str] = field(default_factory=dict)  # the cause, by reward name
    metrics: Mapping[str, float] = field(default_factory=dict)  # what reward functions logged, to be averaged
    extras: Mapping[str, Any] = field(default_factory=dict)  # JSON values that they logged, saved with the sample


@dataclass(frozen=True, eq=False)
class Row:
    """One token sequence. The vectors after `prompt_ids` have one entry for each completion token."""

    prompt_ids: NDArray[np.int32]
    completion_ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    logprobs: NDArray[np.float32] | None = None  # the engine's; NaN where a token is context between two calls
    finish_reason: FinishReason | None = None  # replayed records may not say
    weight_version: int | None = None  # of its oldest sampled token
    weight_versions: NDArray[np.int32] | None = None  # only where they differ
    prompt_text: str | None = None
    text: str | None = None
    sampled_spans: tuple[tuple[int, int], ...] | None = None  # the characters of `text` that each call of an agent gave
    routing: Choices | None = None  # only for `router_replay: sampler`
    teacher_logprobs: NDArray[np.float32] | None = None  # from `teacher.urls`; NaN where the teacher has none

    @classmethod
    def from_completion(
        cls,
        prompt_ids: NDArray[np.int32],
        completion: Completion,
        loss_mask: NDArray[np.bool_],
        prompt_text: str | None,
        text: str,
        sampled_spans: tuple[tuple[int, int], ...] | None = None,
    ) -> "Row":
        oldest, newest = min(completion.versions), max(completion.versions)
        return cls(
            prompt_ids=prompt_ids,
            completion_ids=np.array(completion.ids, np.int32),
            loss_mask=loss_mask,
            logprobs=np.array(completion.logprobs, np.float32),
            finish_reason=completion.finish_reason,
            weight_version=oldest,
            weight_versions=np.array(completion.versions, np.int32) if oldest < newest else None,
            prompt_text=prompt_text,
            text=text,
            sampled_spans=sampled_spans,
            routing=completion.routing,
        )

    @property
    def sampled_tokens(self) -> int:
        """Whether or not they are trained on."""
        if self.sampled_spans is None or self.logprobs is None:
            return len(self.completion_ids)
        return int(np.isfinite(self.logprobs).sum())

    @property
    def loss_tokens(self) -> int:
        return int(np.count_nonzero(self.loss_mask))

    def fed_ids(self) -> NDArray[np.int32]:
        """What its loss tokens depend on: all that comes before the last of them."""
        last = len(self.loss_mask) - 1 - int(self.loss_mask[::-1].argmax())
        return np.concatenate([self.prompt_ids, self.completion_ids[:last]], dtype=np.int32)

    def merge_keys(self) -> np.ndarray:
        """One for each fed token. Rows can be computed as one for as long as these agree."""
        ids = self.fed_ids()
        if self.routing is None:
            return ids
        keys = np.hstack([ids[:, None].view(np.int16), self.routing[: len(ids)].reshape(len(ids), -1)])
        return keys.view(f"V{keys[0].nbytes}")[:, 0]


class AgentCounts(NamedTuple):
    turns: int
    tool_calls: int
    tool_failures: int


@dataclass(frozen=True)
class Attempt:
    """An episode before it is scored."""

    rows: tuple[Row, ...]
    text: str = ""  # of its last reply
    failures: Mapping[str, str] = field(default_factory=dict)  # with any, it is not scored
    # Only with an agent:
    messages: list[Message] | None = None  # those after the prompt
    counts: AgentCounts | None = None
    reward: float | str | None = None  # its own, or what is wrong with that
    environment: bytes | None = None  # a snapshot, for rewards
    is_unfinished: bool = False  # it ran out of turns or context, or its agent gave up on the model's replies


class DataRow(NamedTuple):
    """The row of a data set that an episode answers. A replayed episode may not say."""

    origin: str | None = None  # file:line
    answer: Any = None  # the gold one
    source: str | None = None  # as `Prompt.source`


class EpisodeHeader(NamedTuple):
    """What every rank knows of an episode."""

    score: Score
    completion_tokens: int
    loss_tokens: int
    finish_reason: FinishReason | None
    weight_version: int | None
    counts: AgentCounts | None
    source: str | None = None


@dataclass(frozen=True, eq=False)
class Episode:
    """One attempt at a prompt, and the "sequence" of every formula. Its loss tokens are its rows', in order."""

    rows: tuple[Row, ...]
    score: Score
    counts: AgentCounts | None = None
    data_row: DataRow = field(default_factory=DataRow)

    def header(self) -> EpisodeHeader:
        return EpisodeHeader(
            replace(self.score, extras={}) if self.score.extras else self.score,  # texts go only to the files
            completion_tokens=sum(row.sampled_tokens for row in self.rows),
            loss_tokens=sum(row.loss_tokens for row in self.rows),
            finish_reason=self.rows[-1].finish_reason,
            weight_version=min((r.weight_version for r in self.rows if r.weight_version is not None), default=None),
            counts=self.counts,
            source=self.data_row.source,
        )


Group = tuple[Episode, ...]  # the attempts at one drawn prompt
