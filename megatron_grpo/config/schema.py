"""The root of the schema, and the rules that span its sections."""

import math
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator

from megatron_grpo.config.secrets import Key, advice, without_secrets
from megatron_grpo.config.sections.agent import AgentConfig
from megatron_grpo.config.sections.base import Location, Section, did_you_mean
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.config.sections.lora import LoraConfig
from megatron_grpo.config.sections.reporting import CheckpointConfig, EvalConfig, LoggingConfig
from megatron_grpo.config.sections.rewards import RewardConfig, ScoringConfig, weights_by_name
from megatron_grpo.config.sections.slurm import SlurmConfig
from megatron_grpo.config.sections.teacher import TeacherConfig
from megatron_grpo.config.sections.training import (
    AlgorithmConfig,
    ModelConfig,
    OptimizerConfig,
    ParallelConfig,
    ReferenceConfig,
    RolloutConfig,
    TrainConfig,
)
from megatron_grpo.config.sections.vllm import VllmConfig
from megatron_grpo.usercode.passed_objects import is_object


class Config(Section):
    seed: int = Field(0, ge=0)
    """Fixes the prompt order and every sample's seed."""
    output_dir: Annotated[Path, Location.PATH]
    """The folder that the run writes into."""
    model: ModelConfig
    lora: LoraConfig = LoraConfig()
    teacher: TeacherConfig = TeacherConfig()
    reference: ReferenceConfig = ReferenceConfig()
    parallel: ParallelConfig = ParallelConfig()
    data: DataConfig = DataConfig()
    rewards: tuple[RewardConfig, ...] = ()
    scoring: ScoringConfig = ScoringConfig()
    rollout: RolloutConfig = RolloutConfig()
    agent: AgentConfig = AgentConfig()
    vllm: VllmConfig = VllmConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    logging: LoggingConfig = LoggingConfig()
    slurm: SlurmConfig = SlurmConfig()

    @field_validator("rollout")
    @classmethod
    def _check_group_size(cls, rollout: RolloutConfig, info: ValidationInfo) -> RolloutConfig:
        if rollout.group_size > 1 or "teacher" not in info.data or info.data["teacher"].is_on:
            return rollout
        cause = "must be at least 2 without a teacher, because an advantage compares the completions of one prompt"
        raise _errors_at({("group_size",): cause})

    @model_validator(mode="after")
    def _refuse_secrets(self) -> Self:
        without_secrets(self.model_dump(), found := list[Key]())
        if found:
            raise _errors_at({key: advice(key) for key in found})
        return self

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        rollout, algorithm = self.rollout, self.algorithm
        if self.parallel.overlap_param_gather and self.optimizer.name != "adamw":
            raise ValueError("parallel.overlap_param_gather needs optimizer.name: adamw")
        if self.reference.path and not algorithm.kl_coef:
            raise ValueError("reference.path has no effect unless algorithm.kl_coef is above 0")
        if rollout.engine == "replay":
            if self.train.steps is None:
                raise ValueError("a replay has no passes over data; set train.steps in place of train.epochs")
            return self
        if not self.data.train and not self.data.mixture:
            raise ValueError("data.train is required, unless there is a data.mixture or rollout.engine is replay")
        if not (names := list(self.reward_weights)) and not self.teacher.is_on:
            raise ValueError(
                "rewards needs at least one function, unless agent.function or agent.environment gives the reward, "
                "there is a teacher, or rollout.engine is replay"
            )
        if rollout.max_refills and (not names or rollout.group_size == 1):
            raise ValueError("rollout.max_refills needs rewards and a group_size above 1, or it discards every group")
        if not names and not self.teacher.coef:
            raise ValueError("with no rewards and a teacher.coef of 0, there is nothing to learn from")
        if self.agent.is_on and self.data.assistant_prefix:
            raise ValueError("data.assistant_prefix cannot be combined with an agent, whose replies are whole messages")
        if self.agent.is_on and (self.agent.max_context_tokens or math.inf) <= self.longest_completion:
            raise ValueError("agent.max_context_tokens leaves no room for a prompt beside max_new_tokens")
        if (name := self.eval.pass_on) and name not in names:
            raise ValueError(
                f"eval.pass_on is {name!r}, but the rewards are named {', '.join(names) or '(there are none)'}"
                + did_you_mean(name, names)
            )
        self._check_reward_sources()
        if rollout.prompts_per_step % algorithm.updates_per_step:
            raise ValueError(
                f"algorithm.updates_per_step ({algorithm.updates_per_step}) must divide "
                f"rollout.prompts_per_step ({rollout.prompts_per_step}), so that updates are equal"
            )
        if algorithm.overlong_buffer > self.episode_tokens:
            limit = "rollout.max_new_tokens" + " × agent.max_turns" * self.agent.is_on
            raise ValueError(f"algorithm.overlong_buffer cannot exceed {limit}")
        if self.colocated and rollout.lag:
            raise ValueError(
                f"rollout.lag: {rollout.lag} needs servers on devices of their own; set vllm.colocate=false"
            )
        if rollout.engine == "vllm":
            self._check_timeout_outlasts_servers()
        return self

    def _check_timeout_outlasts_servers(self) -> None:
        for key, wait in (("start_timeout", self.vllm.start_timeout), ("timeout", self.vllm.timeout)):
            if self.train.timeout is not None and self.train.timeout <= wait:
                raise ValueError(
                    f"train.timeout ({self.train.timeout:g}) would end the job as hung while it may still wait for a "
                    f"server; it must be above vllm.{key} ({wait:g})"
                )

    def _check_reward_sources(self) -> None:
        known = [*self.data.mixture, *self.data.eval_sets]
        for index, reward in enumerate(self.rewards):
            if reward.sources and not self.data.mixture:
                raise ValueError(f"rewards.{index}.sources needs a data.mixture, whose sources have names")
            if unknown := [name for name in reward.sources if name not in known]:
                raise ValueError(
                    f"rewards.{index}.sources has {unknown[0]!r}, but the sources and evaluation sets are named "
                    f"{', '.join(known)}{did_you_mean(unknown[0], known)}"
                )
        if not self.rewards or self.agent.function or self.agent.environment:  # these may score every source
            return
        weighted = [reward for reward in self.rewards if reward.weight] or self.rewards
        for name in (*self.data.weights, *self.data.eval_sets):
            if not any(reward.covers(name) for reward in weighted):
                raise ValueError(f"no reward with a weight has {name!r} among its sources, so it would get no score")

    @property
    def colocated(self) -> bool:
        """Whether trainer and engine take turns on the same devices."""
        return self.rollout.engine == "vllm" and self.vllm.colocate

    @property
    def reward_weights(self) -> dict[str, float]:
        """Each reward's weight by its name. The last is that of an agent's function or environment, if there is one."""
        own = self.agent.function or self.agent.environment
        return weights_by_name((*self.rewards, RewardConfig(function=own)) if own else self.rewards)

    @property
    def object_names(self) -> list[str]:
        """The names of the Python objects that stand in for data or functions. A replay needs only its loss's."""
        names = [self.algorithm.objective, self.algorithm.advantage]
        if self.rollout.engine != "replay":
            names += [name for _, name in self.data.named_sources()]
            names += [*(reward.function for reward in self.rewards), *self.agent.import_paths.values()]
        return list(filter(is_object, names))

    @property
    def episode_tokens(self) -> int:
        """The most that an episode can sample in training."""
        return self.rollout.max_new_tokens * (self.agent.max_turns if self.agent.is_on else 1)

    @property
    def longest_completion(self) -> int:
        return max(self.rollout.max_new_tokens, self.eval.max_new_tokens or 0)

    @property
    def importance_level(self) -> Literal["none", "token", "sequence"]:
        if self.algorithm.importance == "auto":
            return "token" if self.rollout.lag else "none"
        return self.algorithm.importance


def _errors_at(causes: dict[Key, str]) -> ValidationError:
    """Each is placed at its key, so that it names its line."""
    return ValidationError.from_exception_data(
        "Config",
        [{"type": "value_error", "loc": key, "input": None, "ctx": {"error": cause}} for key, cause in causes.items()],
    )
