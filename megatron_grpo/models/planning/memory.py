"""Estimate what each pipeline stage's ranks hold, from the config alone, and choose a token budget that fits."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

from megatron_grpo.config import Config
from megatron_grpo.config.sections.training import USUAL_BUDGET, ModelConfig, capacity
from megatron_grpo.kernels.head.chunks import CHUNK_TOKENS
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.layers import Layer
from megatron_grpo.models.layers.block import Sizing
from megatron_grpo.models.lora import Adapter
from megatron_grpo.models.planning.fit import layers_per_stage
from megatron_grpo.models.sharding import is_whole, padded_vocab_size, tensor_parts
from megatron_grpo.models.source import ModelSource
from megatron_grpo.models.weights import Table
from megatron_grpo.parallel.layout import Layout

REFERENCE = "reference"  # the role of the frozen model that the KL term compares with
_USUAL_LENGTH = 0.25  # of a completion, as a share of its limit
_BUDGETS = range(1024, 32_768 + 1, 512)
_EXPERT_SLACK = 0.5  # of the activations under EP, for a rank whose experts are popular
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
    head: int  # its chunk of logits, and the gradients that pass through it and the embedding

    @property
    def total(self) -> int:
        return sum(astuple(self))


class Models(NamedTuple):
    """The models that share a run's ranks."""

    policy: Architecture
    adapter: Adapter | None = None
    frozen: Mapping[str, Architecture] = {}  # by role. The reference is here only if it is another model

    @classmethod
    def of(cls, source: ModelSource, frozen: Mapping[str, ModelSource]) -> Self:
        return cls(source.architecture, source.adapter, {role: each.architecture for role, each in frozen.items()})


