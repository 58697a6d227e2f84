"""Dense Granite 3: Llama with four scalar multipliers."""

import math
from dataclasses import replace
from typing import Any

from megatron_grpo.errors import InputError
from megatron_grpo.models.architecture import Architecture, Multipliers
from megatron_grpo.models.families import llama


def describe(config: Any) -> Architecture:
    return replace(llama.describe(config), multipliers=read_multipliers(config))


def read_multipliers(config: Any) -> Multipliers:
    def read(field: str) -> float:
        value = getattr(config, field)
        if value is None or not 0 < value < math.inf:
            raise InputError(f"{field} must be a number above 0, not {value}")
        return float(value)

    return Multipliers(
        embedding=read("embedding_multiplier"),
        residual=read("residual_multiplier"),
        attention=read("attention_multiplier"),
        logit_divisor=read("logits_scaling"),
    )
