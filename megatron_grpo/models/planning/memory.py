"""Estimate what each pipeline stage's ranks hold, from the config alone, and choose a token budget that fits."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import NamedTuple, Self

from megatron_grpo.config import Config
from megatron_grpo.config.sections.training import USUAL_BUDGET, capacity
from megatron_grpo.kernels.head.chunks import CHUNK_TOKENS
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.lora import Adapter
from megatron_grpo.models.packing import unpacked_bytes
from megatron_grpo.models.planning.activations import LayerPlan, prefill_bytes
from megatron_grpo.models.planning.stage import Share, Stage, element_size, frozen_tower
from megatron_grpo.models.sharding import is_whole
from megatron_grpo.models.source import ModelSource
from megatron_grpo.parallel.layout import Layout

REFERENCE = "reference"  # the role of the frozen model that the KL term compares with
LEAST_BUDGET = 1024  # that `auto` takes
_BUDGETS = range(LEAST_BUDGET, 32_768 + 1, 512)
_EXPERT_SLACK = 0.5  # of the activations under EP, for a rank whose experts are popular
_HEAD_COPIES = 7  # of the last hidden states: before and after their norm, the loss tokens', and their gradients
_CACHE_SHARE = 0.5  # of the room beside the model's state, for an embedded engine that samples while training runs
_BATCHES_PER_STAGE = 4  # keep a pipeline's bubble under a fifth of its time


@dataclass(frozen=True)
class StageMemory:
    """Bytes on one rank."""

    weights: int
    gradients: int
    optimizer: int  # master weights and moments, unless they are on the host
    reference: int
    others: int  # the frozen models beside the reference
    engine: int  # what the embedded engine adds to a DP leader's peak, with the least cache that it runs in
    activations: int  # kept for backward
    prefix: int  # the keys of a prefix that several micro-batches share, and their gradients
    head: int  # its chunk of logits, and the gradients that pass through it and the embedding
    temporaries: int  # what a layer's backward takes beyond that, once the head is done
    host: int  # pinned memory for all that is offloaded, which is no part of `total`

    @property
    def total(self) -> int:
        return sum(astuple(self)) - self.host

    @property
    def in_a_pass(self) -> int:
        """The part of `total` that exists only while micro-batches run."""
        return self.activations + self.prefix + self.head + self.temporaries


class Models(NamedTuple):
    """The models that share a run's ranks."""

    policy: Architecture
    adapter: Adapter | None = None
    frozen: Mapping[str, Architecture] = {}  # by role. The reference is here only if it is another model

    @classmethod
    def of(cls, source: ModelSource, frozen: Mapping[str, ModelSource]) -> Self:
        return cls(source.architecture, source.adapter, {role: each.architecture for role, each in frozen.items()})


