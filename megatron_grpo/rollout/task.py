"""A leader's prompts, tokenizer, reward functions and agent, checked before any weights load."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from megatron_grpo.agents.agent import Agent
from megatron_grpo.agents.conversation.dialogue import Chat
from megatron_grpo.agents.endpoint.server import Endpoint
from megatron_grpo.agents.processes.pool import Processes
from megatron_grpo.agents.toolbox import Toolbox
from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.tools import Tool, tools_of
from megatron_grpo.config import Config
from megatron_grpo.config.sections.agent import AgentConfig
from megatron_grpo.data import Data, check_lengths, load_data
from megatron_grpo.data.history import PromptHistory
from megatron_grpo.data.loading import check_template_is_used, warn_of_overlap
from megatron_grpo.engines.loop import BackgroundLoop
from megatron_grpo.errors import InputError
from megatron_grpo.models import Architecture, ModelSource
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.records import Message, Prompt
from megatron_grpo.rewards import Scorer
from megatron_grpo.rewards.workers.calls import RunContext, RunLength

logger = logging.getLogger(__name__)

MAX_EVAL_SAMPLES = 4_194_304  # of one set; every rank holds them all


@dataclass(frozen=True)
class Task:
    codec: Codec
    data: Data
    scorer: Scorer
    max_tokens: int  # of any prompt with its completion
    agent: Agent | None = None

    def conversation(self, prompt: Prompt) -> list[Message] | None:
        """The messages that the chat template is given, if it is used."""
        return self.codec.template.messages(prompt.content) if self.codec.is_chat(prompt) else None


@contextmanager
def open_task(
    config: Config,
    source: ModelSource,
    ranks: Ranks | None,
    now: datetime | None = None,
    history: PromptHistory | None = None,
) -> Iterator[Task]:
    """Collective among the leaders, if there are `ranks`. `now` is the time that a chat template sees."""
    shard = (ranks.place.data, ranks.layout.data) if ranks else (0, 1)
    load = partial(
        load_prompts, config, source, now, shard, ranks.gather_among_leaders if ranks else _alone, history=history
    )
    context = RunContext(now or datetime.now(), config.data.chat_template_kwargs, shard[1] * config.scoring.workers)
    with ExitStack() as stack:
        if config.agent.is_on:
            task = _with_agent(config, source.architecture, load, context, stack, warns=shard[0] == 0)
        else:
            if config.agent != AgentConfig() and shard[0] == 0:
                logger.warning("the agent section has no effect without tools, environment or function")
            scorer = stack.enter_context(Scorer(config.rewards, config.scoring, context=context))
            codec, data, longest = load()
            task = Task(codec, data, scorer, longest + config.longest_completion)
        task.scorer.require_columns([task.data.train, *task.data.eval.values()])
        task.scorer.length = run_length(config, task.data)
        yield task


def run_length(config: Config, data: Data, stage_began: int = 0) -> RunLength:
    steps = config.train.steps or 0  # until `train.epochs` is turned into steps
    return RunLength(steps, len(data.train) / config.rollout.prompts_per_step, config.train.epochs, stage_began)


def _with_agent(
    config: Config,
    model: Architecture,
    load: Callable[..., tuple[Codec, Data, int]],
    context: RunContext,
    stack: ExitStack,
    warns: bool,
) -> Task:
    processes = stack.enter_context(closing(Processes(config.agent, warns)))
    with closing(BackgroundLoop()) as loop:  # the engine's loop does not exist yet
        description = loop.run(processes.prepare())
    if not description.gives_reward and not config.rewards and not config.teacher.is_on:
        raise InputError("rewards needs at least one function, as agent.environment has no get_reward")
    is_optional = bool(config.teacher.is_on and config.agent.function and not config.rewards)  # it need not give one
    own_reward = list(config.reward_weights)[-1] if description.gives_reward else None
    scorer = stack.enter_context(Scorer(config.rewards, config.scoring, own_reward, is_optional, context))
    toolbox = Toolbox(config, description)
    codec, data, _ = load(toolbox.tools_for)
    chat = Chat(codec, config.agent.max_turns, context_limit(config, model))
    toolbox.check(data, chat)
    endpoint = stack.enter_context(closing(Endpoint(config.model.path, warns))) if config.agent.function else None
    agent = Agent(config, processes, description, chat, endpoint, scorer.reads("environments"), warns)
    return Task(codec, data, scorer, chat.max_tokens, agent)


def _alone(value: Any) -> list[Any]:
    return [value]


def load_prompts(
    config: Config,
    source: ModelSource,
    now: datetime | None = None,
    shard: tuple[int, int] = (0, 1),
    gather: Callable[[Any], list[Any]] = _alone,
    tools_for: Callable[[Prompt], list[Tool] | None] = tools_of,
    history: PromptHistory | None = None,
) -> tuple[Codec, Data, int]:
    """The codec, the prompts that are kept, and a bound on the tokens of the longest.

    Every check on prompts and tokenizer is made here, so that `check` and `train` agree.
    `shard` is (this leader, leaders), and `gather` collects one value from each.
    """
    limit = prompt_limit(config, source.architecture)
    settings = config.data.model_copy(update={"chat_template": True}) if config.agent.is_on else config.data
    codec = Codec(source.description, settings, now, tools_for)
    data = load_data(config.data, config.seed, history)
    check_template_is_used(data, settings)
    data, longest = check_lengths(data, codec, config.data, limit, shard, gather, source.architecture.vocab_size)
    for name, prompts in data.eval.items():
        if len(prompts) * config.eval.samples > MAX_EVAL_SAMPLES:
            raise InputError(
                f"the evaluation set {name} has {len(prompts):,} prompts, which with eval.samples "
                f"({config.eval.samples:,}) is over the limit of {MAX_EVAL_SAMPLES:,} completions"
            )
    if shard[0] == 0:
        warn_of_overlap(data, config.data)
    return codec, data, longest


def prompt_limit(config: Config, model: Architecture) -> int:
    model.check_length(config.longest_completion + 1, "a one-token prompt with max_new_tokens")
    return context_limit(config, model) - config.longest_completion


def context_limit(config: Config, model: Architecture) -> int:
    if config.agent.is_on and (limit := config.agent.max_context_tokens):
        model.check_length(limit, "agent.max_context_tokens")
        return limit
    return model.max_positions
