"""Gemma 3 without a vision tower. Its windowed layers have a rope of their own."""

from typing import Any

from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.config_fields import assemble, read_attention, read_layer, read_mlp, read_window, require
from megatron_grpo.models.layers import Layer, Norm
from megatron_grpo.models.rope import read_rope


def describe(config: Any) -> Architecture:
    require(config, "attn_logit_softcapping", None)
    require(config, "final_logit_softcapping", None)
    require(config, "use_bidirectional_attention", False, None)

    def layer(index: int) -> Layer:
        attention = read_attention(
            config,
            window=read_window(config, index),
            rope=read_rope(config, config.head_dim, layer_type=config.layer_types[index]),
            scale=config.query_pre_attn_scalar**-0.5,
            qk_norm=Norm(config.rms_norm_eps, centered=True),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        mlp = read_mlp(config, activation="hidden_activation")
        return read_layer(config, attention, mlp, centered=True, sandwich=True)

    return assemble(config, layer, embedding_multiplier=config.hidden_size**0.5)
