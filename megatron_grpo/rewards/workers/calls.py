"""What travels to a reward worker, and what comes back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from megatron_grpo.records import Message, Prompt

Outcome = float | str | None  # a score, the cause of a failure, or no opinion


@dataclass(frozen=True)
class RunContext:
    """What the reward model and the judge need to know of the run."""

    now: datetime = field(default_factory=datetime.now)  # the time that a chat template sees
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    sharers: int = 1  # the workers of the whole job that share a judge's `max_requests`


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that TRL's rewards read."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: int = 0
    # True in every worker, or a score could depend on the layout.
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


@dataclass(frozen=True)
class RunLength:
    steps: int = 0
    steps_per_epoch: float = 1.0
    epochs: float | None = None  # `train.epochs`, which the last step may overshoot
    stage_began: int = 0  # epochs are passes over this stage's data

    def state_after(self, trained_steps: int) -> TrainerState:
        epochs = self.epochs or round((self.steps - self.stage_began) / self.steps_per_epoch, 9)
        epoch = (trained_steps - self.stage_began) / self.steps_per_epoch
        return TrainerState(trained_steps, self.steps, epoch, math.ceil(epochs))


@dataclass(frozen=True)
class GroupInput:
    prompt: Prompt
    texts: list[str]
    completion_ids: list[list[int]]
    finish_reasons: list[str]
    # Only with an agent:
    messages: list[list[Message]] | None = None
    environments: list[bytes] | None = None  # snapshots

    conversation: list[Message] | None = field(default=None, kw_only=True)  # the prompt, if the model saw it as one
    state: TrainerState = field(default=TrainerState(), kw_only=True)


class Rating(NamedTuple):
    """What one function says of one completion."""

    outcome: Outcome
    metrics: Mapping[str, float] = {}
    extras: Mapping[str, Any] = {}


class Requirement(NamedTuple):
    """The function is of no use unless the data has one of these columns, which a worker cannot know."""

    columns: frozenset[str]  # in lower case
    problem: str


class RewardTraits(NamedTuple):
    columns: frozenset[str] | None  # those that the function can read, in lower case; None for all
    is_async: bool
    requirements: tuple[Requirement, ...]

    def reads(self, name: str) -> bool:
        return self.columns is None or name.lower() in self.columns


def failed(cause: str, group: GroupInput) -> list[Rating]:
    return [Rating(cause)] * len(group.texts)


def timed_out(seconds: float) -> str:
    return f"timed out after {seconds:g} s (scoring.timeout)"
