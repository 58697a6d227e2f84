"""Turn `train.epochs` into steps."""

import math
from fractions import Fraction

from megatron_grpo.config import Config
from megatron_grpo.errors import InputError


def sized_by_epochs(config: Config, prompts: int, earlier_steps: int) -> Config:
    """`earlier_steps` were trained before this `data.stage` began."""
    epochs, given = config.train.epochs, config.train.steps
    if epochs is None:
        return config
    draws = Fraction(str(epochs)) * prompts  # in floats, 1.1 × 100 is above 110
    steps = earlier_steps + math.ceil(draws / config.rollout.prompts_per_step)
    if given not in (None, steps):  # a run's config.yaml has both
        raise InputError(
            f"train.epochs={epochs:g} comes to {steps:,} steps, but train.steps is {given:,}; "
            "set train.steps=null or train.epochs=null"
        )
    return config.model_copy(update={"train": config.train.model_copy(update={"steps": steps})})
