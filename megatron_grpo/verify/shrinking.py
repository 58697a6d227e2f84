"""A small random model that keeps what layouts trip over in a real one."""

import math
import zlib
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from megatron_grpo.config.sections.training import ParallelConfig
from megatron_grpo.models import Architecture, ModelSource, open_model
from megatron_grpo.models.families import load_config
from megatron_grpo.models.lora import Adapter
from megatron_grpo.models.lora.projections import all_projections
from megatron_grpo.models.vision.tower import empty_tower
from megatron_grpo.sync.buckets import Bucket
from megatron_grpo.sync.folder import write_description, write_safetensors

_WINDOW = 7  # shorter than most rows
_ADAPTER_STRENGTH = 0.2  # beside a weight that keeps its input's size
_SHARE_OF_A_TRAINED_WEIGHT = 0.04
_SAMPLED_ROWS = 64
_BY_LAYER = ("layer_types", "no_rope_layers", "mlp_layer_types")


def write_shrunken_model(
    source: ModelSource, parallel: ParallelConfig, dtype: torch.dtype, folder: Path, seed: int = 0, images: bool = False
) -> None:
    """It has the source's heads, biases, tying, rope and kinds of layers, and layers that the stages do not divide.

    For `images`, it keeps the vocabulary too, as the processor's ids are the real ones.
    """
    model, whole = source.architecture, load_config(source.folder)
    config = whole.get_text_config()
    _keep_layers(config, model, parallel.pipeline * parallel.virtual_pipeline)
    _shrink_widths(config, model, parallel)
    config.vocab_size = model.vocab_size if images else 1009  # a prime, so every TP size pads it
    config.pad_token_id, config.bos_token_id, config.eos_token_id = 0, 1, 2
    _set_known(config, vocab_size_per_layer_input=config.vocab_size)
    _set_known(whole, audio_config=None)
    if model.vision:
        _shrink_tower(whole.vision_config, config)
    for section in (whole, config):
        section.tie_word_embeddings, section.dtype = model.tied, dtype
        for field in ("quantization_config", "auto_map"):
            vars(section).pop(field, None)
    classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if model.vision else MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    whole.architectures = [classes[whole.model_type]]
    write_description(source.folder, folder, dtype)
    (folder / "generation_config.json").unlink(missing_ok=True)  # its token ids are of the real vocabulary
    whole.to_json_file(folder / "config.json")
    _write_random_weights(open_model(str(folder), weights=False).architecture, dtype, folder, seed)


def random_adapter(real: Adapter, model: Architecture, trained: ModelSource | None = None) -> Adapter:
    """An adapter on the same kinds of projections as the real one. It is random, as Bs of 0 give no A a gradient.

    On `trained` weights it is a small share of each. A larger one would wreck the model, which then magnifies rounding.
    """
    by_name = {key.split(".", 2)[2]: size for key, size in real.sizes.items()}
    sizes = {key: by_name[each.name] for key, each in all_projections(model).items() if each.name in by_name}
    adapter = Adapter(model, real.sizes if model == real.model else sizes, real.rslora)
    adapted = {change.b_name: name for name, change in adapter.changes.items()}

    @cache
    def strength(b_name: str) -> float:
        if not trained:
            return _ADAPTER_STRENGTH
        stack = (slice(1),) * (len(trained.weights.tensors[adapted[b_name]].shape) - 2)
        sample = trained.read(adapted[b_name], (*stack, slice(_SAMPLED_ROWS))).double()
        inputs = adapter.shapes[adapter.changes[adapted[b_name]].a_name][-1]
        return _SHARE_OF_A_TRAINED_WEIGHT * (sample.square().mean().float().item() * inputs) ** 0.5

    def draw(name: str) -> torch.Tensor:
        shape, generator = adapter.shapes[name], torch.Generator().manual_seed(zlib.crc32(name.encode()))
        spread = strength(name) / (adapter.scales[name] or 1.0) if name in adapter.scales else 1.0
        return torch.randn(shape, generator=generator) * spread * shape[-1] ** -0.5

    return replace(adapter, stored=draw)


