"""The episodes that we drive: the model with tools, and the model with an environment that reads its text."""

from collections.abc import Callable
from dataclasses import dataclass

from megatron_grpo.agents.conversation.dialogue import ConversationError, Dialogue
from megatron_grpo.agents.conversation.history import tool_message
from megatron_grpo.agents.processes.pool import Process, TimedOutError
from megatron_grpo.agents.processes.program import ToolResult
from megatron_grpo.chat.image_parts import IMAGES
from megatron_grpo.chat.tools import Tool, function_of, tools_to_show
from megatron_grpo.records import Message
from megatron_grpo.rewards.workers.snapshots import ITEMS

_NO_CALL = {"id": "000000000", "function": {"name": "unknown"}}


@dataclass
class EpisodeLoop:
    """Either method raises `LimitError` if the episode runs out of turns or context."""

    dialogue: Dialogue
    process: Process
    seconds: float  # for each call in the process
    has_environment: bool
    report: Callable[[str, str], None]  # a tool's name, and how it failed

    async def use_tools(self, messages: list[Message], tools: list[Tool] | None) -> None:
        """Run tools until a reply calls none. The last turn's are not run: the model would never see their results."""
        shown, names = tools_to_show(tools, messages), [function_of(tool)["name"] for tool in tools or ()]
        while True:
            (turn,) = await self.dialogue.call(messages, shown, callable_tools=tools)
            if "tool_calls" not in turn.message and not turn.malformed:
                return
            self.dialogue.require_turns()
            messages = [*messages, turn.message]
            if turn.malformed:
                messages.append(self._complaint(f"the tool call is malformed: {turn.malformed}"))
            for call in turn.message.get("tool_calls", ()):
                result = await self._run_tool(**call["function"], offered=names)
                if result.has_failed:
                    self.dialogue.count_tool_failure()
                message = tool_message(call, _error(result.text) if result.has_failed else result.text)
                message |= {IMAGES: result.images} if result.images else {}
                messages.append(message | {ITEMS: result.items} if result.items else message)

    async def exchange_texts(self, messages: list[Message], tools: list[Tool] | None) -> None:
        """Until the environment is done. It also sees a reply that was cut off, so that it can score that."""
        shown = tools_to_show(tools, messages)
        while True:
            (turn,) = await self.dialogue.call(messages, shown, callable_tools=None, as_text=True)
            text, observations, done = await self.process.ask("step", turn.message["content"], seconds=self.seconds)
            if done or turn.finish_reason == "length":
                return
            messages = [*messages, turn.message | {"content": text}, *observations]

    async def _run_tool(self, name: str, arguments: dict, offered: list[str]) -> ToolResult:
        if name not in offered:
            return ToolResult(f"there is no tool {name!r}; the tools are {', '.join(offered)}", has_failed=True)
        try:
            result: ToolResult = await self.process.ask("call_tool", name, arguments, seconds=self.seconds)
        except TimedOutError as error:
            if error.was_killed and self.has_environment:  # its state is gone
                raise
            self.report(name, str(error))
            return ToolResult(f"the tool timed out after {self.seconds:g} s", has_failed=True)
        if result.images and self.dialogue.chat.codec.sees_images:
            try:
                await self.dialogue.add_images(result.images)
            except ConversationError as error:  # the model may have asked for a crop that is too narrow
                result = ToolResult(str(error), has_failed=True)
        if result.has_failed:
            self.report(name, result.text)
        return result

    def _complaint(self, text: str) -> Message:
        if self.dialogue.chat.history.takes_result_without_call:
            return tool_message(_NO_CALL, _error(text))
        return {"role": "user", "content": _error(text)}


def _error(text: str) -> str:
    return str({"error": text})  # as TRL writes it
