"""Dense Qwen3.5 as the hub has it. Its vision tower and multi-token prediction are exported as they are."""

from dataclasses import replace
from typing import Any

from megatron_grpo.models.architecture import Architecture, TensorNames
from megatron_grpo.models.families import qwen3_5_text


def describe(config: Any) -> Architecture:
    return with_vision(config, qwen3_5_text.describe(config.text_config))


def with_vision(config: Any, text: Architecture) -> Architecture:
    trunk = "model.language_model."
    names = TensorNames(trunk, carried=("model.visual.", *text.names.carried), modules=(trunk, "model."))
    return replace(text, tied=text.tied or config.tie_word_embeddings, names=names)
