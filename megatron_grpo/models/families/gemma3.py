"""Gemma 3 with a vision tower. An image's tokens see each other both ways."""

from dataclasses import replace
from typing import Any

from megatron_grpo.models.architecture import Architecture, TensorNames
from megatron_grpo.models.families import gemma3_text
from megatron_grpo.models.vision.description import TowerSize, Vision

_NAMES = TensorNames("language_model.model.", "language_model.lm_head.weight", modules=("model.language_model.",))


def describe(config: Any) -> Architecture:
    text, tower = gemma3_text.describe(config.text_config), config.vision_config
    patches = -(-((tower.image_size // tower.patch_size) ** 2) // config.mm_tokens_per_image)
    size = TowerSize.of(tower, patches, tower.hidden_size * text.hidden_size)
    vision = Vision(("vision_tower", "multi_modal_projector"), size, two_way="all")
    return replace(text, tied=config.tie_word_embeddings, names=_NAMES, vision=vision)
