"""The weight of each loss token, from integer counts that are summed across DP before any division."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from megatron_grpo.config.sections.training import Reduction


@dataclass(frozen=True)
class LossWeights:
    loss_tokens: torch.Tensor  # int64, for each episode of the update
    token_weight: torch.Tensor  # float64, of each loss token in that episode


@dataclass(frozen=True)
class Reducer:
    reduction: Reduction
    max_new_tokens: int
    baseline_micro_batch: int

    def weigh(
        self, local_tokens: torch.Tensor, group_of: torch.Tensor, sum_over_data: Callable[[torch.Tensor], torch.Tensor]
    ) -> LossWeights:
        """`local_tokens[i]` counts the loss tokens of the update's episode i that this replica trains on."""
        tokens = sum_over_data(local_tokens.long())
        # Every reduction is a mean over units of a mean over the unit's tokens. They differ in the unit.
        sequence = torch.arange(len(tokens))
        unit = {
            "token_mean": torch.zeros_like(sequence),
            "sequence_mean": sequence,
            "constant": sequence,
            "prompt_mean": group_of,
            "micro_batch_mean": sequence // self.baseline_micro_batch,
        }[self.reduction]
        unit_tokens = torch.zeros_like(tokens).index_add_(0, unit, tokens)
        divisor = torch.full_like(tokens, self.max_new_tokens) if self.reduction == "constant" else unit_tokens[unit]
        denominator = unit_tokens.count_nonzero() * divisor
        return LossWeights(tokens, torch.where(tokens > 0, 1.0 / denominator.double(), 0.0))
