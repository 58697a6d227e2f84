"""gpt-oss: attention with sinks, a window in every other layer, and experts with a clamped activation."""

from typing import Any

from megatron_grpo.kernels.layers.elementwise import Gating
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.config_fields import assemble, read_attention, read_layer, read_router, read_window
from megatron_grpo.models.layers import Layer, StackedExperts


def describe(config: Any) -> Architecture:
    router = read_router(config, config.num_local_experts, renormalize=True, name="mlp.router", bias=True)
    slope, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    gating = Gating(slope, limit=limit, shift=1.0, interleaved=True)

    def layer(index: int) -> Layer:
        bias, window = config.attention_bias, read_window(config, index)
        attention = read_attention(config, sinks=True, qkv_bias=bias, output_bias=bias, window=window)
        return read_layer(config, attention, StackedExperts(router, config.intermediate_size, gating=gating))

    return assemble(config, layer)
