"""Which tools each row offers the model, and whether the data suits the agent."""

from collections.abc import Iterable
from dataclasses import dataclass

from megatron_grpo.agents.conversation.dialogue import Chat, ConversationError
from megatron_grpo.agents.processes.program import Description
from megatron_grpo.chat.tools import Tool, function_of, tools_of
from megatron_grpo.config.sections.agent import AgentConfig
from megatron_grpo.config.sections.base import did_you_mean
from megatron_grpo.data.prompt_format import fold
from megatron_grpo.data.prompts import PromptSet
from megatron_grpo.data.tools import read_tool_names
from megatron_grpo.errors import InputError
from megatron_grpo.records import Occasion, Prompt


@dataclass(frozen=True)
class Toolbox:
    config: AgentConfig
    tools_key: str | None
    description: Description

    def tools_for(self, prompt: Prompt) -> list[Tool] | None:
        """A row may describe its tools, or name them. Otherwise it gets them all."""
        row_tools, known = tools_of(prompt), {function_of(tool)["name"]: tool for tool in self.description.tools}
        if not known:  # the agent, or the environment, runs whatever the row describes
            return row_tools
        names = (
            [function_of(tool)["name"] for tool in row_tools]
            if row_tools
            else read_tool_names(prompt.columns.get(self._column))
        )
        for name in names or ():
            if name not in known:
                raise InputError(
                    f"{prompt.origin}: this row offers the tool {name!r}, but the agent has only {', '.join(known)}"
                    f"{did_you_mean(name, known)}"
                )
        return row_tools or [known[name] for name in (known if names is None else names)] or None

    def check(self, sets: Iterable[PromptSet], chat: Chat) -> None:
        if self.description.tools:
            try:
                chat.check_tool_use(self.description.tools)
            except ConversationError as error:
                raise InputError(f"agent: {error}") from None
        for prompts in sets:
            columns = prompts[0].columns
            for name in self.description.columns:
                if name not in columns:
                    raise InputError(
                        f"{prompts[0].origin}: the agent needs the column {name!r}; the data has "
                        f"{', '.join(columns) or 'only prompts'}{did_you_mean(name, columns)}"
                        + f". A function also gets base_url, api_key, model, prompt and {', '.join(Occasion._fields)}"
                        * bool(self.config.function)
                    )
            for row, content in enumerate(prompts.contents()):
                if isinstance(content, list) and content[-1]["role"] == "assistant":
                    raise InputError(
                        f"{prompts[row].origin}: this prompt ends with an assistant message, which an agent cannot "
                        "continue: its replies are whole messages"
                    )
                if self._column in columns:
                    self.tools_for(prompts[row])

    @property
    def _column(self) -> str:
        return fold(self.tools_key or "")
