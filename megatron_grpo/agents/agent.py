"""A run's agent: run its episodes, and say how each ended."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace

from megatron_grpo.agents.conversation.dialogue import Chat, ConversationError, Dialogue
from megatron_grpo.agents.endpoint.caller import Caller
from megatron_grpo.agents.endpoint.server import Endpoint
from megatron_grpo.agents.limits import LimitError, Unfinished
from megatron_grpo.agents.loops import EpisodeLoop
from megatron_grpo.agents.processes.host import AgentError
from megatron_grpo.agents.processes.pool import Process, Processes
from megatron_grpo.agents.processes.program import Description
from megatron_grpo.config.sections.agent import AgentConfig
from megatron_grpo.records import AGENT, Attempt, Prompt, Request, Sample
from megatron_grpo.rewards.workers.calls import Outcome
from megatron_grpo.usercode.failures import Cause

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Agent:
    config: AgentConfig
    seconds: float  # for one call of the user's code
    processes: Processes
    description: Description
    chat: Chat
    endpoint: Endpoint | None  # for `agent.function`
    wants_snapshots: bool  # a reward reads `environments`
    warns: bool  # on one leader, so that a warning is shown once
    _reported: set[tuple[str, str]] = field(default_factory=set)

    async def run(self, prompt: Prompt, opening: Request, sample: Sample) -> Attempt:
        """What was sampled before a failure is kept, for the rollouts file."""
        dialogue = Dialogue(self.chat, opening, sample)
        outcome: Outcome | Unfinished = None
        failure = snapshot = None
        try:
            async with self.processes.for_episode(self.seconds) as process:
                if self.endpoint:
                    outcome = await self._serve(self.endpoint, dialogue, process, prompt)
                else:
                    outcome, snapshot = await self._drive(dialogue, process, prompt)
        except AgentError as error:
            failure = error.cause
        except ConversationError as error:
            failure = str(error)
        if outcome is Unfinished.RAN_OUT:
            dialogue.ran_out = dialogue.ran_out or LimitError("own_limit", "it met a limit of its own")
        attempt = await asyncio.to_thread(dialogue.attempt)  # the texts of many rows take long to decode
        if not attempt.rows:
            return replace(attempt, failures={AGENT: failure or str(dialogue.ran_out or "it never called the model")})
        return replace(
            attempt,
            failures={AGENT: failure} if failure else {},
            reward=None if isinstance(outcome, Unfinished) else outcome,
            environment=snapshot,
            is_unfinished=bool(dialogue.ran_out) or isinstance(outcome, Unfinished),
        )

    async def _drive(self, dialogue: Dialogue, process: Process, prompt: Prompt) -> tuple[Outcome, bytes | None]:
        codec, seconds = self.chat.codec, self.seconds
        messages = codec.template.messages(prompt.content)
        messages = await process.ask("begin", dialogue.opening.seed, prompt, messages, seconds=seconds)
        loop = EpisodeLoop(dialogue, process, seconds, bool(self.config.environment), self._report_once)
        with suppress(LimitError):
            play = loop.exchange_texts if self.description.reads_text else loop.use_tools
            await play(messages, codec.tools_for(prompt))
        reward, snapshot = await process.ask("finish", self.wants_snapshots, seconds=seconds)
        return reward, snapshot

    async def _serve(
        self, endpoint: Endpoint, dialogue: Dialogue, process: Process, prompt: Prompt
    ) -> Outcome | Unfinished:
        caller, seed = Caller(dialogue), dialogue.opening.seed
        with endpoint.admitting(caller) as arguments:
            try:
                outcome: Outcome | Unfinished = await process.ask(
                    "run", seed, prompt, arguments, seconds=self.seconds, overdue=caller.watch(self.seconds)
                )
            except LimitError:  # it asked again for what was refused
                return Unfinished.RAN_OUT
            except AgentError as error:
                if not dialogue.ran_out:
                    raise
                # It is still truncated, and its own reward has failed.
                return Cause(f"after {dialogue.ran_out.code}: {error}", getattr(error.cause, "traceback", ""))
        return outcome

    def _report_once(self, tool: str, problem: str) -> None:
        """Warn once for each kind of error, or the model's own mistakes would hide a fault in the tool."""
        if self.warns and (kind := (tool, problem.partition(":")[0])) not in self._reported:
            self._reported.add(kind)
            logger.warning("the tool %s failed, and the model is told so: %.300r", tool, problem)
