"""Dense Qwen3-VL. Features from the middle of its tower are added after its first layers."""

from typing import Any

from megatron_grpo.models.architecture import Architecture, TensorNames
from megatron_grpo.models.config_fields import assemble, read_attention, read_layer, read_mlp
from megatron_grpo.models.layers import Norm
from megatron_grpo.models.rope import read_rope, with_sections
from megatron_grpo.models.vision.description import TowerSize, Vision

_NAMES = TensorNames("model.language_model.", modules=("model.language_model.",))


def describe(config: Any) -> Architecture:
    text, bias = config.text_config, config.text_config.attention_bias
    sections = text.rope_parameters.get("mrope_section", (24, 20, 20))
    rope = with_sections(read_rope(text, text.head_dim), sections, interleaved=True)
    attention = read_attention(text, rope=rope, qk_norm=Norm(text.rms_norm_eps), qkv_bias=bias, output_bias=bias)
    layer = read_layer(text, attention, read_mlp(text))
    depth = 1 + len(config.vision_config.deepstack_visual_indexes)
    vision = Vision(("visual",), TowerSize.of_qwen(config.vision_config, depth), depth, has_like_names=False)
    return assemble(text, lambda _: layer, tied=config.tie_word_embeddings, names=_NAMES, vision=vision)
