"""Qwen3 with a mixture of experts."""

from typing import Any

from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.config_fields import assemble, read_layer, read_mlp, read_router
from megatron_grpo.models.families import qwen3
from megatron_grpo.models.layers import Experts, Layer


def describe(config: Any) -> Architecture:
    router = read_router(config, config.num_experts, renormalize=config.norm_topk_prob)

    def layer(index: int) -> Layer:
        is_dense = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
        mlp = read_mlp(config) if is_dense else Experts(router, config.moe_intermediate_size)
        return read_layer(config, qwen3.attention(config, index), mlp)

    return assemble(config, layer)
