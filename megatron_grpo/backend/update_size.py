"""Measure how far an optimizer step moves the weights, on a sample of them that does not depend on the layout."""

import math
from collections.abc import Iterator
from functools import cached_property

import torch

from megatron_grpo.backend.policy import Policy
from megatron_grpo.backend.state import state_to_save

_STRIDE = 61  # a prime, so that the rows do not all have one place in their heads


class UpdateMeter:
    """It copies every 61st row of each Hugging Face tensor's master weights, and so suits any optimizer."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    @torch.no_grad()
    def step(self, lr: float, gradient_norm: float) -> float:
        """Step the policy. Returns the root mean square of the change in a trained weight. Collective."""
        rows = [view for view, _ in self._sample]
        changes = [view.clone() for view in rows]
        self._policy.step(lr, gradient_norm)
        squares = torch.zeros((), dtype=torch.float64)
        if rows:
            torch._foreach_sub_(changes, rows)
            norms = torch.stack(torch._foreach_norm(changes, 2, torch.float64)).cpu()
            squares += norms.square() @ torch.tensor([scale for _, scale in self._sample], dtype=torch.float64)
        return math.sqrt(self._policy.ranks.sum(squares).item() / sum(map(math.prod, self._policy.shapes.values())))

    @cached_property
    def _sample(self) -> list[tuple[torch.Tensor, float]]:
        return list(self._own_rows())

    def _own_rows(self) -> Iterator[tuple[torch.Tensor, float]]:
        """Views of the sampled rows that this rank updates, each with the number of rows that one stands for."""
        for part in state_to_save(self._policy, moments=False).parts:
            for name, offset, data in part.rectangles():
                dim = max(data.dim() - 2, 0)  # the rows of each of a stack of experts
                count = self._policy.shapes[name][dim]
                if (view := data.movedim(dim, 0)[-offset[dim] % _STRIDE :: _STRIDE]).numel():
                    yield view, count / math.ceil(count / _STRIDE)
