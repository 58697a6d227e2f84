"""Qwen2 and Qwen2.5."""

from typing import Any

from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.config_fields import assemble, read_attention, read_layer, read_mlp, read_window
from megatron_grpo.models.layers import Layer


def describe(config: Any, **features: Any) -> Architecture:
    def layer(index: int) -> Layer:
        attention = read_attention(config, qkv_bias=True, window=read_window(config, index), **features)
        return read_layer(config, attention, read_mlp(config))

    return assemble(config, layer)
