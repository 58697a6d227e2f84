"""SmolLM3: Llama with no rope in some layers."""

from dataclasses import replace
from typing import Any

from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.config_fields import assemble, read_attention, read_layer, read_mlp, read_window
from megatron_grpo.models.layers import Layer


def describe(config: Any) -> Architecture:
    def layer(index: int) -> Layer:
        bias = config.attention_bias
        attention = read_attention(config, qkv_bias=bias, output_bias=bias, window=read_window(config, index))
        if not config.no_rope_layers[index]:  # despite the name, 1 stands for rope
            attention = replace(attention, rope=None)
        return read_layer(config, attention, read_mlp(config, bias=config.mlp_bias))

    return assemble(config, layer)
