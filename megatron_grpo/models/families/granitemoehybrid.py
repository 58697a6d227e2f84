"""Granite 4.0 without Mamba layers or experts, such as granite-4.0-350m."""

from typing import Any

from megatron_grpo.errors import InputError
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.config_fields import read_mlp, require
from megatron_grpo.models.families import granite


def describe(config: Any) -> Architecture:
    if others := set(config.layer_types) - {"attention", "full_attention"}:
        kind = "Mamba" if others & {"mamba", "linear_attention"} else min(others)
        raise InputError(f"{kind} layers are not supported: layer_types must be 'attention' for every layer")
    if config.num_local_experts:
        raise InputError(f"num_local_experts is {config.num_local_experts}, but Granite's experts are not supported")
    require(config, "position_embedding_type", "rope")
    # `intermediate_size` is the width of the experts, which are absent.
    mlp = read_mlp(
        config, config.shared_intermediate_size, prefix="shared_mlp", fused="input_linear", down="output_linear"
    )
    return granite.with_mlp(config, mlp)
