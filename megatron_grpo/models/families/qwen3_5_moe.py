"""Qwen3.5 with a mixture of experts, as the hub has it."""

from typing import Any

from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.families import qwen3_5, qwen3_5_moe_text


def describe(config: Any) -> Architecture:
    return qwen3_5.with_vision(config, qwen3_5_moe_text.describe(config.text_config))
