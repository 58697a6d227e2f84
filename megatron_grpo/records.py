"""The records that pass between data, engines, rewards and the learner."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_grpo.images import Image, PlacedImage, token_keys

Message = dict[str, Any]
FinishReason = Literal["stop", "length"]
# The experts of each token but a sequence's last, prompt included, sorted: [tokens, expert layers, per token].
Choices = NDArray[np.int16]

MAX_REWARD = 1e38  # in magnitude: beyond float32, means and variances overflow
ENGINE = "the engine"  # in `Score.failures`, for an episode that could not be sampled
AGENT = "the agent"  # and for one whose agent raised, crashed or hung

# In `Row.values`:
LOGPROBS = "logprobs"  # the sampler's; NaN where a token is context between two calls
WEIGHT_VERSIONS = "weight_versions"  # only where they differ within the row
TEACHER_LOGPROBS = "teacher_logprobs"  # NaN where the teacher has none
TURN_ADVANTAGES = "turn_advantages"  # what each token gains from the rewards of single calls
# In `Row.inputs`:
ROUTING = "routing"  # the sampler's `Choices`, for `router_replay: sampler`


def as_messages(content: str | list[Message]) -> list[Message]:
    """A text is a user's message."""
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


class Demonstration(NamedTuple):
    """What SFT teaches the model to say."""

    completion: str | list[Message]  # it follows the prompt
    covers_prompt: bool = False  # the prompt's own assistant messages are taught too


@dataclass(frozen=True, slots=True)
class UnreadImage(ABC):
    """An image of a data set, which stays on disk until its row is drawn."""

    digest: str  # of its content, or of its file's path
    size: tuple[int, int]  # its width and height, by its header

    @abstractmethod
    def read(self) -> bytes: ...

    def __deepcopy__(self, memo: object) -> "UnreadImage":
        return self


@dataclass(frozen=True)
class Prompt:
    """One row of a data set."""

    content: str | list[Message]
    columns: Mapping[str, Any]  # the row's other values, which reward functions get by keyword
    origin: str  # file:line
    rendered: str | None = field(default=None, kw_only=True)  # the text that the model continued, once it is drawn
    source: str | None = field(default=None, kw_only=True)  # its name in `data.mixture`, or its evaluation set's
    demonstration: Demonstration | None = field(default=None, kw_only=True)  # only for SFT
    # One for each `image_parts.MARK` in the content and then the demonstration. They are read when the row is drawn.
    images: tuple[Image | UnreadImage, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float  # 0 is greedy, with log-probs taken at 1
    stop_ids: frozenset[int]
    top_p: float = 1.0
    top_k: int | None = None
    stop_texts: tuple[str, ...] = ()  # the token that completes one of them is the last
    keeps_routing: bool = True  # False where the run replays routing, but these tokens are not trained on


@dataclass(frozen=True)
class Request:
    """One call of the model."""

    label: str  # names it in error messages
    prompt_ids: list[int]
    sampling: Sampling
    seed: int  # below 2**63
    images: tuple[PlacedImage, ...] = ()  # those of the prompt, in order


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


class Occasion(NamedTuple):
    """When an episode runs. An agent's function may take each of these by name."""

    step: int = 1  # that it is drawn for; in an evaluation, the steps trained
    group: int = 0
    episode: int = 0
    seed: int = 0  # its group's, below 2**31
    is_evaluation: bool = False


class Call(NamedTuple):
    """One call of the model in a row, as offsets into its completion."""

    first: int
    stop: int
    reward: float = 0.0


@dataclass(frozen=True, eq=False)
class Row:
    """One token sequence. Its named arrays reach the micro-batch that trains on it, under the same names."""

    prompt_ids: NDArray[np.int32]
    completion_ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]  # for each completion token
    values: Mapping[str, np.ndarray] = field(default_factory=dict)  # a number for each completion token
    # What the model is fed beside the ids, for each token from the prompt's first. Rows merge only where these agree.
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)
    finish_reason: FinishReason | None = None  # replayed records may not say
    weight_version: int | None = None  # of its oldest sampled token
    prompt_text: str | None = None
    text: str | None = None
    sampled_spans: tuple[tuple[int, int], ...] | None = None  # the characters of `text` that each call of an agent gave
    calls: tuple[Call, ...] = ()  # only with an agent
    images: tuple[PlacedImage, ...] = ()  # in order. An agent's may lie in the completion, between two calls

    @classmethod
    def from_ids(cls, prompt_ids: Sequence[int], completion_ids: Sequence[int]) -> "Row":
        """A row in which every completion token is a loss token."""
        loss_mask = np.ones(len(completion_ids), np.bool_)
        return cls(np.array(prompt_ids, np.int32), np.array(completion_ids, np.int32), loss_mask)

    @classmethod
    def from_completion(
        cls,
        prompt_ids: NDArray[np.int32],
        completion: Completion,
        loss_mask: NDArray[np.bool_],
        prompt_text: str | None,
        text: str,
        images: tuple[PlacedImage, ...] = (),
    ) -> "Row":
        oldest, newest = min(completion.versions), max(completion.versions)
        values: dict[str, np.ndarray] = {LOGPROBS: np.array(completion.logprobs, np.float32)}
        if oldest < newest:
            values[WEIGHT_VERSIONS] = np.array(completion.versions, np.int32)
        return cls(
            prompt_ids=prompt_ids,
            completion_ids=np.array(completion.ids, np.int32),
            loss_mask=loss_mask,
            values=values,
            inputs={} if completion.routing is None else {ROUTING: completion.routing},
            finish_reason=completion.finish_reason,
            weight_version=oldest,
            prompt_text=prompt_text,
            text=text,
            images=images,
        )

    def with_value(self, name: str, values: np.ndarray) -> "Row":
        return replace(self, values={**self.values, name: values})

    def at_loss_tokens(self, name: str) -> np.ndarray:
        """One of its `values`, or NaN for each loss token if it has none of that name."""
        return self.values[name][self.loss_mask] if name in self.values else np.full(self.loss_tokens, np.nan, "f4")

    @property
    def sampled_tokens(self) -> int:
        """The tokens that the model sampled, whether or not they are trained on."""
        if self.sampled_spans is None:
            return len(self.completion_ids)
        if LOGPROBS not in self.values:
            return sum(call.stop - call.first for call in self.calls) or len(self.completion_ids)
        return int(np.isfinite(self.values[LOGPROBS]).sum())

    @property
    def loss_tokens(self) -> int:
        return int(np.count_nonzero(self.loss_mask))

    def fed_ids(self) -> NDArray[np.int32]:
        """The ids that its loss tokens depend on: all that come before the last of them."""
        last = len(self.loss_mask) - 1 - int(self.loss_mask[::-1].argmax())
        return np.concatenate([self.prompt_ids, self.completion_ids[:last]], dtype=np.int32)

    def merge_keys(self) -> np.ndarray:
        """A key for each fed token, of its id, image and inputs. Rows are computed as one while these agree."""
        ids = token_keys(self.fed_ids(), self.images, [self.inputs[name] for name in sorted(self.inputs)])
        if not self.inputs:
            return ids
        columns = [ids, *(np.ascontiguousarray(self.inputs[name][: len(ids)]) for name in sorted(self.inputs))]
        keys = np.hstack([column.reshape(len(ids), -1).view(np.uint8) for column in columns])
        return keys.view(f"V{keys[0].nbytes}")[:, 0]


