"""SmolVLM and Idefics3: a Llama behind a vision tower."""

from dataclasses import replace
from typing import Any

from megatron_grpo.models.architecture import Architecture, TensorNames
from megatron_grpo.models.config_fields import require
from megatron_grpo.models.families import llama
from megatron_grpo.models.vision.description import TowerSize, Vision

_NAMES = TensorNames("model.text_model.", modules=("model.text_model.",))


def describe(config: Any) -> Architecture:
    require(config.text_config, "model_type", "llama")
    tower, patches = config.vision_config, config.scale_factor**2
    size = TowerSize.of(tower, patches, patches * tower.hidden_size * config.text_config.hidden_size)
    vision = Vision(("vision_model", "connector"), size)
    return replace(llama.describe(config.text_config), tied=config.tie_word_embeddings, names=_NAMES, vision=vision)
