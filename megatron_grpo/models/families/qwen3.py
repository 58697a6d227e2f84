"""Dense Qwen3."""

from typing import Any

from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.config_fields import assemble, read_attention, read_layer, read_mlp, read_window
from megatron_grpo.models.layers import Attention, Norm


def describe(config: Any) -> Architecture:
    return assemble(config, lambda index: read_layer(config, attention(config, index), read_mlp(config)))


def attention(config: Any, index: int) -> Attention:
    bias, norm = config.attention_bias, Norm(config.rms_norm_eps)
    return read_attention(config, qk_norm=norm, qkv_bias=bias, output_bias=bias, window=read_window(config, index))
