"""A leader's prompts, tokenizer, reward functions and agent, checked before any weights load."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from megatron_grpo.agents.agent import Agent
from megatron_grpo.agents.conversation.demonstrator import Demonstrator
from megatron_grpo.agents.programs import AgentPrograms
from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.template import NO_VISION
from megatron_grpo.chat.tools import Tool
from megatron_grpo.config import Config
from megatron_grpo.data import Data, check_lengths, load_data
from megatron_grpo.data.loading import check_template_is_used, require_demonstrations, warn_of_overlap
from megatron_grpo.data.overlap import PromptHistory
from megatron_grpo.errors import InputError
from megatron_grpo.models import Architecture, ModelSource
from megatron_grpo.parallel import heartbeat
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.records import Message, Prompt
from megatron_grpo.rewards import Scorer
from megatron_grpo.rewards.workers.calls import RunContext, RunLength

MAX_EVAL_SAMPLES = 4_194_304  # of one set; every rank holds them all
_IMAGE_THREADS = 4


@dataclass(frozen=True)
class Task:
    codec: Codec
    data: Data
    scorer: Scorer
    max_tokens: int  # of any prompt with its completion
    agents: dict[str | None, Agent]  # by the source of a prompt
    demonstrator: Demonstrator | None  # for SFT
    loss_only_sets: tuple[str, ...] = ()  # SFT's evaluation sets that the rewards cannot score

    def conversation(self, prompt: Prompt) -> list[Message] | None:
        """The messages that the chat template is given, if it is used."""
        return self.codec.template.messages(prompt.content, prompt.images) if self.codec.is_chat(prompt) else None

    def read_images(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """The prompts as they are drawn. Pillow decodes on several threads at once."""
        if not any(prompt.images for prompt in prompts):
            return list(prompts)

        def read(prompt: Prompt) -> Prompt:
            heartbeat.beat()
            return self.codec.with_read_images(prompt)

        with ThreadPoolExecutor(_IMAGE_THREADS, "images") as threads:
            return list(threads.map(read, prompts))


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
    gather, model = ranks.gather_among_leaders if ranks else _alone, source.architecture
    context = RunContext(now or datetime.now(), config.data.chat_template_kwargs, shard[1] * config.scoring.workers)
    with ExitStack() as stack:
        programs = AgentPrograms(config, stack, warns=shard[0] == 0)
        scorer = stack.enter_context(
            Scorer(config.rewards, config.scoring, programs.reward_names, programs.may_give_no_reward, context)
        )
        codec, data = _load_data(config, source, now, programs.tools_for, history)
        demonstrator = Demonstrator(codec) if config.is_supervised else None
        data, most = _check_lengths(config, model, data, codec, demonstrator, shard, gather)
        if shard[0] == 0:
            warn_of_overlap(data, config.data)
        sampled = list(data.eval.values()) if demonstrator else [data.train, *data.eval.values()]
        contexts = {name: context_limit(config, model, name) for name in config.agents}
        agents = programs.agents(codec, sampled, contexts, wants_snapshots=scorer.reads("environments"))
        if sampled:
            scorer.require_columns(sampled)
        scorer.length = run_length(config, data)
        if config.engine:
            most = max(contexts.get(name, most) for name in config.data.source_names)
        yield Task(codec, data, scorer, most, agents, demonstrator)


def run_length(config: Config, data: Data, stage_began: int = 0) -> RunLength:
    steps = config.train.steps or 0  # until `train.epochs` is turned into steps
    return RunLength(steps, len(data.train) / config.rollout.prompts_per_step, config.train.epochs, stage_began)


def _alone(value: Any) -> list[Any]:
    return [value]


def _load_data(
    config: Config,
    source: ModelSource,
    now: datetime | None,
    tools_for: Callable[[Prompt], list[Tool] | None],
    history: PromptHistory | None,
) -> tuple[Codec, Data]:
    if config.engine:
        source.architecture.check_length(config.longest_completion + 1, "a one-token prompt with max_new_tokens")
    sees_images = source.architecture.vision is not None
    if config.data.processor_kwargs and not sees_images:
        raise InputError(f"data.processor_kwargs would have no effect, as {NO_VISION}")
    data = load_data(config.data, config.seed, history, config.is_supervised, sees_images)
    if config.data.image_key and not data.has_images:
        cause = f"no row has an image under {config.data.image_key!r}" if sees_images else NO_VISION
        raise InputError(f"data.image_key would have no effect, as {cause}")
    is_chat = config.agents or data.has_images  # so that text rows beside image rows look the same to the model
    settings = config.data.model_copy(update={"chat_template": True}) if is_chat else config.data
    codec = Codec(source.description, settings, now, tools_for, sees_images)
    if data.has_images or config.data.processor_kwargs:
        codec.image_processor.check()
    check_template_is_used(data, settings)
    if config.is_supervised:
        require_demonstrations(data, config.data, is_sampled=bool(config.engine))
    for name, prompts in data.eval.items():
        if len(prompts) * (samples := config.eval_of(name).samples) > MAX_EVAL_SAMPLES:
            raise InputError(
                f"the evaluation set {name} has {len(prompts):,} prompts, which with eval.samples "
                f"({samples:,}) is over the limit of {MAX_EVAL_SAMPLES:,} completions"
            )
    return codec, data


def _check_lengths(
    config: Config,
    model: Architecture,
    data: Data,
    codec: Codec,
    demonstrator: Demonstrator | None,
    shard: tuple[int, int],
    gather: Callable[[Any], list[Any]],
) -> tuple[Data, int]:
    """The data that is kept, and a bound on a sampled completion with its prompt, or else on a demonstration.

    `shard` is (this leader, leaders), and `gather` collects one value from each.
    """

    def room_for_row(eval_set: str | None, source: str | None) -> int | None:
        return model.max_positions if eval_set is None or data.eval[eval_set][0].demonstration else None

    def room_for_prompt(eval_set: str | None, source: str | None) -> int | None:
        is_sampled = eval_set is not None or not demonstrator
        return context_limit(config, model, source) - config.room_for_reply(eval_set) if is_sampled else None

    check = partial(
        check_lengths, codec=codec, config=config.data, shard=shard, gather=gather, vocab_size=model.vocab_size
    )
    if demonstrator:
        data, longest = check(data, room=room_for_row, longest_row=demonstrator.longest_row)
        if not config.engine:
            return data, longest
        codec.warnings.clear()  # they have been shown
    data, longest = check(data, room=room_for_prompt)
    return data, min(longest + config.longest_completion, model.max_positions)


def context_limit(config: Config, model: Architecture, source: str | None) -> int:
    if (agent := config.agent_of(source)).is_on and agent.max_context_tokens:
        model.check_length(agent.max_context_tokens, f"{config.agent_key(source)}.max_context_tokens")
        return agent.max_context_tokens
    return model.max_positions
