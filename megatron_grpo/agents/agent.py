"""A run's agent: load and check the user's code, and run its episodes."""

import logging
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

from megatron_grpo.agents.caller import Caller
from megatron_grpo.agents.dialogue import Chat, ConversationError, Dialogue, LimitError
from megatron_grpo.agents.endpoint import Endpoint
from megatron_grpo.agents.host import AgentError, Host, Process, RaisedError
from megatron_grpo.agents.loops import Loop
from megatron_grpo.agents.program import Description
from megatron_grpo.config import Config
from megatron_grpo.engines.loop import BackgroundLoop, first
from megatron_grpo.errors import InputError
from megatron_grpo.records import AGENT, Attempt, Prompt, Request, Sample
from megatron_grpo.rewards.calls import Outcome
from megatron_grpo.user_code import LOAD_SECONDS

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Agent:
    config: Config
    host: Host
    description: Description
    chat: Chat
    endpoint: Endpoint | None  # for `agent.function`
    wants_snapshots: bool  # a reward reads `environments`
    speaks: bool
    _reported: set[tuple[str, str]] = field(default_factory=set)

    @property
    def seconds(self) -> float:
        return self.config.agent.timeout or self.config.scoring.timeout

    async def run(self, prompt: Prompt, opening: Request, sample: Sample) -> Attempt:
        """What was sampled before a failure is kept, for the rollouts file."""
        dialogue = Dialogue(self.chat, opening, sample)
        try:
            async with self.host.process() as process:
                if self.endpoint:
                    reward, snapshot = await self._serve(self.endpoint, dialogue, process, prompt), None
                else:
                    reward, snapshot = await self._drive(dialogue, process, prompt)
        except (AgentError, ConversationError) as error:
            return replace(dialogue.attempt(), failures={AGENT: str(error)})
        if not (attempt := dialogue.attempt()).rows:
            return replace(attempt, failures={AGENT: str(dialogue.ran_out or "it never called the model")})
        return replace(attempt, reward=reward, environment=snapshot)

    async def _drive(self, dialogue: Dialogue, process: Process, prompt: Prompt) -> tuple[Outcome, bytes | None]:
        codec, seconds = self.chat.codec, self.seconds
        messages = codec.template.messages(prompt.content)
        messages = await process.ask("begin", dialogue.opening.seed, prompt, messages, seconds=seconds)
        loop = Loop(dialogue, process, seconds, bool(self.config.agent.environment), self._report_once)
        with suppress(LimitError):
            play = loop.exchange_texts if self.description.reads_text else loop.use_tools
            await play(messages, codec.tools_for(prompt))
        reward, snapshot = await process.ask("finish", self.wants_snapshots, seconds=seconds)
        return reward, snapshot

    async def _serve(self, endpoint: Endpoint, dialogue: Dialogue, process: Process, prompt: Prompt) -> Outcome:
        await process.start()  # the wait for a fork is not the agent's time
        caller = Caller(dialogue)
        with endpoint.admitting(caller) as arguments:
            try:
                running = process.ask("run", dialogue.opening.seed, prompt, arguments, seconds=None)
                outcome: Outcome = await first([caller.watch(self.seconds), running])
            except RaisedError as error:
                if LimitError.is_quoted_in(str(error)):  # it did not catch our refusal: truncated, rather than broken
                    dialogue.ran_out = dialogue.ran_out or LimitError("uncaught", str(error))
                    return None
                if not dialogue.ran_out:
                    raise
                return f"after {dialogue.ran_out.code}: {error}"  # still truncated, and its reward has failed
        return outcome

    def _report_once(self, tool: str, problem: str) -> None:
        """Warn once for each kind of error, or the model's own mistakes would hide a fault in the tool."""
        if self.speaks and (kind := (tool, problem.partition(":")[0])) not in self._reported:
            self._reported.add(kind)
            logger.warning("the tool %s failed, and the model is told so: %.300r", tool, problem)


def describe(host: Host, speaks: bool) -> Description:
    """Load the user's code."""

    async def ask() -> Description:
        process = Process(host)
        try:
            description: Description = await process.ask("describe", seconds=LOAD_SECONDS)
        except AgentError as error:
            raise InputError(f"agent: {error}") from None
        finally:
            process.end()
        return description

    with closing(BackgroundLoop()) as loop:  # the engine's loop does not exist yet
        description = loop.run(ask())
    if speaks and description.threads:
        logger.warning(
            "importing the agent started threads (%s). Episodes run in forked processes, which do not have them; "
            "start them at first use instead",
            ", ".join(description.threads),
        )
    return description
