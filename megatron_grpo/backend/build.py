"""Describe a model to Megatron, and build this rank's chunks of it."""

import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build

from megatron_grpo.backend import workarounds
from megatron_grpo.backend.experts import ExpertLayer
from megatron_grpo.backend.layers import ForestAttention, GatedMLP, RMSNorm, ScaledResidual, Trunk
from megatron_grpo.config import Config
from megatron_grpo.kernels.choice import Kernels
from megatron_grpo.kernels.nvidia import require_transformer_engine
from megatron_grpo.models import Architecture
from megatron_grpo.models.fit import layers_per_stage
from megatron_grpo.models.sharding import padded_vocab_size

# Transformer Engine fuses a norm into the projection after it. The rest of the package knows only the local names.
_LOCAL_NAMES = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight",
}


def megatron_config(model: Architecture, config: Config, dtype: torch.dtype) -> TransformerConfig:
    return TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.experts.width if model.experts else model.mlp_width,
        num_moe_experts=model.experts and model.experts.count,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.head_dim,
        softmax_scale=model.softmax_scale,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_eps,
        qk_layernorm=model.qk_norm,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_qkv_bias=model.qkv_bias,
        add_bias_linear=model.output_bias or model.mlp_bias,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        gradient_accumulation_fusion=True,
        transformer_impl=config.model.layers,
        # In this mode neither the schedule nor DDP divides anything: gradients are plain sums.
        calculate_per_token_loss=True,
        **_layout_settings(model, config),
        **_recompute_settings(model, config),
    )


def build_chunks(
    model: Architecture, settings: TransformerConfig, kernels: Kernels, device: torch.device
) -> list[Trunk]:
    """With weights that are not yet set."""
    layer = _layer_spec(model, settings)

    def build(stage: int | None) -> Trunk:
        layers = [layer] * get_num_layers_to_build(settings, stage)
        chunk = Trunk(
            settings,
            TransformerBlockSubmodules(layer_specs=layers, layer_norm=RMSNorm),
            vocab_size=padded_vocab_size(model.vocab_size, settings.tensor_model_parallel_size),
            max_sequence_length=model.max_positions,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            share_embeddings_and_output_weights=model.tied,
            position_embedding_type="none",
            vp_stage=stage,
            embedding_multiplier=model.multipliers.embedding,
        )
        for each in chunk.decoder.layers:
            each.mlp = ExpertLayer(settings, model.experts, kernels) if model.experts else GatedMLP(each.mlp, kernels)
            if model.multipliers.residual != 1:
                each.self_attn_bda = each.mlp_bda = ScaledResidual(model.multipliers.residual)
            if settings.add_bias_linear:
                _drop_absent_biases(each, model)
        return chunk.to(device)

    stages = settings.virtual_pipeline_model_parallel_size
    return [build(stage) for stage in range(stages)] if stages else [build(None)]


def named_parameters(chunk: Trunk) -> Iterator[tuple[str, torch.nn.Parameter]]:
    """With layers numbered over the whole model, where Megatron counts from 0 on each rank."""
    layers = [layer.layer_number - 1 for layer in chunk.decoder.layers]
    for name, parameter in chunk.named_parameters():
        for fused, local in _LOCAL_NAMES.items():
            name = name.replace(fused, local)
        yield re.sub(r"(?<=decoder\.layers\.)\d+", lambda match: str(layers[int(match[0])]), name), parameter


def _layer_spec(model: Architecture, settings: TransformerConfig) -> Any:
    options = {"num_experts": settings.num_moe_experts, "moe_grouped_gemm": False, "qk_layernorm": model.qk_norm}
    if settings.transformer_impl == "transformer_engine":
        require_transformer_engine("model.layers")
        layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**options)
    else:
        layer = gpt_layer_specs.get_gpt_layer_local_spec(**options, normalization="RMSNorm")
        layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = RMSNorm
        if model.qk_norm:
            attention = layer.submodules.self_attention.submodules
            attention.q_layernorm = attention.k_layernorm = RMSNorm
    if model.experts:
        layer.submodules.mlp = IdentityOp  # until ours takes its place
    # Neither stock attention can share a prompt.
    layer.submodules.self_attention.submodules.core_attention = ForestAttention
    return layer


def _drop_absent_biases(layer: Any, model: Architecture) -> None:
    """Megatron has one switch for the biases that Hugging Face sets apart."""
    for linear, present in (
        (layer.self_attention.linear_qkv, model.qkv_bias),
        (layer.self_attention.linear_proj, model.output_bias),
        (layer.mlp.linear_fc1, model.mlp_bias),
        (layer.mlp.linear_fc2, model.mlp_bias),
    ):
        if not present:
            # Transformer Engine reads the bias that it was built with, so there it becomes a constant.
            zeros = None if layer.config.transformer_impl == "local" else torch.zeros_like(linear.bias)
            del linear.bias
            linear.register_buffer("bias", zeros)


def _layout_settings(model: Architecture, config: Config) -> dict[str, Any]:
    parallel = config.parallel
    interleaved = parallel.virtual_pipeline > 1
    stages = [["decoder"] * n for n in layers_per_stage(model.layers, parallel.pipeline * parallel.virtual_pipeline)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    return {
        "tensor_model_parallel_size": parallel.tensor,
        "pipeline_model_parallel_size": parallel.pipeline,
        "virtual_pipeline_model_parallel_size": parallel.virtual_pipeline if interleaved else None,
        "pipeline_model_parallel_layout": stages if parallel.pipeline > 1 else None,
        "context_parallel_size": parallel.context,
        "expert_model_parallel_size": parallel.expert,
        "expert_tensor_parallel_size": parallel.expert_tensor_size,
        "sequence_parallel": parallel.sequence and parallel.tensor > 1,
        **workarounds.transport_settings(interleaved),
    }


def _recompute_settings(model: Architecture, config: Config) -> dict[str, Any]:
    if config.train.recompute == "full":
        return {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    if config.train.recompute == "selective":
        # Attention keeps no more than its inputs and its output, unless CP has gathered other ranks' keys.
        modules = ["moe" if model.experts else "mlp"] + ["core_attn"] * (config.parallel.context > 1)
        return {"recompute_granularity": "selective", "recompute_modules": modules}
    return {}
