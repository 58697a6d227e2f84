"""Start the user's code for each of a run's agents, and make the agents once the tokenizer and the data are there."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing

from megatron_grpo.agents.agent import Agent
from megatron_grpo.agents.conversation.dialogue import Chat
from megatron_grpo.agents.endpoint.server import Endpoint
from megatron_grpo.agents.processes.pool import Processes
from megatron_grpo.agents.processes.program import Description
from megatron_grpo.agents.toolbox import Toolbox
from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.tools import Tool, tools_of
from megatron_grpo.config import Config
from megatron_grpo.config.sections.agent import AgentConfig
from megatron_grpo.data.prompts import PromptSet
from megatron_grpo.engines.loop import BackgroundLoop, together
from megatron_grpo.errors import InputError
from megatron_grpo.records import Prompt

logger = logging.getLogger(__name__)


class AgentPrograms:
    """They last until `stack` is closed. Sources with equal settings share one agent, kept under the first's name."""

    def __init__(self, config: Config, stack: ExitStack, warns: bool) -> None:
        self._config, self._stack, self._warns = config, stack, warns
        used = config.agents
        self._first = {name: next(other for other in used if used[other] == agent) for name, agent in used.items()}
        distinct = list(dict.fromkeys(self._first.values()))
        self._pools = {
            name: stack.enter_context(closing(Processes(used[name], warns, len(distinct)))) for name in distinct
        }
        self._toolboxes: dict[str | None, Toolbox] = {}
        if distinct:
            with closing(BackgroundLoop()) as loop:  # the engine's loop does not exist yet
                descriptions = loop.run(together(map(self._prepare, distinct)))
            for name, description in zip(distinct, descriptions, strict=True):
                self._toolboxes[name] = Toolbox(used[name], config.data.tools_key, description)
        if warns and config.agent != AgentConfig() and config.agent not in used.values():
            cause = "as each source has its own" if config.agent.is_on else "without tools, environment or function"
            logger.warning("the agent section has no effect %s", cause)

    @property
    def reward_names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, map(self._reward_name, self._pools))))

    @property
    def may_give_no_reward(self) -> bool:
        """A function need give none where there is a teacher, and nothing else."""
        config = self._config
        return config.teacher.is_on and not config.rewards and any(each.function for each in config.agents.values())

    def tools_for(self, prompt: Prompt) -> list[Tool] | None:
        has_agent = prompt.source in self._first
        return self._toolboxes[self._first[prompt.source]].tools_for(prompt) if has_agent else tools_of(prompt)

    def agents(
        self, codec: Codec, sampled: Sequence[PromptSet], contexts: Mapping[str | None, int], wants_snapshots: bool
    ) -> dict[str | None, Agent]:
        """By source. `contexts` has the most tokens of each one's conversations."""
        config, agents, endpoint = self._config, {}, None
        if any(agent.function for agent in config.agents.values()):
            endpoint = self._stack.enter_context(closing(Endpoint(config.model.path, self._warns, codec.sees_images)))
        parts = [
            (name, rows.select(span)) for rows in sampled for name, span in rows.spans.items() if name in self._first
        ]
        for name, toolbox in self._toolboxes.items():
            settings, chat = toolbox.config, Chat(codec, toolbox.config.max_turns, contexts[name])
            toolbox.check((rows for source, rows in parts if self._first[source] == name), chat)
            agents[name] = Agent(
                config=settings,
                seconds=settings.timeout or config.scoring.timeout,
                processes=self._pools[name],
                description=toolbox.description,
                chat=chat,
                endpoint=endpoint if settings.function else None,
                reward_name=self._reward_name(name),
                weighs_turns=bool(config.algorithm.turn_weight),
                wants_snapshots=wants_snapshots,
                warns=self._warns,
            )
        return {source: agents[first] for source, first in self._first.items()}

    async def _prepare(self, name: str | None) -> Description:
        config, key = self._config, self._config.agent_key(name)
        try:
            description = await self._pools[name].prepare()
        except InputError as error:  # whose message begins with the key `agent`
            raise InputError(key + str(error).removeprefix("agent")) from None
        if not description.gives_reward and not config.rewards and not config.teacher.is_on and config.engine:
            raise InputError(f"rewards needs at least one function, as {key}.environment has no get_reward")
        return description

    def _reward_name(self, name: str | None) -> str | None:
        toolbox = self._toolboxes[name]
        path = toolbox.config.reward_path
        return self._config.agent_reward_names[path] if path and toolbox.description.gives_reward else None