def _keep_layers(config: Any, model: Architecture, stages: int) -> None:
    """Keep the first layer of each kind, and then the earliest of the others."""
    firsts, layers = [model.layers.index(kind) for kind in model.kinds], len(model.layers)
    if config.model_type == "gemma4_text":  # transformers makes its last layer a full one
        firsts[model.kinds.index(model.layers[-1])] = layers - 1
    count = max(2, len(firsts), stages + layers % stages)
    kept = sorted(list(dict.fromkeys([*firsts, *range(layers)]))[:count])
    dense = [place for place, index in enumerate(kept) if not model.layers[index].experts]
    of_layers = {int(index): fields for index, fields in config.to_dict().get("per_layer_config", {}).items()}
    config.num_hidden_layers = len(kept)
    if of_layers:
        config.per_layer_config = {place: of_layers[index] for place, index in enumerate(kept) if index in of_layers}
    for field in _BY_LAYER:
        if values := vars(config).get(field):
            setattr(config, field, [values[index] for index in kept])
    _set_known(config, first_k_dense_replace=len(dense), mlp_only_layers=dense, decoder_sparse_step=1)
    _set_known(config, num_kv_shared_layers=sum(not model.layers[index].mixer.cached for index in kept))
    if getattr(config, "sliding_window", None):
        config.sliding_window = min(config.sliding_window, _WINDOW)


def _shrink_widths(config: Any, model: Architecture, parallel: ParallelConfig) -> None:
    heads = config.num_attention_heads
    if not config.is_heterogeneous:
        config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    config.hidden_size = math.lcm(heads, parallel.tensor) * -(-64 // heads)
    if model.quantization and model.experts:  # MXFP4 has whole groups of 32 inputs
        config.hidden_size = math.lcm(config.hidden_size, 32)
    config.intermediate_size = 32 * parallel.tensor
    if getattr(config, "q_lora_rank", None):
        config.q_lora_rank = 32
    if getattr(config, "hidden_size_per_layer_input", None):
        config.hidden_size_per_layer_input = 16 * parallel.tensor
    if model.experts:
        groups = min(model.experts.router.groups, 2)
        count = math.lcm(parallel.expert, groups) * -(-4 * groups // math.lcm(parallel.expert, groups))
        _set_known(config, num_experts=count, num_local_experts=count, n_routed_experts=count, num_experts_per_tok=2)
        _set_known(config, n_group=groups, topk_group=1, experts_per_token=2, top_k_experts=2)
        _set_known(
            config, moe_intermediate_size=16 * parallel.tensor, shared_expert_intermediate_size=16 * parallel.tensor
        )
    if config.model_type in ("granitemoehybrid", "phi3", "qwen2", "qwen2_5_vl_text"):
        config.hidden_size = heads * config.head_dim  # vLLM does not read these families' head_dim
    if config.model_type == "granitemoehybrid":
        config.shared_intermediate_size = config.intermediate_size
        config.mamba_n_heads, config.mamba_d_head = 1, "auto"  # unused, but they must fit the hidden size


def _shrink_tower(config: Any, text: Any) -> None:
    """Its patches stay as they are, so that the real processor fits it."""
    _set_known(config, hidden_size=64, intermediate_size=48, out_hidden_size=text.hidden_size)
    _set_known(config, depth=2, num_hidden_layers=2, num_heads=2, num_attention_heads=2, fullatt_block_indexes=[1])
    _set_known(config, num_key_value_heads=2, use_clipped_linears=False)  # random bounds would clip everything
    if getattr(config, "deepstack_visual_indexes", None):
        config.deepstack_visual_indexes = [0, 1][: text.num_hidden_layers - 1]


def _set_known(config: Any, **values: Any) -> None:
    """Set those of the fields that the family's config has."""
    for field, value in values.items():
        if hasattr(config, field):
            setattr(config, field, value)


def _write_random_weights(model: Architecture, dtype: torch.dtype, folder: Path, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)  # each rank writes its own copy, and they must agree
    tower = empty_tower(folder, model.vision, dtype).state_dict() if model.vision else {}
    tower_shapes = {f"model.{name}": tuple(tensor.shape) for name, tensor in tower.items()}
    weights = Bucket.empty(model.streamed() | tower_shapes, dtype, torch.device("cpu"))
    for name, tensor in weights.tensors().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("A_log"):
            tensor.copy_(noise * 0.2 - 3)  # states decay slowly, so that a wrong one shows
        elif name in tower_shapes:
            is_scale = tensor.ndim == 1 and name.endswith(("weight", "scale"))
            tensor.copy_(noise * tensor[0].numel() ** -0.5 if tensor.ndim > 1 else noise * 0.2 + is_scale)
        elif tensor.ndim == 1 or name.endswith("bias"):
            is_scale = "norm" in name and (not model.final_norm.centered or ".linear_attn." in name)
            tensor.copy_(noise * 0.2 + (1 if is_scale or name.endswith(("scale", "scalar")) else 0))
        else:
            tensor.copy_(noise * max(tensor.shape[1], tensor.shape[-1] if "conv" in name else 1) ** -0.5)
        # Gemma 4 leaves the size of its scores and of what blocks add to its norms. At 1 they would magnify rounding.
        if model.layers[0].scaled:
            tensor.mul_(len(tensor) ** -0.5 if ".q_norm." in name else 0.3 if ".post_" in name else 1)
    write_safetensors([weights], folder)
