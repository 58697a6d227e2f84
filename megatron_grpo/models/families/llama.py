"""Llama 2 and 3, and models that borrow the architecture, such as SmolLM2."""

from typing import Any

from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.config_fields import assemble, read_attention, read_layer, read_mlp


def describe(config: Any) -> Architecture:
    attention = read_attention(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    return assemble(config, lambda _: read_layer(config, attention, read_mlp(config, bias=config.mlp_bias)))
