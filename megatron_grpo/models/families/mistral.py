"""Mistral."""

from typing import Any

from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.config_fields import assemble, read_attention, read_layer, read_mlp, read_window
from megatron_grpo.models.layers import Layer


def describe(config: Any) -> Architecture:
    def layer(index: int) -> Layer:
        return read_layer(config, read_attention(config, window=read_window(config, index)), read_mlp(config))

    return assemble(config, layer)
