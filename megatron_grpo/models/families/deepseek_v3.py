"""DeepSeek-V3 and R1, and Kimi K2: latent attention, and experts after a few dense layers."""

import math
from typing import Any

from megatron_grpo.errors import InputError
from megatron_grpo.models.architecture import Architecture, TensorNames
from megatron_grpo.models.config_fields import assemble, read_layer, read_mlp, read_router, require
from megatron_grpo.models.layers import Experts, LatentAttention, Layer
from megatron_grpo.models.layers.block import Mixer
from megatron_grpo.models.rope import read_rope


def describe(config: Any) -> Architecture:
    key_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
    if config.v_head_dim > key_dim:
        raise InputError("a v_head_dim above qk_nope_head_dim + qk_rope_head_dim is not supported")
    attention = LatentAttention(
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        kv_rank=config.kv_lora_rank,
        plain_dim=config.qk_nope_head_dim,
        rope_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        rope=read_rope(config, config.qk_rope_head_dim),
        scale=key_dim**-0.5 * _yarn_gain(config.rope_parameters) ** 2,
        interleaved=config.rope_interleave,
        bias=config.attention_bias,
    )
    return with_attention(config, attention)


def with_attention(config: Any, attention: Mixer) -> Architecture:
    """Describe the model. Layers beyond `num_hidden_layers` predict further tokens, and are exported as they are."""
    require(config, "scoring_func", "sigmoid")
    require(config, "topk_method", "noaux_tc")
    require(config, "moe_layer_freq", 1)
    groups = {"groups": config.n_group, "groups_per_token": config.topk_group}
    gates = {"renormalize": bool(config.norm_topk_prob), "gate_scale": config.routed_scaling_factor}
    router = read_router(config, config.n_routed_experts, sigmoid=True, **groups, **gates)
    per_group, remainder = divmod(router.count, router.groups)
    if remainder or per_group * router.groups_per_token < router.per_token:
        raise InputError("n_group must divide n_routed_experts, and topk_group groups must hold num_experts_per_tok")
    if not config.n_shared_experts:
        raise InputError("n_shared_experts must be at least 1")
    shared = read_mlp(config, config.moe_intermediate_size * config.n_shared_experts, prefix="mlp.shared_experts")
    experts = Experts(router, config.moe_intermediate_size, shared)

    def layer(index: int) -> Layer:
        return read_layer(config, attention, read_mlp(config) if index < config.first_k_dense_replace else experts)

    further = range(getattr(config, "num_nextn_predict_layers", None) or 0)
    carried = tuple(f"model.layers.{config.num_hidden_layers + index}." for index in further)
    return assemble(config, layer, names=TensorNames(carried=carried))


def _yarn_gain(rope: dict[str, Any]) -> float:
    """Return YaRN's factor on whole queries and keys. The rope's own factor scales only the part that it rotates."""
    if rope.get("rope_type", "default") == "default" or rope["factor"] <= 1:
        return 1.0
    return 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])
