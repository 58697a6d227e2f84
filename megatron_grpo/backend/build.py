"""Describe a model to Megatron, and build this rank's chunks of it."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build

from megatron_grpo.backend import workarounds
from megatron_grpo.backend.layers import LayerModule, PipelineChunk
from megatron_grpo.config.sections.training import ModelConfig, ParallelConfig
from megatron_grpo.kernels.nvidia import require_transformer_engine
from megatron_grpo.models import Architecture
from megatron_grpo.models.lora import Adapter
from megatron_grpo.models.planning.fit import layers_per_stage, without_idle_experts
from megatron_grpo.models.sharding import padded_vocab_size
from megatron_grpo.parallel.ranks import Ranks


def megatron_config(
    model: Architecture, config: ModelConfig, parallel: ParallelConfig, dtype: torch.dtype
) -> TransformerConfig:
    if config.layers == "transformer_engine":
        require_transformer_engine("model.layers")
    return TransformerConfig(
        num_layers=len(model.layers),
        hidden_size=model.hidden_size,
        num_moe_experts=model.experts and model.experts.count,
        num_attention_heads=parallel.tensor,  # it must fit TP, but only Megatron's own attention reads it
        normalization="RMSNorm",
        layernorm_epsilon=model.final_norm.eps,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        gradient_accumulation_fusion=True,
        transformer_impl=config.layers,
        # Or Transformer Engine's first pass overwrites the gradients, and a held prefix's comes after its readers'.
        disable_parameter_transpose_cache=True,
        # In this mode neither the schedule nor DDP divides anything: gradients are plain sums.
        calculate_per_token_loss=True,
        **_layout_settings(model, without_idle_experts(parallel, model)),
    )


def build_chunks(
    model: Architecture, adapter: Adapter | None, settings: TransformerConfig, ranks: Ranks
) -> list[PipelineChunk]:
    """Return this rank's pipeline chunks, whose weights are not yet set."""
    layer = ModuleSpec(LayerModule, {"model": model, "adapter": adapter, "ranks": ranks})

    def build(stage: int | None) -> PipelineChunk:
        chunk = PipelineChunk(
            settings,
            TransformerBlockSubmodules(layer_specs=[layer] * get_num_layers_to_build(settings, stage)),
            vocab_size=padded_vocab_size(model.vocab_size, settings.tensor_model_parallel_size),
            max_sequence_length=model.max_positions,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            share_embeddings_and_output_weights=model.tied,
            position_embedding_type="none",
            vp_stage=stage,
            model=model,
        )
        return chunk.to(ranks.device)

    stages = settings.virtual_pipeline_model_parallel_size
    return [build(stage) for stage in range(stages)] if stages else [build(None)]


def _layout_settings(model: Architecture, parallel: ParallelConfig) -> dict[str, Any]:
    interleaved = parallel.virtual_pipeline > 1
    stages = [
        ["decoder"] * n for n in layers_per_stage(len(model.layers), parallel.pipeline * parallel.virtual_pipeline)
    ]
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
