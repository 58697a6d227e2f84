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
from megatron_grpo.agents.results import Result, ResultError
from megatron_grpo.config.sections.agent import AgentConfig
from megatron_grpo.records import AGENT, Attempt, Occasion, Prompt, Request, Sample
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
    reward_name: str | None  # of its own reward, if it gives one
    weighs_turns: bool  # so that the order of its calls matters, even where none has a reward
    wants_snapshots: bool  # a reward reads `environments`
    warns: bool  # on one leader, so that a warning is shown once
    _reported: set[tuple[str, str]] = field(default_factory=set)

    async def run(self, prompt: Prompt, opening: Request, sample: Sample, occasion: Occasion) -> list[Attempt]:
        """One for each role that spoke. What was sampled before a failure is kept, for the rollouts file."""
        dialogue = Dialogue(self.chat, opening, sample)
        outcome: Result | str | Unfinished = Result()
        failure = snapshot = None
        try:
            async with self.processes.for_episode(self.seconds) as process:
                if self.endpoint:
                    outcome = await self._serve(self.endpoint, dialogue, process, prompt, occasion)
                else:
                    outcome, snapshot = await self._drive(dialogue, process, prompt, occasion)
        except AgentError as error:
            failure = error.cause
        except ConversationError as error:
            failure = str(error)
        if outcome is Unfinished.RAN_OUT:
            dialogue.ran_out = dialogue.ran_out or LimitError("own_limit", "it met a limit of its own")
        if not dialogue.calls:
            cause = failure or str(dialogue.ran_out or "it never called the model")
            return [replace(dialogue.attempt(), failures={AGENT: cause})]
        attempts = await asyncio.to_thread(self._by_role, dialogue, outcome)  # the texts of many rows take long
        return [replace(each, failures={AGENT: failure} if failure else {}, environment=snapshot) for each in attempts]

    def _by_role(self, dialogue: Dialogue, outcome: Result | str | Unfinished) -> list[Attempt]:
        result, problem = outcome if isinstance(outcome, Result) else Result(), outcome
        try:
            of_calls, of_roles = result.call_rewards(dialogue.calls), result.role_rewards(dialogue.calls)
        except ResultError as error:
            of_calls, of_roles, problem = {}, {}, str(error)
        is_unfinished = bool(dialogue.ran_out) or isinstance(outcome, Unfinished)
        attempts = [
            replace(
                dialogue.attempt(role, of_calls if of_calls or self.weighs_turns else None),
                reward=problem if isinstance(problem, str) else of_roles.get(role),
                is_unfinished=is_unfinished and (role in of_roles or not of_roles),
            )
            for role in dict.fromkeys(role for role, _ in dialogue.calls)
        ]
        if self.weighs_turns and is_unfinished and not isinstance(outcome, Result):
            # Its calls' rewards are not known. As zeros, they would beat those of episodes that pay for each turn.
            attempts = [replace(each, rows=tuple(replace(row, calls=()) for row in each.rows)) for each in attempts]
        # The metrics go to one role, so that each episode counts once in their means.
        lead = next((place for place, each in enumerate(attempts) if each.role in of_roles), 0)
        unclaimed = {"score": result.score} if result.score is not None and None not in of_roles else {}
        attempts[lead] = replace(attempts[lead], metrics={**result.metrics, **unclaimed})
        return attempts

    async def _drive(
        self, dialogue: Dialogue, process: Process, prompt: Prompt, occasion: Occasion
    ) -> tuple[Result | str, bytes | None]:
        codec, seconds = self.chat.codec, self.seconds
        messages = codec.template.messages(prompt.content, prompt.images)
        messages = await process.ask("begin", dialogue.opening.seed, occasion, prompt, messages, seconds=seconds)
        loop = EpisodeLoop(dialogue, process, seconds, bool(self.config.environment), self._report_once)
        with suppress(LimitError):
            play = loop.exchange_texts if self.description.reads_text else loop.use_tools
            await play(messages, codec.tools_for(prompt))
        result, snapshot = await process.ask("finish", self.wants_snapshots, seconds=seconds)
        return result, snapshot

    async def _serve(
        self, endpoint: Endpoint, dialogue: Dialogue, process: Process, prompt: Prompt, occasion: Occasion
    ) -> Result | str | Unfinished:
        caller, seed = Caller(dialogue, endpoint.model), dialogue.opening.seed
        with endpoint.admitting(caller) as arguments:
            try:
                outcome: Result | str | Unfinished = await process.ask(
                    "run", seed, occasion, prompt, arguments, seconds=self.seconds, overdue=caller.watch(self.seconds)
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
