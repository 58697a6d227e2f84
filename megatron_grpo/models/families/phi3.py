"""Phi-3, Phi-3.5-mini, Phi-4 and Phi-4-mini, which store their projections fused."""

from typing import Any

from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.config_fields import assemble, read_attention, read_layer, read_mlp, read_window


def describe(config: Any) -> Architecture:
    attention = read_attention(config, partial_rope=True, fused=True, window=read_window(config, 0))
    return assemble(config, lambda _: read_layer(config, attention, read_mlp(config, fused="gate_up_proj")))