def estimate_memory(
    models: Models, config: Config, layout: Layout, on_gpu: bool, prompt_tokens: int | None
) -> list[StageMemory]:
    """Return what a rank of each stage holds. Without `prompt_tokens`, no row is longer than the budget."""
    model, adapter = models.policy, models.adapter
    size, chunks = _element_size(config.model, on_gpu), config.parallel.virtual_pipeline
    sizing = Sizing(model.hidden_size, layout, size, size if on_gpu else 8)  # on CPU a norm keeps two float32 steps
    needs = {layer: _activations(layer, config, sizing) for layer in model.kinds}
    # A frozen model runs forward before the policy does, and holds one layer's activations at a time.
    frozen_layers = [layer for each in models.frozen.values() for layer in each.kinds]
    passing = [sum(_activations(each, config, sizing._replace(hidden=each.hidden_size))) for each in frozen_layers]
    vocabulary = _vocabulary(model, layout)
    longest = 0 if prompt_tokens is None else prompt_tokens + _row_growth(config, prompt_tokens)
    budget = capacity(config.train.token_budget, (prompt_tokens or 0) if config.train.share_prompts else 0)
    tokens = -(-max(budget, longest) // layout.context)
    stages = []
    for stage in range(layout.pipeline):
        first, last = stage == 0, stage == layout.pipeline - 1
        indices = _layers_of(model, layout, chunks, stage)
        kept, recomputed = zip(*(needs[model.layers[index]] for index in indices), strict=True)
        trained = base = _model_share(model, layout, chunks, stage)
        if adapter:
            trained = _share([adapter.layers[index].table for index in indices], layout)
        frozen = (base.total if adapter else 0) + (_frozen_tower(model) if first else 0)
        replicas = layout.data * layout.context
        expert_replicas = replicas * layout.tensor / (layout.expert * layout.expert_tensor)
        sharded = config.optimizer.name == "adamw"
        updated = trained.dense / replicas + trained.experts / expert_replicas if sharded else trained.total
        moment_bytes, master_bytes = 8 if sharded else 0, 4 if size == 2 else 0
        state = 0 if config.optimizer.offload and on_gpu else moment_bytes + master_bytes
        # 1F1B holds one micro-batch for each stage from here on. Interleaving warms up on more, smaller chunks.
        later = layout.pipeline - stage
        in_flight = later if chunks == 1 else (2 * later - 1 + (chunks - 1) * layout.pipeline) / chunks
        logit_size = 4 + size if config.model.float32_logits and size == 2 else size
        head_tokens = min(tokens, CHUNK_TOKENS["cuda" if on_gpu else "cpu"])
        head = head_tokens * vocabulary * logit_size + tokens * model.hidden_size * 4
        embedding_gradient = vocabulary * model.hidden_size * size if not adapter and (first or last) else 0
        if first and not adapter and (per_layer := model.layers[0].embedding):  # the two never exist at once
            embedding_gradient = max(embedding_gradient, per_layer.size * size // layout.tensor)
        keeps_start = config.algorithm.kl_coef and (not adapter or adapter.stored)
        others = {
            role: _model_share(each, layout, chunks, stage).total + (_frozen_tower(each) if first else 0)
            for role, each in models.frozen.items()
        }
        kl_weights = others.pop(REFERENCE, trained.total if keeps_start else 0)
        activations = int(tokens * max([in_flight * sum(kept) + max(recomputed), *passing]))
        if first and model.vision:  # one image at a time, which may fill a prompt, and never beside the pipeline
            tower = model.vision.size.kept if model.trained_tower else model.vision.size.passing
            activations = max(activations, (prompt_tokens or 0) * tower * size)
        head = (head if last else 0) + embedding_gradient
        engine = 0
        if first and config.engine == "torch":
            engine = _engine_weights(model, config.rollout.lag, layout, adapter) * size
            cache = longest * model.cache_width * size + model.row_state_bytes
            # At lag 0, the weights arrive in the activations' room, and the cache takes the gradients' too.
            engine += cache if config.rollout.lag else max(cache - trained.total * 4, 0) - activations - head
        stages.append(
            StageMemory(
                weights=(frozen + trained.total) * size,
                gradients=trained.total * 4,
                optimizer=int(updated * state),
                reference=kl_weights * size,
                others=sum(others.values()) * size,
                engine=max(engine, 0),
                activations=activations,
                head=head,
            )
        )
    return stages


def server_memory(model: Architecture, config: Config, prompt_tokens: int) -> tuple[int, int]:
    """Return the bytes on each GPU of a vLLM server: the weights, and the least KV cache with which it starts."""
    size, tensor = _element_size(config.model, on_gpu=True), config.vllm.tensor
    per_token = sum(layer.mixer.served_cache(tensor) for layer in model.layers)
    tokens = prompt_tokens + config.longest_completion
    contexts = [agent.max_context_tokens or model.max_positions for agent in config.agents.values()]
    tokens = max(contexts if len(contexts) == len(config.data.source_names) else [tokens, *contexts])
    return size * (
        model.parameter_count + _frozen_tower(model)
    ) // tensor, size * per_token * tokens + model.state_bytes // tensor


def layerwise_reload_memory(model: Architecture, config: Config, senders: int) -> int:
    """Return the bytes on a server's GPU: a layer's experts from each sender, and its share of a new layer."""
    held = max((3 * layer.experts.count * layer.experts.width for layer in model.kinds if layer.experts), default=0)
    held *= model.hidden_size * _element_size(config.model, on_gpu=True)
    return min(senders, len(model.expert_layers)) * held + held // config.vllm.tensor


def _row_growth(config: Config, prompt_tokens: int) -> int:
    """The most tokens after a prompt. Without a stated context, what tools return is unknown and left out."""
    contexts = {source: agent.max_context_tokens for source, agent in config.agents.items()}
    return max(
        max(0, context - prompt_tokens) if (context := contexts.get(source)) else config.episode_tokens_of(source)
        for source in config.data.source_names
    )


def _element_size(config: ModelConfig, on_gpu: bool) -> int:
    return 2 if config.dtype == "bfloat16" or (config.dtype == "auto" and on_gpu) else 4


class _Share(NamedTuple):
    """How many parameters one rank holds."""

    dense: int  # that every DP rank has
    experts: int  # of its own experts

    @property
    def total(self) -> int:
        return self.dense + self.experts


def _layers_of(model: Architecture, layout: Layout, chunks: int, stage: int) -> list[int]:
    bounds = accumulate(layers_per_stage(len(model.layers), layout.pipeline * chunks), initial=0)
    return [index for chunk in list(pairwise(bounds))[stage :: layout.pipeline] for index in range(*chunk)]


def _vocabulary(model: Architecture, layout: Layout) -> int:
    return padded_vocab_size(model.vocab_size, layout.tensor) // layout.tensor


def _model_share(model: Architecture, layout: Layout, chunks: int, stage: int) -> _Share:
    first, last = stage == 0, stage == layout.pipeline - 1
    embeddings = int(first or last) if model.tied else first + last
    dense, experts = _share([model.layers[index].table for index in _layers_of(model, layout, chunks, stage)], layout)
    dense += sum(map(math.prod, model.trained_tower.values())) if first else 0
    return _Share(dense + (embeddings * _vocabulary(model, layout) + last) * model.hidden_size, experts)


def _frozen_tower(model: Architecture) -> int:
    """Its parameters, which a leader loads with the first image."""
    return model.vision.size.parameters if model.vision and not model.trained_tower else 0


def _share(tables: list[Table], layout: Layout) -> _Share:
    dense = experts = 0
    for weight in (weight for table in tables for weight in table.values()):
        if weight.role.is_expert_sharded:
            experts += weight.size // (tensor_parts(weight, layout) * layout.expert)
        else:
            dense += weight.size // tensor_parts(weight, layout)
    return _Share(dense, experts)


def _activations(layer: Layer, config: Config, sizing: Sizing) -> tuple[float, float]:
    """Bytes for each token: those kept until backward, and more of them while backward is in this layer."""
    layout = sizing.layout
    hidden = layer.hidden_size / (layout.tensor if config.parallel.sequence else 1)
    parts = [each.kept(sizing) for each in (*layer.blocks.values(), layer.embedding) if each]
    always, recomputable = sum(each.always for each in parts), sum(each.recomputable for each in parts)
    for block in layer.blocks.values():
        always += hidden * (sizing.normed * (block.reads_norm + layer.sandwich) + sizing.element * block.reads_norm)
    # Each branch of a tree starts from a recurrent state of its own.
    always += 4 * layer.mixer.state_size / layout.tensor / (config.rollout.max_new_tokens * _USUAL_LENGTH)
    everything = always + recomputable
    inputs = hidden + (layer.per_layer.width / layout.tensor if layer.per_layer else 0)
    if (lent := layer.mixer.cached) and layer.mixer.lends:
        inputs += 2 * max(lent.kv_heads / layout.tensor, 1) * lent.dim
    kept = {"none": everything, "selective": always, "full": inputs * sizing.element}[config.train.recompute]
    return kept, everything - kept


def _engine_weights(model: Architecture, lag: int, layout: Layout, adapter: Adapter | None) -> int:
    """Count the embedded engine's parameters that it does not share with the trainer."""
    factors = adapter.parameter_count if adapter else 0
    if not is_whole(model, layout):
        return model.parameter_count + factors
    return (factors or model.parameter_count) if lag else 0


def fit_budget(models: Models, config: Config, layout: Layout, room: float) -> Config:
    """Return the config with the largest budget whose plan fits in `room` bytes on a rank, or with the least.

    A row that is longer than the budget trains alone, and needs what it needs at any budget.
    """
    if config.train.micro_batch_tokens != "auto":
        return config
    scratch = max(layer.mixer.scratch for layer in models.policy.kinds) / (layout.tensor * layout.context)

    def with_budget(tokens: int) -> Config:
        return config.model_copy(update={"train": config.train.model_copy(update={"micro_batch_tokens": tokens})})

    def peak(tokens: int) -> float:
        slack = _EXPERT_SLACK if layout.expert > 1 else 0
        stages = estimate_memory(models, with_budget(tokens), layout, True, None)
        return max(stage.total + slack * stage.activations for stage in stages) + scratch * tokens

    if config.engine == "torch" and config.rollout.lag:
        room -= (config.rollout.cache_gib or 0) * 2**30 or _CACHE_SHARE * max(room - peak(1), 0)
    budgets = [tokens for tokens in _BUDGETS if tokens <= _most_for_a_pipeline(config, layout)]
    return with_budget(budgets[max(bisect_right(budgets, room, key=peak) - 1, 0)])


def _most_for_a_pipeline(config: Config, layout: Layout) -> float:
    """Return the largest budget that gives each stage enough micro-batches, if replies are half their limit."""
    if layout.pipeline == 1:
        return math.inf
    episodes = config.rollout.prompts_per_step * config.rollout.group_size / config.algorithm.updates_per_step
    tokens = episodes / layout.data * config.rollout.max_new_tokens / 2
    return max(tokens / (_BATCHES_PER_STAGE * layout.pipeline), USUAL_BUDGET)
