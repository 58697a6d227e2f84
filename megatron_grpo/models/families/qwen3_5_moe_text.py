"""Qwen3.5 with a mixture of experts, and without a vision tower."""

from typing import Any

from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.config_fields import read_mlp, read_router
from megatron_grpo.models.families import qwen3_5_text
from megatron_grpo.models.layers import Experts


def describe(config: Any) -> Architecture:
    router = read_router(config, config.num_experts, renormalize=True)
    shared = read_mlp(config, config.shared_expert_intermediate_size, prefix="mlp.shared_expert")
    return qwen3_5_text.with_mlp(
        config, Experts(router, config.moe_intermediate_size, shared, "mlp.shared_expert_gate")
    )
