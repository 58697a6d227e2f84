"""Choose `train.micro_batch_tokens: auto` for a GPU, from the memory plan."""

import math
from bisect import bisect_right

from megatron_grpo.config import Config
from megatron_grpo.config.sections.training import USUAL_BUDGET
from megatron_grpo.models.planning.memory import Models, estimate_memory
from megatron_grpo.parallel.layout import Layout

_BUDGETS = range(1024, 32_768 + 1, 512)
_EXPERT_SLACK = 0.5  # of the activations under EP, for a rank whose experts are popular
_CACHE_SHARE = 0.5  # of the room beside the model's state, for an embedded engine that samples while training runs
_BATCHES_PER_STAGE = 4  # keep a pipeline's bubble under a fifth of its time


def fit_budget(models: Models, config: Config, layout: Layout, room: float) -> Config:
    """Return the config with the largest budget whose plan fits in `room` bytes on a rank, or with the least.

    A row that is longer than the budget trains alone, and needs what it needs at any budget.
    """
    if config.train.micro_batch_tokens != "auto":
        return config
    scratch = max(layer.mixer.scratch for layer in models.policy.kinds) / (layout.tensor * layout.context)

    def with_budget(tokens: int) -> Config:
        return config.model_copy(update={"train": config.train.model_copy(update={"micro_batch_tokens": tokens})})

    def peak(tokens: int) -> float:
        slack = _EXPERT_SLACK if layout.expert > 1 else 0
        stages = estimate_memory(models, with_budget(tokens), layout, True, None)
        return max(stage.total + slack * stage.activations for stage in stages) + scratch * tokens

    if config.rollout.engine == "torch" and config.rollout.lag:
        room -= (config.rollout.cache_gib or 0) * 2**30 or _CACHE_SHARE * max(room - peak(1), 0)
    budgets = [tokens for tokens in _BUDGETS if tokens <= _most_for_a_pipeline(config, layout)]
    return with_budget(budgets[max(bisect_right(budgets, room, key=peak) - 1, 0)])


def _most_for_a_pipeline(config: Config, layout: Layout) -> float:
    """Return the largest budget that gives each stage enough micro-batches, if replies are half their limit."""
    if layout.pipeline == 1:
        return math.inf
    episodes = config.rollout.prompts_per_step * config.rollout.group_size / config.algorithm.updates_per_step
    tokens = episodes / layout.data * config.rollout.max_new_tokens / 2
    return max(tokens / (_BATCHES_PER_STAGE * layout.pipeline), USUAL_BUDGET)