class AgentCounts(NamedTuple):
    turns: int
    tool_calls: int
    tool_failures: int


@dataclass(frozen=True)
class Attempt:
    """One role of an episode, before it is scored."""

    rows: tuple[Row, ...]
    text: str = ""  # of its last reply
    failures: Mapping[str, str] = field(default_factory=dict)  # with any, it is not scored
    # Only with an agent:
    messages: list[Message] | None = None  # those after the prompt
    counts: AgentCounts | None = None
    reward: float | str | None = None  # its own, or what is wrong with that
    metrics: Mapping[str, float] = field(default_factory=dict)  # the other numbers in its agent's result
    role: str | None = None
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
    role: str | None = None
    joins_previous: bool = False
    call_rewards: tuple[float, ...] = ()


@dataclass(frozen=True, eq=False)
class Episode:
    """One attempt at a prompt, or one role of it: the "sequence" of every formula. Its loss tokens are its rows'."""

    rows: tuple[Row, ...]
    score: Score
    counts: AgentCounts | None = None
    data_row: DataRow = field(default_factory=DataRow)
    role: str | None = None
    joins_previous: bool = False  # it is another role of the same attempt as the one before it in its group

    def header(self) -> EpisodeHeader:
        return EpisodeHeader(
            replace(self.score, extras={}) if self.score.extras else self.score,  # texts go only to the files
            completion_tokens=sum(row.sampled_tokens for row in self.rows),
            loss_tokens=sum(row.loss_tokens for row in self.rows),
            finish_reason=self.rows[-1].finish_reason,
            weight_version=min((r.weight_version for r in self.rows if r.weight_version is not None), default=None),
            counts=self.counts,
            source=self.data_row.source,
            role=self.role,
            joins_previous=self.joins_previous,
            call_rewards=tuple(call.reward for row in self.rows for call in row.calls),
        )


Group = tuple[Episode, ...]  # the attempts at one drawn prompt
