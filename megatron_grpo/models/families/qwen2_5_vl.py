"""Qwen2.5-VL."""

from dataclasses import replace
from typing import Any

from megatron_grpo.models.architecture import Architecture, TensorNames
from megatron_grpo.models.families import qwen2
from megatron_grpo.models.rope import read_rope, with_sections
from megatron_grpo.models.vision.description import TowerSize, Vision


def describe(config: Any) -> Architecture:
    text = config.text_config
    rope = read_rope(text, text.hidden_size // text.num_attention_heads)
    rope = with_sections(rope, text.rope_parameters.get("mrope_section", (16, 24, 24)), interleaved=False)
    return replace(
        qwen2.describe(text, rope=rope),
        tied=config.tie_word_embeddings,
        names=TensorNames(modules=("model.language_model.",)),
        vision=Vision(("visual",), TowerSize.of_qwen(config.vision_config, gated=True)),
    )
