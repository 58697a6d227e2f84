"""Estimate what each pipeline stage's ranks hold, from the config alone."""

import math
from dataclasses import astuple, dataclass

from megatron_grpo.config import Config
from megatron_grpo.config.training import capacity
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.fit import layers_per_stage
from megatron_grpo.models.sharding import padded_vocab_size
from megatron_grpo.parallel.layout import Layout


@dataclass(frozen=True)
class StageMemory:
    """Bytes on one rank."""

    weights: int
    gradients: int
    optimizer: int  # master weights and moments, unless they are on the host
    reference: int
    engine: int  # the embedded engine's weights and KV cache, on a DP leader
    activations: int  # kept for backward
    head: int  # its chunk of logits, and the gradients that pass through it and the embedding

    @property
    def total(self) -> int:
        return sum(astuple(self))


def estimate_memory(
    model: Architecture, config: Config, layout: Layout, on_gpu: bool, prompt_tokens: int
) -> list[StageMemory]:
    size = _element_size(config, on_gpu)
    chunks = config.parallel.virtual_pipeline
    chunk_layers = layers_per_stage(model.layers, layout.pipeline * chunks)
    dense, experts = _layer_parameters(model, layout)
    vocabulary = padded_vocab_size(model.vocab_size, layout.tensor) // layout.tensor
    longest = prompt_tokens + _row_growth(config, prompt_tokens)
    budget = capacity(config.train.micro_batch_tokens, prompt_tokens if config.train.share_prompts else 0)
    tokens = -(-max(budget, longest) // layout.context)
    kept, working = _layer_activations(model, config, layout, size, on_gpu)
    stages = []
    for stage in range(layout.pipeline):
        first, last = stage == 0, stage == layout.pipeline - 1
        layers = sum(chunk_layers[stage :: layout.pipeline])
        embeddings = int(first or last) if model.tied else first + last
        own_dense = layers * dense + (embeddings * vocabulary + last) * model.hidden_size
        parameters = own_dense + layers * experts
        replicas = layout.data * layout.context
        expert_replicas = replicas * layout.tensor / (layout.expert * layout.expert_tensor)
        sharded = config.optimizer.name == "adamw"
        updated = own_dense / replicas + layers * experts / expert_replicas if sharded else parameters
        state = 0 if config.optimizer.offload and on_gpu else 8 * sharded + 4 * (size == 2)
        # 1F1B holds one micro-batch for each stage from here on. Interleaving warms up on more, smaller chunks.
        later = layout.pipeline - stage
        in_flight = later if chunks == 1 else (2 * later - 1 + (chunks - 1) * layout.pipeline) / chunks
        logit_size = 4 + size if config.model.float32_logits and size == 2 else size
        head = min(tokens, 2048 if on_gpu else 256) * vocabulary * logit_size + tokens * model.hidden_size * 4
        stages.append(
            StageMemory(
                weights=parameters * size,
                gradients=parameters * 4,
                optimizer=int(updated * state),
                reference=parameters * size if config.algorithm.kl_coef else 0,
                engine=_engine(model, config, layout, size, prompt_tokens) if first else 0,
                activations=int(tokens * (in_flight * layers * kept + working - kept)),
                head=last * head + (first or last) * vocabulary * model.hidden_size * size,
            )
        )
    return stages


def server_memory(model: Architecture, config: Config, prompt_tokens: int) -> tuple[int, int]:
    """On each GPU of a vLLM server: the weights, and the least KV cache with which it starts."""
    size, tensor = _element_size(config, on_gpu=True), config.vllm.tensor
    per_token = 2 * model.layers * max(model.kv_heads // tensor, 1) * model.head_dim
    weights = sum(map(math.prod, model.shapes().values())) // tensor
    tokens = prompt_tokens + config.longest_completion
    if config.agent.is_on:
        tokens = config.agent.max_context_tokens or model.max_tokens
    return size * weights, size * per_token * tokens


def _row_growth(config: Config, prompt_tokens: int) -> int:
    """The most tokens after a prompt. Without a stated context, what tools return is unknown and left out."""
    if config.agent.is_on and config.agent.max_context_tokens:
        return max(0, config.agent.max_context_tokens - prompt_tokens)
    return config.episode_tokens


def _element_size(config: Config, on_gpu: bool) -> int:
    return 2 if config.model.dtype == "bfloat16" or (config.model.dtype == "auto" and on_gpu) else 4


def _layer_parameters(model: Architecture, layout: Layout) -> tuple[int, int]:
    """On one rank: those that every DP rank has, and those of its own experts."""
    dense = experts = 0
    for name, shape in model.layer_shapes().items():
        whole = "norm" in name or name.endswith(("gate.weight", "o_proj.bias", "down_proj.bias"))
        if ".experts." in name:
            experts += math.prod(shape)
        else:
            dense += math.prod(shape) // (1 if whole else layout.tensor)
    return dense, experts // (layout.expert * layout.expert_tensor)


def _layer_activations(
    model: Architecture, config: Config, layout: Layout, size: int, on_gpu: bool
) -> tuple[float, float]:
    """Bytes for each token: what a layer keeps for backward, and what it holds while it is recomputed."""
    hidden = model.hidden_size / (layout.tensor if config.parallel.sequence else 1)
    queries = model.heads * model.head_dim / layout.tensor
    keys = max(model.kv_heads / layout.tensor, 1) * model.head_dim
    norm = size if on_gpu else 8  # the fused kernel keeps its input; on CPU two float32 steps are kept
    inputs = 2 * hidden * (norm + size)
    attention = 2 * size * (queries + keys) + model.qk_norm * norm * (queries + keys)
    gathered_keys = 2 * size * keys * (layout.context - 1)
    if model.experts:
        routed = model.experts.per_token * layout.expert_tensor / layout.tensor  # rows for each token, if evenly spread
        inputs += 4 * model.experts.count / layout.tensor  # the router's probabilities
        mlp = size * routed * (model.hidden_size + 3 * model.experts.width / layout.expert_tensor)
    else:
        mlp = size * 3 * model.mlp_width / layout.tensor
    everything = inputs + attention + gathered_keys + mlp
    kept = {"none": everything, "selective": inputs + attention, "full": hidden * size}[config.train.recompute]
    return kept, everything


def _engine(model: Architecture, config: Config, layout: Layout, size: int, prompt_tokens: int) -> int:
    rollout = config.rollout
    if rollout.engine != "torch":
        return 0
    groups = rollout.prompts_per_step * (rollout.lag + 1 if rollout.streaming else 1)
    samples = -(-groups // layout.data) * rollout.group_size
    running = min(rollout.max_sequences, samples)
    # The prefix cache has the prompts of the running sequences, and all of as many finished ones. It grows by quarters.
    prompts = -(-min(2 * running, samples) // rollout.group_size)
    completions = running * rollout.max_new_tokens
    recomputed = completions if rollout.streaming else 0  # after a sync, what was sampled so far is a prefix too
    kept = running * _row_growth(config, prompt_tokens)
    tokens = completions + (prompts * prompt_tokens + kept + recomputed) * 5 // 4
    cache = tokens * 2 * model.layers * model.kv_heads * model.head_dim
    return size * (sum(map(math.prod, model.shapes().values())) + cache)
