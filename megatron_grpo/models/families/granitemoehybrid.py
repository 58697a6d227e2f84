"""Granite 4.0 without Mamba layers or experts, such as granite-4.0-350m."""

from dataclasses import replace
from typing import Any

from megatron_grpo.errors import InputError
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.families.granite import read_multipliers


def describe(config: Any) -> Architecture:
    if others := set(config.layer_types) - {"attention", "full_attention"}:
        kind = "Mamba" if others & {"mamba", "linear_attention"} else min(others)
        raise InputError(f"{kind} layers are not supported: layer_types must be 'attention' for every layer")
    if config.num_local_experts:
        raise InputError(f"num_local_experts is {config.num_local_experts}, but Granite's experts are not supported")
    if config.position_embedding_type != "rope":
        raise InputError(f"position_embedding_type {config.position_embedding_type!r} is not supported; only rope is")
    model = Architecture.from_transformers(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    # `intermediate_size` is the width of the experts, which are absent.
    return replace(
        model, mlp_width=config.shared_intermediate_size, fused_mlp=True, multipliers=read_multipliers(config)
    )
