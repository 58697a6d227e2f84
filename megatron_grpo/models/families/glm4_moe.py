"""GLM-4.5 to 4.7: DeepSeek's experts, with ordinary attention."""

from typing import Any

from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.config_fields import read_attention
from megatron_grpo.models.families import deepseek_v3
from megatron_grpo.models.layers import Norm


def describe(config: Any) -> Architecture:
    norm = Norm(config.rms_norm_eps) if config.use_qk_norm else None
    attention = read_attention(config, partial_rope=True, qkv_bias=config.attention_bias, qk_norm=norm)
    return deepseek_v3.with_attention(config, attention)
