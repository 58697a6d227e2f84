"""Dense Qwen3.5 without a vision tower: gated delta nets, with gated attention in some layers."""

from typing import Any

from megatron_grpo.errors import InputError
from megatron_grpo.models.architecture import Architecture, TensorNames
from megatron_grpo.models.config_fields import assemble, read_attention, read_layer, read_mlp, require
from megatron_grpo.models.layers import DeltaNet, Layer, Norm
from megatron_grpo.models.layers.block import Block
from megatron_grpo.models.rope import read_rope, with_sections


def describe(config: Any) -> Architecture:
    return with_mlp(config, read_mlp(config))


def with_mlp(config: Any, mlp: Block) -> Architecture:
    require(config, "hidden_act", "silu")
    require(config, "attn_output_gate", True)
    if config.linear_num_value_heads % config.linear_num_key_heads != 0:
        raise InputError("linear_num_key_heads must divide linear_num_value_heads")
    bias, norm = config.attention_bias, Norm(config.rms_norm_eps, centered=True)
    sections = config.rope_parameters.get("mrope_section", (11, 11, 10))
    rope = with_sections(read_rope(config, config.head_dim, partial=True), sections, interleaved=True)
    mixers = {
        "full_attention": read_attention(config, rope=rope, gated=True, qk_norm=norm, qkv_bias=bias, output_bias=bias),
        "linear_attention": DeltaNet(
            heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
            norm=Norm(config.rms_norm_eps),
        ),
    }
    if others := set(config.layer_types) - mixers.keys():
        raise InputError(f"layer_types: {min(others)} layers are not supported in this family")

    def layer(index: int) -> Layer:
        return read_layer(config, mixers[config.layer_types[index]], mlp, centered=True)

    return assemble(config, layer, names=TensorNames(carried=("mtp.",)))
