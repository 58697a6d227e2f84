"""Dense Granite 3: Llama with four scalar multipliers."""

import math
from typing import Any

from megatron_grpo.errors import InputError
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.config_fields import assemble, read_attention, read_layer, read_mlp
from megatron_grpo.models.layers import Mlp


def describe(config: Any) -> Architecture:
    return with_mlp(config, read_mlp(config, bias=config.mlp_bias))


def with_mlp(config: Any, mlp: Mlp) -> Architecture:
    def read(field: str) -> float:
        value = getattr(config, field)
        if value is None or not 0 < value < math.inf:
            raise InputError(f"{field} must be a number above 0, not {value}")
        return float(value)

    bias = config.attention_bias
    attention = read_attention(config, qkv_bias=bias, output_bias=bias, scale=read("attention_multiplier"))
    layer = read_layer(config, attention, mlp, residual_multiplier=read("residual_multiplier"))
    return assemble(
        config, lambda _: layer, embedding_multiplier=read("embedding_multiplier"), logit_divisor=read("logits_scaling")
    )
