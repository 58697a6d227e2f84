"""The learning rate, as a function of the step alone, so that a resumed run needs no state for it."""

import math

from megatron_grpo.config.sections.training import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """Steps count from 1, and none has a rate of 0: its rollouts would be wasted."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = (step - config.warmup_steps - 1) / (steps - config.warmup_steps)
    share = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[config.schedule]
    return config.lr * (1 - (1 - config.min_lr_ratio) * (1 - share))
