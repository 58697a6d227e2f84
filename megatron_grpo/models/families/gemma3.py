"""Gemma 3 with a vision tower. An image's tokens see each other both ways."""

from dataclasses import replace
from typing import Any

from megatron_grpo.models.architecture import Architecture, TensorNames
from megatron_grpo.models.families import gemma3_text
from megatron_grpo.models.vision.description import Vision

_NAMES = TensorNames("language_model.model.", "language_model.lm_head.weight", modules=("model.language_model.",))


def describe(config: Any) -> Architecture:
    vision = Vision(config.image_token_id, ("vision_tower", "multi_modal_projector"), two_way="all")
    text = gemma3_text.describe(config.text_config)
    return replace(text, tied=config.tie_word_embeddings, names=_NAMES, vision=vision)
