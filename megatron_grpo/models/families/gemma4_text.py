"""Gemma 4 without its towers: dense, with experts, or small, with per-layer embeddings and shared keys."""

import math
from dataclasses import replace
from typing import Any, Literal

from megatron_grpo.errors import InputError
from megatron_grpo.models.architecture import Architecture, TensorNames
from megatron_grpo.models.config_fields import assemble, read_attention, read_layer, read_mlp, read_window, require
from megatron_grpo.models.layers import ExpertsBesideMlp, Layer, Mlp, Norm, PerLayerEmbedding, PerLayerMlp, Router
from megatron_grpo.models.rope import read_rope


def describe(config: Any, names: TensorNames = TensorNames()) -> Architecture:  # noqa: B008
    require(config, "use_bidirectional_attention", None, "vision")
    if (cap := config.final_logit_softcapping) is not None and not 0 < cap < math.inf:
        raise InputError(f"final_logit_softcapping must be a number above 0, not {cap}")
    norm, sharing, embedding = Norm(config.rms_norm_eps), _sharing(config), _per_layer_embedding(config)

    def layer(index: int) -> Layer:
        own, window = config.per_layer_config[index], read_window(config, index)  # full layers have other heads
        attention = read_attention(
            own,
            window=window,
            rope=read_rope(own, own.head_dim, layer_type=config.layer_types[index]),
            scale=1.0,
            qk_norm=norm,
            norms_values=True,
            keys_as_values=config.attention_k_eq_v and not window,
            sharing=sharing.get(index),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        is_wide = config.use_double_wide_mlp and sharing.get(index) == "borrows"
        mlp = read_mlp(config, config.intermediate_size * (1 + is_wide), activation="hidden_activation")
        return read_layer(
            config,
            attention,
            _with_experts(config, mlp) if config.enable_moe_block else mlp,
            sandwich=True,
            scaled=True,
            per_layer=embedding and PerLayerMlp(embedding.width, mlp.gating),
            embedding=embedding if index == 0 else None,
        )

    # The hub's files have weights for the keys and values of layers that borrow them, and nothing reads those.
    borrowers = (f"{names.trunk}layers.{index}.self_attn." for index, role in sharing.items() if role == "borrows")
    unread = tuple(prefix + part for prefix in borrowers for part in ("k_", "v_"))
    names = replace(names, carried=names.carried + unread)
    return assemble(config, layer, names=names, embedding_multiplier=config.hidden_size**0.5, logit_cap=cap)


def _sharing(config: Any) -> dict[int, Literal["lends", "borrows"]]:
    """Each of the last layers borrows from the last earlier one of its type."""
    kinds, count = config.layer_types, config.num_kv_shared_layers
    first = len(kinds) - count
    lenders = {kind: index for index, kind in enumerate(kinds[: max(first, 0)])}
    if count < 0 or not lenders.keys() >= set(kinds):
        raise InputError(f"num_kv_shared_layers {count} must leave a layer of each type with keys of its own")
    sharing: dict[int, Literal["lends", "borrows"]] = {lenders[kind]: "lends" for kind in kinds[first:]}
    sharing.update(dict.fromkeys(range(first, len(kinds)), "borrows"))
    return sharing


def _per_layer_embedding(config: Any) -> PerLayerEmbedding | None:
    if not (width := config.hidden_size_per_layer_input):
        return None
    if (rows := config.vocab_size_per_layer_input) < config.vocab_size:
        raise InputError(f"vocab_size_per_layer_input ({rows}) must be at least vocab_size ({config.vocab_size})")
    return PerLayerEmbedding(rows, config.num_hidden_layers, width, Norm(config.rms_norm_eps), config.pad_token_id)


def _with_experts(config: Any, mlp: Mlp) -> ExpertsBesideMlp:
    count, per_token = config.num_experts, config.top_k_experts
    if not (count and config.moe_intermediate_size):
        raise InputError("enable_moe_block needs num_experts and moe_intermediate_size")
    if not 0 < (per_token or 0) <= count:
        raise InputError(f"top_k_experts must be from 1 to {count}, not {per_token}")
    router = Router(count, per_token, renormalize=True, name="router.proj")
    return ExpertsBesideMlp(router, config.moe_intermediate_size, shared=mlp, norm=Norm(config.rms_norm_eps))
