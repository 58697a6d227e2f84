"""Choose `train.micro_batch_tokens: auto` for a GPU, from the memory plan."""

from bisect import bisect_left
from typing import NamedTuple

from megatron_grpo.config import Config
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.lora import Adapter
from megatron_grpo.models.memory import StageMemory, estimate_memory
from megatron_grpo.parallel.layout import Layout

_BUDGETS = range(1024, 32_768 + 1, 512)
_EXPERT_SLACK = 0.5  # of the activations under EP, for a rank whose experts are popular
_CACHE_SHARE = 0.25  # of the room, for an embedded engine that samples while training runs


class Models(NamedTuple):
    policy: Architecture
    adapter: Adapter | None = None
    teacher: Architecture | None = None
    reference: Architecture | None = None  # of `reference.path`

    def memory(self, config: Config, layout: Layout, on_gpu: bool, prompt_tokens: int = 0) -> list[StageMemory]:
        others = self.adapter, self.teacher, self.reference
        return estimate_memory(self.policy, config, layout, on_gpu, prompt_tokens, *others)


def fit_budget(models: Models, config: Config, layout: Layout, room: float) -> Config:
    """With the largest budget whose plan fits in `room` bytes on each rank, or with the least if none does.

    A row that is longer than the budget trains alone, and needs what it needs at any budget.
    """
    if config.train.micro_batch_tokens != "auto":
        return config
    if config.rollout.engine == "torch" and config.rollout.lag:
        room -= config.rollout.cache_gib * 2**30 if config.rollout.cache_gib else _CACHE_SHARE * room

    def with_budget(tokens: int) -> Config:
        return config.model_copy(update={"train": config.train.model_copy(update={"micro_batch_tokens": tokens})})

    def overflows(tokens: int) -> bool:
        slack = _EXPERT_SLACK if layout.expert > 1 else 0
        stages = models.memory(with_budget(tokens), layout, on_gpu=True)
        return any(stage.total + slack * stage.activations > room for stage in stages)

    return with_budget(_BUDGETS[max(bisect_left(_BUDGETS, True, key=overflows) - 1, 0)])
