"""The root of the schema, and the rules that span its sections."""

import math
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError, model_validator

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

    @model_validator(mode="after")
    def _check_group_size(self) -> Self:
        if self.rollout.group_size > 1 or self.teacher.is_on or self.is_supervised:
            return self
        cause = "must be at least 2 without a teacher, because an advantage compares the completions of one prompt"
        raise _errors_at({("rollout", "group_size"): cause})

    @model_validator(mode="after")
    def _check_supervised(self) -> Self:
        unusable = {
            "a teacher": self.teacher.is_on,
            "data.assistant_prefix": self.data.assistant_prefix,
            "algorithm.turn_weight": self.algorithm.turn_weight,
            "algorithm.router_replay: sampler": self.algorithm.router_replay == "sampler",
        }
        if self.is_supervised and (found := [name for name, is_set in unusable.items() if is_set]):
            raise ValueError(f"algorithm.objective: sft trains on given completions, so it cannot use {found[0]}")
        return self

    @model_validator(mode="after")
    def _check_quantized(self) -> Self:
        if (setting := self.model.quantize) != "none" and not self.lora.is_on:
            raise ValueError(f"model.quantize: {setting} needs LoRA, as quantized weights are frozen; set lora.rank")
        if setting != "none" and self.model.layers == "transformer_engine":
            raise ValueError(f"model.quantize: {setting} needs model.layers: local, and not transformer_engine")
        return self

    @model_validator(mode="after")
    def _check_merged_model(self) -> Self:
        if self.checkpoint.merged_model is False and not self.lora.is_on:
            raise ValueError("checkpoint.merged_model: false needs LoRA, as model/ is all that another run gives")
        return self

    @model_validator(mode="after")
    def _refuse_secrets(self) -> Self:
        without_secrets(self.model_dump(), found := list[Key]())
        if found:
            raise _errors_at({key: advice(key) for key in found})
        return self

    @model_validator(mode="after")
    def _check_eval_sets(self) -> Self:
        for name in self.data.eval_sets:
            try:
                self.eval_of(name)
            except ValidationError as error:
                cause = str(error.errors()[0]["ctx"]["error"]).replace("eval.temperature", "a temperature")
                raise _errors_at({("data", "eval", name): cause}) from None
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
        if not (names := list(self.reward_weights)) and not self.teacher.is_on and not self.is_supervised:
            raise ValueError(
                "rewards needs at least one function, unless agent.function or agent.environment gives the reward, "
                "there is a teacher, algorithm.objective is sft, or rollout.engine is replay"
            )
        if rollout.max_refills and not self.is_supervised and (not names or rollout.group_size == 1):
            raise ValueError("rollout.max_refills needs rewards and a group_size above 1, or it discards every group")
        if not names and self.teacher.is_on and not self.teacher.coef:
            raise ValueError("with no rewards and a teacher.coef of 0, there is nothing to learn from")
        if self.agents and self.data.assistant_prefix:
            raise ValueError("data.assistant_prefix cannot be combined with an agent, whose replies are whole messages")
        for source, agent in self.agents.items():
            sets = [name for name in self.data.eval_sets if source in (None, name)]
            if (agent.max_context_tokens or math.inf) <= max(map(self.room_for_reply, [None, *sets])):
                key = f"{self.agent_key(source)}.max_context_tokens"
                raise ValueError(f"{key} leaves no room for a prompt beside max_new_tokens")
        if algorithm.turn_weight and not any(agent.reward_path for agent in self.agents.values()):
            raise ValueError(
                "algorithm.turn_weight needs an agent.function or agent.environment that rewards its calls"
            )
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
        if algorithm.overlong_buffer > min(map(self.episode_tokens_of, self.data.weights or [""])):
            limit = "rollout.max_new_tokens" + " × agent.max_turns" * bool(self.agents)
            raise ValueError(f"algorithm.overlong_buffer cannot exceed {limit}")
        if self.colocated and rollout.lag:
            raise ValueError(
                f"rollout.lag: {rollout.lag} needs servers on devices of their own; set vllm.colocate=false"
            )
        if self.engine == "vllm":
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
        if not self.data.mixture or self.is_supervised or (self.teacher.is_on and not self.rewards):
            return
        weighted = [reward for reward in self.rewards if reward.weight] or self.rewards
        for name in (*self.data.weights, *self.data.eval_sets):
            if not self.agent_of(name).reward_path and not any(reward.covers(name) for reward in weighted):
                raise ValueError(f"no reward with a weight has {name!r} among its sources, so it would get no score")

    @property
    def writes_model(self) -> bool:
        """Whether a finished run has `model/`."""
        chosen = self.checkpoint.merged_model
        return self.model.quantize == "none" if chosen is None else chosen

    @property
    def is_supervised(self) -> bool:
        return self.algorithm.objective == "sft"

    @property
    def engine(self) -> Literal["torch", "vllm"] | None:
        """The one that samples. A replay has none, and SFT only to evaluate with rewards."""
        if self.rollout.engine == "replay" or (
            self.is_supervised and not (self.data.evaluated and self.reward_weights)
        ):
            return None
        return self.rollout.engine

    @property
    def temperature(self) -> float:
        """That of the loss's log-probs."""
        return 1.0 if self.is_supervised else self.rollout.temperature

    @property
    def colocated(self) -> bool:
        """Whether trainer and engine take turns on the same devices."""
        return self.engine == "vllm" and self.vllm.colocate

    @property
    def reward_weights(self) -> dict[str, float]:
        """Each reward's weight by its name. The last are those of agents' functions and environments."""
        return weights_by_name((*self.rewards, *(RewardConfig(function=path) for path in self._agent_reward_paths)))

    @property
    def agent_reward_names(self) -> dict[str, str]:
        """The name of each function's or environment's own reward, by its path."""
        return dict(zip(self._agent_reward_paths, list(self.reward_weights)[len(self.rewards) :], strict=True))

    @property
    def _agent_reward_paths(self) -> list[str]:
        return list(dict.fromkeys(agent.reward_path for agent in self.agents.values() if agent.reward_path))

    def agent_of(self, source: str | None) -> AgentConfig:
        own = self.data.mixture.get(source or "")
        return own.agent if own and own.agent else self.agent

    def agent_key(self, source: str | None) -> str:
        return "agent" if self.agent_of(source) is self.agent else f"data.mixture.{source}.agent"

    @property
    def agents(self) -> dict[str | None, AgentConfig]:
        """The agent of each source that has one. Without a mixture, the only source is None."""
        return {source: agent for source in self.data.source_names if (agent := self.agent_of(source)).is_on}

    @property
    def agent_paths(self) -> dict[str, str]:
        """The path of each tool, environment and function that the run uses, by its key."""
        return {
            self.agent_key(source) + key.removeprefix("agent"): path
            for source, agent in self.agents.items()
            for key, path in agent.import_paths.items()
        }

    @property
    def object_names(self) -> list[str]:
        """The names of the Python objects that stand in for data or functions. A replay needs only its loss's."""
        names = [self.algorithm.objective, self.algorithm.advantage]
        if self.rollout.engine != "replay":
            names += [name for _, name in self.data.named_sources()]
            names += [*(reward.function for reward in self.rewards), *self.agent_paths.values()]
        return list(filter(is_object, names))

    @property
    def episode_tokens(self) -> int:
        """The most that an episode can sample in training."""
        return max(map(self.episode_tokens_of, self.data.weights or [""]))

    def episode_tokens_of(self, source: str | None) -> int:
        agent = self.agent_of(source)
        return self.rollout.max_new_tokens * (agent.max_turns if agent.is_on else 1)

    @property
    def longest_completion(self) -> int:
        return max(map(self.room_for_reply, [None, *self.data.eval_sets]))

    def room_for_reply(self, eval_set: str | None) -> int:
        """The tokens to leave after a prompt of that set. Those of training leave room for `eval_split` too."""
        own = self.data.eval_sets.get(eval_set or "")
        return (own and own.max_new_tokens) or max(self.rollout.max_new_tokens, self.eval.max_new_tokens or 0)

    def eval_of(self, name: str) -> EvalConfig:
        """The `eval` section, with an evaluation set's own settings."""
        own = self.data.eval_sets.get(name)
        changes = own.model_dump(include=set(EvalConfig.model_fields), exclude_none=True) if own else {}
        greedy = {"samples": 1, "top_p": 1.0, "top_k": None} if changes.get("temperature") == 0 else {}
        return EvalConfig.model_validate(self.eval.model_dump() | greedy | changes)

    @property
    def importance_level(self) -> Literal["none", "token", "sequence"]:
        if self.is_supervised:
            return "none"
        if self.algorithm.importance == "auto":
            return "token" if self.rollout.lag else "none"
        return self.algorithm.importance


def _errors_at(causes: dict[Key, str]) -> ValidationError:
    """Each is placed at its key, so that it names its line."""
    return ValidationError.from_exception_data(
        "Config",
        [{"type": "value_error", "loc": key, "input": None, "ctx": {"error": cause}} for key, cause in causes.items()],
    )
