"""Gemma 4 as the hub has it. Its audio tower is exported as it is."""

from dataclasses import replace
from typing import Any

from megatron_grpo.models.architecture import Architecture, TensorNames
from megatron_grpo.models.families import gemma4_text
from megatron_grpo.models.vision.description import TowerSize, Vision

_TRUNK = "model.language_model."
_NAMES = TensorNames(_TRUNK, carried=("model.audio_tower.", "model.embed_audio."), modules=(_TRUNK,))
_KEPT_BY_NORMS = 1.4  # its tower has seven norms in a layer, where others have two


def describe(config: Any) -> Architecture:
    text = gemma4_text.describe(config.text_config, _NAMES)
    return replace(text, tied=config.tie_word_embeddings, vision=_vision(config) if config.vision_config else None)


def _vision(config: Any) -> Vision:
    tower, text = config.vision_config, config.text_config
    outside_layers = (2 * tower.position_embedding_size + text.hidden_size) * tower.hidden_size
    size = TowerSize.of(tower, tower.pooling_kernel_size**2, outside_layers, gated=True)
    size = size._replace(kept=int(size.kept * _KEPT_BY_NORMS))
    vision = Vision(("vision_tower", "embed_vision"), size)
    return replace(vision, two_way="windowed") if text.use_bidirectional_attention == "vision" else vision
