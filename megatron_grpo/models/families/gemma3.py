"""Gemma 3 with a vision tower, which is exported as it is."""

from dataclasses import replace
from typing import Any

from megatron_grpo.models.architecture import Architecture, TensorNames
from megatron_grpo.models.families import gemma3_text

_VISION = ("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector.")
_NAMES = TensorNames("language_model.model.", "language_model.lm_head.weight", _VISION, ("model.language_model.",))


def describe(config: Any) -> Architecture:
    return replace(gemma3_text.describe(config.text_config), tied=config.tie_word_embeddings, names=_NAMES)
