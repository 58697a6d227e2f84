"""Dense Qwen3.5 as the hub has it. Its multi-token prediction is exported as it is."""

from dataclasses import replace
from typing import Any

from megatron_grpo.models.architecture import Architecture, TensorNames
from megatron_grpo.models.families import qwen3_5_text
from megatron_grpo.models.vision.description import TowerSize, Vision


def describe(config: Any) -> Architecture:
    return with_vision(config, qwen3_5_text.describe(config.text_config))


def with_vision(config: Any, text: Architecture) -> Architecture:
    trunk = "model.language_model."
    names = TensorNames(trunk, carried=text.names.carried, modules=(trunk, "model."))
    vision = Vision(("visual",), TowerSize.of_qwen(config.vision_config), has_like_names=False)
    return replace(text, tied=text.tied or config.tie_word_embeddings, names=names, vision=vision)
