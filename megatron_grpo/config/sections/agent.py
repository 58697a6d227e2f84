"""The section that makes an episode more than one call of the model."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from megatron_grpo.config.sections.base import Location, Section


class AgentConfig(Section):
    """Episodes of several calls: `function`, or `tools` and `environment`. docs/agents.md has the signatures."""

    tools: Annotated[tuple[str, ...], Location.FUNCTION] = ()
    """Functions with type hints and a docstring, each as file.py:name or module:name."""
    environment: Annotated[str | None, Location.FUNCTION] = None
    """A class in TRL's or SkyRL-gym's form, made once for each episode."""
    environment_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for that class. SkyRL-gym's gets them as `env_config`."""
    function: Annotated[str | None, Location.FUNCTION] = None
    """Your own agent, which talks to an endpoint with OpenAI's and Anthropic's APIs."""
    function_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for that function."""
    max_turns: int = Field(8, ge=1, le=10_000)
    """Calls of the model in an episode. `rollout.max_new_tokens` limits each."""
    max_context_tokens: int | None = Field(None, ge=2)
    """The longest conversation that the model sees, with its reply. null: the model's context."""
    timeout: float | None = Field(None, gt=0)
    """Seconds for one call of a tool or of an environment's method, or for `function` between two calls of the model.
    null: as `scoring.timeout`."""
    unfinished_reward: float | None = Field(None, ge=-1e38, le=1e38)
    """The reward of an episode that ran out of turns or context, and has none of its own. null: 0, or its group's
    lowest if that is less."""
    concurrency: int | None = Field(None, ge=1, le=4096)
    """Episodes that may run at once on each DP leader. Each has a process. null: 256, or as many as fit in memory."""
    preload: tuple[str, ...] = ()
    """Modules to import once for all processes, such as one that reads a large corpus. They share what it made."""

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if self.function and (self.tools or self.environment):
            raise ValueError("function runs its own tools, so it cannot be combined with tools or environment")
        if self.environment_kwargs and not self.environment:
            raise ValueError("environment_kwargs needs environment")
        if self.function_kwargs and not self.function:
            raise ValueError("function_kwargs needs function")
        for key, path in self.import_paths.items():
            if not all(path.rpartition(":")) or path.startswith("__main__:"):
                raise ValueError(
                    f"{key} is {path!r}; agents run in other processes, so name it as file.py:name or module:name"
                )
        return self

    @property
    def import_paths(self) -> dict[str, str]:
        """The path of each tool, environment and function, by its key. Empty if the run has no agent."""
        named = {"agent.environment": self.environment, "agent.function": self.function}
        tools = {f"agent.tools.{index}": path for index, path in enumerate(self.tools)}
        return tools | {key: path for key, path in named.items() if path is not None}

    @property
    def reward_path(self) -> str | None:
        """The code that may give a reward of its own."""
        return self.function or self.environment

    @property
    def is_on(self) -> bool:
        return bool(self.import_paths)