class _Lengths(NamedTuple):
    """The most tokens, over all CP ranks."""

    prompt: int
    row: int
    micro_batch: int
    held: int  # in a prefix that stays while several micro-batches run

    @classmethod
    def of(cls, config: Config, prompt_tokens: int | None) -> Self:
        prompt, shares = prompt_tokens or 0, config.train.share_prompts
        row = 0 if prompt_tokens is None else prompt + _row_growth(config, prompt)
        held = row if config.agents else prompt  # where a template rewrites earlier turns, those are a row's prompt
        budget = capacity(config.train.token_budget, held * shares)
        if prompt_tokens is None:
            held = min(2 * budget // 3, (not config.agents and config.data.max_prompt_tokens) or budget)
        return cls(prompt, row, max(budget, row), held * shares)


def estimate_memory(
    models: Models, config: Config, layout: Layout, on_gpu: bool, prompt_tokens: int | None
) -> list[StageMemory]:
    """Return what a rank of each stage holds. Without `prompt_tokens`, no row is longer than the budget."""
    chunks, element = config.parallel.virtual_pipeline, element_size(config.model, on_gpu)
    stages = (Stage(layout, chunks, index, element, on_gpu) for index in range(layout.pipeline))
    lengths, unpacked = _Lengths.of(config, prompt_tokens), unpacked_bytes(models.policy, layout, element, on_gpu)
    return [_StagePlan(models, config, stage, lengths, unpacked).memory() for stage in stages]


@dataclass(frozen=True)
class _StagePlan:
    models: Models
    config: Config
    stage: Stage
    lengths: _Lengths
    unpacked: int  # bytes of the largest weight that a product dequantizes

    def memory(self) -> StageMemory:
        (model, adapter, frozen), config, stage = self.models, self.config, self.stage
        trained = self._trained.total * stage.element
        others = {role: stage.weight_bytes(each) for role, each in frozen.items()}
        keeps_start = config.algorithm.kl_coef and (not adapter or adapter.stored)
        needs = [each.needs for each in self._layers]
        kept = stage.in_flight * sum(each.kept for each in needs)
        activations = int(max(kept + max(each.recomputed for each in needs), self._beside_the_pipeline()))
        around_head = _HEAD_COPIES * self._tokens * model.hidden_size * stage.element * stage.is_last
        head, working = self._head(), kept + max(around_head, *(each.working for each in needs)) + self._in_any_layer()
        temporaries = int(max(working - activations - head, 0))
        prefix, offloaded_prefix = self._prefix()
        optimizer, is_offloaded = self._optimizer(), config.optimizer.offload and stage.on_gpu
        offloaded = stage.in_flight * sum(each.offloaded for each in needs) + offloaded_prefix
        return StageMemory(
            weights=stage.weight_bytes(model) + (trained if adapter else 0),
            gradients=self._trained.total * 4,
            optimizer=0 if is_offloaded else optimizer,
            reference=others.pop(REFERENCE, trained if keeps_start else 0),
            others=sum(others.values()),
            engine=self._engine(activations + prefix + head + temporaries),
            activations=activations,
            prefix=prefix,
            head=head,
            temporaries=temporaries,
            host=int(offloaded) + optimizer * is_offloaded + self._engine_on_the_host(),
        )

    @property
    def _tokens(self) -> int:
        return -(-self.lengths.micro_batch // self.stage.layout.context)

    @cached_property
    def _trained(self) -> Share:
        return self.stage.trained(self.models.policy, self.models.adapter)

    @cached_property
    def _layers(self) -> list[LayerPlan]:
        return self._layers_of(self.models.policy)

    def _layers_of(self, model: Architecture) -> list[LayerPlan]:
        plans = {id(layer): LayerPlan(layer, self.config, self.stage, self._tokens) for layer in model.layers}
        return [plans[id(model.layers[index])] for index in self.stage.layers(model)]

    def _optimizer(self) -> int:
        layout, trained, is_sharded = self.stage.layout, self._trained, self.config.optimizer.name == "adamw"
        replicas = layout.data * layout.context
        expert_replicas = replicas * layout.tensor / (layout.expert * layout.expert_tensor)
        updated = trained.dense / replicas + trained.experts / expert_replicas if is_sharded else trained.total
        moment_bytes, master_bytes = 8 if is_sharded else 0, 4 if self.stage.element == 2 else 0
        return int(updated * (moment_bytes + master_bytes))

    def _beside_the_pipeline(self) -> float:
        """Return the most that a frozen model or a tower takes. Each runs while the policy's layers hold nothing."""
        stage, model, most = self.stage, self.models.policy, 0.0
        for frozen in self.models.frozen.values():
            prefix = 0 if self.config.train.recomputes_layers else self._held_numbers(frozen) * stage.element
            most = max(most, prefix + max(each.forward_only for each in self._layers_of(frozen)))
        if stage.is_first and model.vision:  # one image at a time, which may fill a prompt
            tower = model.vision.size.kept if model.trained_tower else model.vision.size.passing
            return max(most, self.lengths.prompt * tower * stage.element)
        return most

    def _in_any_layer(self) -> float:
        """Count the chunk's input, the tables of rope, and a weight's dequantized values or dummy gradient."""
        (model, adapter, _), stage = self.models, self.stage
        ropes = sum(8 * len(rope.frequencies) for rope in model.ropes)
        ends = self._layers[0].stream * (bool(adapter) or stage.layout.pipeline > 1)
        dummies = 0 if adapter else stage.largest_mlp(model) * stage.element
        return self._tokens * (ends + ropes) + dummies + self.unpacked

    def _head(self) -> int:
        (model, adapter, _), stage, size = self.models, self.stage, self.stage.element
        logit_size = 4 + size if self.config.model.float32_logits and size == 2 else size
        logits = min(self._tokens, CHUNK_TOKENS["cuda" if stage.on_gpu else "cpu"]) * stage.vocabulary(model)
        head = logits * logit_size + self._tokens * model.hidden_size * 4 if stage.is_last else 0
        if adapter or not (stage.is_first or stage.is_last):
            return head
        embeddings = stage.vocabulary(model) * model.hidden_size
        if stage.is_first and (per_layer := model.layers[0].embedding):  # the two gradients never exist at once
            embeddings = max(embeddings, per_layer.size // stage.layout.tensor)
        return head + embeddings * size

    def _prefix(self) -> tuple[int, int]:
        """Return a held prefix's bytes on the device, and on the host."""
        stage, numbers = self.stage, self._held_numbers(self.models.policy)
        if self.config.train.recomputes_layers:  # each frozen model has host memory of its own
            others = sum(map(self._held_numbers, self.models.frozen.values()))
            return 0, int(numbers * (4 + stage.element) + others * stage.element)
        joined = stage.in_flight * (stage.layout.context if self.config.train.recompute == "none" else 1)
        return int(numbers * (4 + stage.element * joined)), 0

    def _held_numbers(self, model: Architecture) -> float:
        """Count those in a held prefix's keys and values, and in its last hidden states."""
        width = sum(each.entries for each in self._layers_of(model)) + model.hidden_size * self.stage.is_last
        return width * self.lengths.held / self.stage.layout.context

    def _engine_on_the_host(self) -> int:
        """At lag 0, the embedded engine's own copy of a quantized base waits there during training."""
        model, stage = self.models.policy, self.stage
        takes_turns = stage.is_first and self.config.engine == "torch" and not self.config.rollout.lag
        if not (takes_turns and model.quantization) or is_whole(model, stage.layout):
            return 0
        return stage.alone().weight_bytes(model)

    def _engine(self, in_a_pass: int) -> int:
        """Return what the embedded engine adds to the peak of training, whose micro-batches take `in_a_pass`."""
        (model, adapter, _), config, size = self.models, self.config, self.stage.element
        if not (self.stage.is_first and config.engine == "torch"):
            return 0
        lone, factors = self.stage.alone(), adapter.parameter_count if adapter else 0
        weights = (factors or model.parameter_count) * size if config.rollout.lag else 0
        if not is_whole(model, self.stage.layout):
            weights = lone.weight_bytes(model) + (factors - frozen_tower(model)) * size
        cache = _least_to_sample(model, self.lengths.row, lone)
        if config.rollout.lag:
            return weights + cache
        # The two take turns: its weights arrive in the micro-batches' room, and its cache takes the gradients' too.
        return max(weights + max(cache - self._trained.total * 4, 0) - in_a_pass, 0)


def _least_to_sample(model: Architecture, row_tokens: int, stage: Stage) -> int:
    """Return the bytes of the embedded engine's cache for one row, and of a prefill beside it."""
    prefill = prefill_bytes(model, row_tokens, stage.element, stage.on_gpu)
    return row_tokens * model.cache_width * stage.element + model.row_state_bytes + prefill


def sampling_memory(model: Architecture, config: Config, prompt_tokens: int) -> int:
    """Return the least bytes on a GPU that runs the embedded engine: all the weights, and the cache of one episode."""
    lone = Stage(Layout(), 1, 0, element_size(config.model, on_gpu=True), on_gpu=True)
    return lone.weight_bytes(model) + _least_to_sample(model, _Lengths.of(config, prompt_tokens).row, lone)


def _row_growth(config: Config, prompt_tokens: int) -> int:
    """The most tokens after a prompt. Without a stated context, what tools return is unknown and left out."""
    contexts = {source: agent.max_context_tokens for source, agent in config.agents.items()}
    return max(
        max(0, context - prompt_tokens) if (context := contexts.get(source)) else config.episode_tokens_of(source)
        for source in config.data.source_names
    )


def fit_budget(models: Models, config: Config, layout: Layout, room: float) -> Config:
    """Return the config with the largest budget whose plan fits in `room` bytes on a rank, or with the least.

    A row that is longer than the budget trains alone, and needs what it needs at any budget.
    """
    if config.train.micro_batch_tokens != "auto":
        return config

    def peak(tokens: int) -> float:
        slack = _EXPERT_SLACK if layout.expert > 1 else 0
        stages = estimate_memory(models, with_budget(config, tokens), layout, True, None)
        return max(stage.total + slack * stage.activations for stage in stages)

    if config.engine == "torch" and config.rollout.lag:
        room -= (config.rollout.cache_gib or 0) * 2**30 or _CACHE_SHARE * max(room - peak(1), 0)
    budgets = [tokens for tokens in _BUDGETS if tokens <= _most_for_a_pipeline(config, layout)]
    return with_budget(config, budgets[max(bisect_right(budgets, room, key=peak) - 1, 0)])


def with_budget(config: Config, tokens: int) -> Config:
    return config.model_copy(update={"train": config.train.model_copy(update={"micro_batch_tokens": tokens})})


def _most_for_a_pipeline(config: Config, layout: Layout) -> float:
    """Return the largest budget that gives each stage enough micro-batches, if replies are half their limit."""
    if layout.pipeline == 1:
        return math.inf
    episodes = config.rollout.prompts_per_step * config.rollout.group_size / config.algorithm.updates_per_step
    tokens = episodes / layout.data * config.rollout.max_new_tokens / 2
    return max(tokens / (_BATCHES_PER_STAGE * layout.pipeline), USUAL_BUDGET)
